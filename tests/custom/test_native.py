"""C functions, with the C library as the shared one."""

import re
from ctypes.util import find_library
from pathlib import Path

import numpy as np
import pytest

from shims import ShimsError, c_function

LIBC = find_library("c")
COPY = "void memcpy(float *restrict out, const float* x,\n size_t nbytes);"
X = np.arange(4, dtype=np.float32)
FROZEN = np.frombuffer(bytes(16), np.float32)


def test_a_call():
    out = np.zeros_like(X)
    c_function(LIBC, COPY)(out, X, 12)
    assert out.tolist() == [0, 1, 2, 0]


def test_a_status():
    compare = c_function(LIBC, "int memcmp(const float *a, const float *b, size_t nbytes)")
    compare(X, X, 16)
    with pytest.raises(ShimsError, match="memcmp returned the status"):
        compare(X, FROZEN, 16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, X), "memcpy takes 3 arguments"),
        ((X, X.astype(float), 0), "`const float* x` cannot take float64"),
        ((X, [1.0], 0), "cannot take list"),
        ((X, X[::2], 0), "takes a contiguous array"),
        ((FROZEN, X, 0), "is not const, but its array is read-only"),
        ((X, X, -1), "`size_t nbytes` cannot take -1"),
        ((X, X, 1.0), "cannot take 1.0"),
    ],
)
def test_arguments_are_checked_before_the_call(arguments, message):
    with pytest.raises(ShimsError, match=re.escape(message)):
        c_function(LIBC, COPY)(*arguments)


@pytest.mark.parametrize(
    ("library", "prototype", "message"),
    [
        ("./absent.so", COPY, "cannot load memcpy"),
        (LIBC, "void absent(int n)", "cannot load absent"),
        (LIBC, "float sqrtf(float x)", "returns void or int"),
        (LIBC, "void free(flaot *x)", "Did you mean 'float'?"),
        (LIBC, "void free(float **x)", "is not a C parameter"),
    ],
)
def test_a_function_that_cannot_be_bound(library, prototype, message):
    with pytest.raises(ShimsError, match=re.escape(message)):
        c_function(library, prototype)


def test_a_path_is_a_file_even_with_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ShimsError, match=re.escape(str(tmp_path / LIBC))):
        c_function(Path(LIBC), COPY)
