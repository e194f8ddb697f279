import numpy as np
import pytest

from numerics import Approximation, DType, Rounding
from numerics.arithmetic import approximate, dot, total

NARROW = [DType.F16, DType.BF16, DType.E4M3]


def every_value(dtype):
    with np.errstate(invalid="ignore"):
        values = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype.numpy).astype(np.float64)
    return np.unique(values[np.isfinite(values)])


@pytest.mark.parametrize("dtype", NARROW)
def test_toward_zero_takes_the_next_value_inward(dtype):
    table = every_value(dtype)
    table = table[table >= 0]
    x = np.concatenate([table, table[:-1] * 0.01 + table[1:] * 0.99, [dtype.largest * 4]])
    expected = table[np.searchsorted(table, x, side="right") - 1]
    to = Rounding(dtype, toward_zero=True)
    assert np.array_equal(to(x), expected)
    assert np.array_equal(to(-x), -expected)


def test_only_finite_values_saturate():
    x = np.array([7e4, -7e4, np.inf, np.nan])
    np.testing.assert_array_equal(Rounding(DType.F16)(x), [np.inf, -np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(Rounding(DType.F16, saturate=True)(x), [65504, -65504, np.inf, np.nan])
    np.testing.assert_array_equal(Rounding(DType.E4M3, saturate=True)(x), [448, -448, np.nan, np.nan])


def test_subnormals_are_flushed_even_when_the_type_is_already_right():
    x = np.array([1e-39, 2e-38], np.float32)
    assert Rounding(DType.F32, flush_to_zero=True)(x).tolist() == [0, x[1]]
    assert Rounding(DType.F32)(x).tolist() == x.tolist()


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("way", [{}, {"toward_zero": True}, {"saturate": True}, {"flush_to_zero": True}], ids=str)
@pytest.mark.parametrize("rows", [2, 20])
def test_a_narrow_accumulator_is_rounded_after_every_term(dtype, way, rows):
    rng, to = np.random.default_rng(0), Rounding(dtype, **way)
    sizes = np.geomspace(dtype.smallest_normal / 8, dtype.largest, rows)[:, None]
    a, b = rng.integers(-15, 16, (2, rows, 24)) * np.exp2(np.floor(np.log2(sizes)) - 4), rng.integers(-7, 8, (24, 5))
    expected = np.zeros((2, rows, 5))
    for k in range(24):
        expected = to(expected + a[..., k, None] * b[k]).astype(np.float64)
    np.testing.assert_array_equal(dot(a, b.astype(np.float64), to), expected)


def test_a_product_large_enough_for_threads():
    rng, to = np.random.default_rng(0), Rounding(DType.F16)
    a, b = rng.standard_normal((301, 400)), rng.standard_normal((400, 303))
    np.testing.assert_array_equal(dot(a, b, to)[[0, 150, 300]], dot(a[[0, 150, 300]], b, to))


def test_an_f16_sum_of_ones_stalls_at_2048():
    assert total(np.ones((3000, 2)), 0, Rounding(DType.F16)).tolist() == [[2048, 2048]]
    assert total(np.ones((3000, 2)), 0, Rounding(DType.F32)).tolist() == [[3000, 3000]]


def test_an_approximation_uses_its_whole_allowance_and_no_more():
    x = np.linspace(-5, 5, 10001)
    share = (approximate(np.exp(x), x, Approximation(relative=1e-3, absolute=1e-5)) - np.exp(x)) / (
        1e-3 * np.exp(x) + 1e-5
    )
    assert 0.999 < share.max() <= 1 + 1e-9
    assert -1 - 1e-9 <= share.min() < -0.999
    assert share[5000] == 0
