"""Large arrays go through compiled loops, which must give what NumPy and ml_dtypes give."""

import numpy as np
import pytest

from numerics import MXFP4, MXFP8, NVFP4, Approximation, DType, QuantFormat, Rounding
from numerics.arithmetic import approximate, exponential
from numerics.floats import is_large
from registry.ops.functions import sigmoid

SPECIAL = [np.inf, -np.inf, np.nan, 0, -0.0, 1e-45, 88.72, 88.73, -103.9, -104, 3e38, -3e38]


@pytest.fixture
def x():
    rng = np.random.default_rng(0)
    return np.concatenate([SPECIAL, rng.normal(size=1 << 16) * 10.0 ** rng.uniform(-8, 2, 1 << 16)], dtype=np.float32)


@pytest.mark.parametrize("function", [np.exp, sigmoid])
def test_exp_and_sigmoid_are_correctly_rounded(x, function):
    with np.errstate(all="ignore"):
        wanted = function(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_equal(exponential(x, function is sigmoid, Approximation()), wanted)


@pytest.mark.parametrize("function", [np.exp, sigmoid])
def test_their_stated_error_is_the_same_wave(x, function):
    by = Approximation(relative=2e-3, absolute=1e-6)
    with np.errstate(all="ignore"):
        wanted = approximate(function(x.astype(np.float64)), x, by).astype(np.float32)
    np.testing.assert_allclose(exponential(x, function is sigmoid, by), wanted, rtol=2**-22, atol=1e-12)


@pytest.mark.parametrize("dtype", ["bf16", "f16", "e4m3", "e5m2", "e4m3fnuz", "e2m1"])
@pytest.mark.parametrize("overflowing", [False, True])
def test_rounding_is_that_of_a_cast(dtype, overflowing):
    dtype = DType(dtype)
    ties = (np.arange(1 << 20, dtype=np.uint32) << 12).view(np.float32)
    x = ties[np.abs(ties) <= (3.4e38 if overflowing else dtype.largest)]
    assert is_large(x)
    with np.errstate(all="ignore"):
        got, wanted = Rounding(dtype)(x), x.astype(dtype.numpy).astype(np.float32)
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(*(np.signbit(each[~np.isnan(wanted)]) for each in (got, wanted)))


SCALED = [QuantFormat(element="e5m2", scale_by=by, block=48) for by in ("tensor", "row", "block")]


@pytest.mark.parametrize("size", [1e-36, 1, 1e34])
@pytest.mark.parametrize("format", [MXFP4, MXFP8, NVFP4.model_copy(update={"sparsity": (2, 4)}), *SCALED], ids=str)
def test_scaled_floats_are_their_elements_times_their_scales(x, format, size):
    """A tensor with one scale gets no special values, which would spoil all of it. bf16 values often lie on ties."""
    with np.errstate(over="ignore"):
        x = x[len(SPECIAL) * (format.scale_by == "tensor") :][: 512 * 96].reshape(512, 96) * np.float32(size)
    x[1], x[2, 40], x[256:] = 0, x[0, 2], Rounding(DType.BF16)(x[256:])
    assert is_large(x)
    np.testing.assert_array_equal(format.read_back(x), format.split(x).values(), strict=True)
