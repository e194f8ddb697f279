"""Ops from YAML: what is read, and that each fault is reported with its line."""

import codecs
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shims import DType, ShimsError, TensorType, load_ops
from shims.custom import define_ops, lookup
from shims.custom.formula import formula

ENTRY = """\
version: 1
ops:
  - schema: "test::head(Tensor x, int k) -> Tensor"
    outputs:
      - size: x.shape[:-1] + [k]
        dtype: x.dtype
    requires: 0 <= k <= x.shape[-1]
    kernel: their_kernels.py:head
"""
KERNELS = "def head(x, k, out):\n    out[...] = x[..., :k]\ndef short(x): ...\nconstant = 1\n"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def load(tmp_path):
    (tmp_path / "their_kernels.py").write_text(KERNELS)

    def loaded(text):
        (tmp_path / "ops.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_ops(tmp_path / "ops.yaml")

    return loaded


@pytest.mark.parametrize(
    "saved",
    [
        ENTRY,
        codecs.BOM_UTF8 + ENTRY.replace("\n", " \t\r\n").encode(),
        ENTRY.encode("utf-16"),
        f"# mine\n---\n{ENTRY}---\n",
        ENTRY.replace("kernel:", "Kernel:").replace("x.dtype", "F32").replace("1\n", "'1'\n", 1),
        ENTRY.replace("x.shape[:-1] + [k]", "[2, k]").replace("- size", "  size"),
    ],
)
def test_an_entry_however_it_is_saved(load, saved):
    head = load(saved)["test::head"]
    np.testing.assert_array_equal(head.run(X, 2), X[:, :2], strict=True)
    with pytest.raises(ShimsError, match=r"it requires 0 <= k <= x.shape\[-1\] \(.*ops.yaml, line \d\)"):
        head.run(X, 4)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("version: 1", "version: 2", 1, "version cannot be '2'"),
        ("version: 1\n", "", 1, "version is missing"),
        ("kernel:", "kernal:", 8, "unknown field 'kernal'. Did you mean 'kernel'?"),
        ("dtype:", "type:", 6, "unknown field 'type'. Did you mean 'dtype'?"),
        ("    kernel: their_kernels.py:head\n", "", 3, "kernel is missing"),
        ("    requires", "    kernel: a:b\n    requires", 9, "'kernel' is set twice"),
        ("    requires", "\trequires", 7, "not valid YAML"),
        ("Tensor x", "Tenser x", 3, "unknown type 'Tenser'"),
        ("-> Tensor", "-> (Tensor, Tensor)", 4, "the schema has 2 results, but 1 are listed"),
        ("[k]", "[n]", 5, "unknown argument 'n'"),
        ("x.shape[:-1]", "x", 5, "x is a tensor: write x.shape"),
        ("[k]", "[k", 5, "is not a formula"),
        ("[k]", "[k]" + " + []" * 100, 5, "at most 200 characters"),
        ("x.shape[:-1] + [k]", "[x.shape[0], k]", 5, "Put a formula that starts with [ in quotes"),
        ("x.dtype", "f33", 6, "unknown dtype 'f33'"),
        ("py:head", "py:hed", 8, "Did you mean 'head'?"),
        ("py:head", "py:short", 8, "its kernel disagrees with its schema: it takes (x)"),
        ("py:head", "py:constant", 8, "is not a function"),
        ("their_kernels.py:head", "absent.py:head", 8, "no such file"),
        ("their_kernels.py:head", "", 8, "not of the form module:attribute"),
        ("head\n", "head\n    meaning: their_kernels.py:short\n", 9, "its meaning disagrees"),
        ("head\n", "head\n" + ENTRY.partition("ops:\n")[2], 9, "test::head is defined twice"),
        ("x.dtype", "!!python/name:os.getcwd", 6, "tags and aliases are not read"),
        ("x.dtype", "*earlier", 6, "tags and aliases are not read"),
        ("x.dtype", "[" * 100_000, 6, "nested more than 16 deep"),
        (ENTRY, "", 1, "expected the fields version, ops"),
    ],
    ids=lambda given: str(given)[:20],
)
def test_a_fault_is_reported_by_line_and_defines_nothing(load, old, new, line, message):
    with pytest.raises(ShimsError, match=rf"ops\.yaml, line {line}: .*{re.escape(message)}"):
        load(ENTRY.replace(old, new))
    assert lookup("test::head") is None


def test_a_file_that_cannot_be_read(load, tmp_path):
    with pytest.raises(ShimsError, match="No such file"):
        load_ops(tmp_path / "absent.yaml")
    with pytest.raises(ShimsError, match="over the limit"):
        load(ENTRY + "#" * 2**20)


@pytest.mark.parametrize("code", ["open({!r}, 'w')", "x.__class__", "[open({!r}, 'w') for _ in [1]]", "9**9**9", "'a'"])
def test_a_size_is_never_run_as_code(load, tmp_path, code):
    with pytest.raises(ShimsError, match=r"line 5: .* is not allowed"):
        load(ENTRY.replace("x.shape[:-1] + [k]", '"' + code.format(str(tmp_path / "made")) + '"'))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("x.shape[::-1]", (7, 4)),
        ("[x.shape[0] * k, (x.shape[-1] + k - 1) // k, x.shape[1] % k, -(-k)]", (12, 3, 1, 3)),
        ("[min(k, 2), max(x.shape), len(x.shape)]", (2, 7, 2)),
        ("broadcast(x.shape, [5, 1, 1])", (5, 4, 7)),
        ("1 < k != 4 > 3", True),
    ],
)
def test_formulas(text, value):
    assert formula(text, ["x"], ["k"])({"x": TensorType((4, 7), DType.F32), "k": 3}) == value


def test_any_edit_gives_an_op_or_a_clear_error(load):
    @settings(max_examples=80, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, len(ENTRY)), st.integers(0, 9), st.text(":-[]{}'\"\n #&*!?|,.kx0\0é", max_size=3))
    def edited(at, cut, text):
        ops = {}
        try:
            ops = load(ENTRY[:at] + text + ENTRY[at + cut :])
            assert all(isinstance(op.run(X, 2), np.ndarray) for op in ops.values())
        except ShimsError as error:
            assert ops or "ops.yaml" in str(error)
        for op in ops.values():
            op.remove()

    edited()


def test_a_size_that_is_no_list(load):
    with pytest.raises(ShimsError, match=r"a size is a list, such as \[k\] .*ops.yaml, line 3"):
        load(ENTRY.replace("x.shape[:-1] + [k]", "k"))["test::head"].run(X, 2)


def test_a_file_whose_name_another_module_has(load, tmp_path):
    (tmp_path / "re.py").write_text(KERNELS)
    assert load(ENTRY.replace("their_kernels", "re"))["test::head"].run(X, 1).tolist() == [[0], [3]]
    for name in "a", "b":
        (file := tmp_path / name / "their_ops.py").parent.mkdir()
        file.write_text(f"import shims; shims.CustomOp('test::{name}(Tensor x) -> Tensor')")
        define_ops(str(file))
        define_ops(str(file))
        assert lookup(f"test::{name}")
