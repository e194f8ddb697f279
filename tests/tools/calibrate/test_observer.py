"""Ranges from a stream of arrays, against NumPy and against trying every range."""

import numpy as np
import pytest

from shims.tools.calibrate.observer import Observer


def observed(*arrays, masks=False):
    observer = Observer(masks, histogram=True)
    for array in arrays:
        observer.add(np.asarray(array))
    return observer


def squared_error(x, low, high, bits):
    step = (high - low) / (2**bits - 1)
    zero = np.rint(-low / step)
    return np.square((np.clip(np.rint(x / step) + zero, 0, 2**bits - 1) - zero) * step - x).mean()


def drawn(kind):
    random = np.random.default_rng(0)
    normal = random.standard_normal(50_000)
    return {
        "normal": normal,
        "heavy tails": random.standard_t(3, 50_000),
        "after a ReLU": np.maximum(normal, 0) * 1e-12,
        "skewed": np.exp(normal) * 1e4 - 3e3,
    }[kind].astype(np.float32)


KINDS = ["normal", "heavy tails", "after a ReLU", "skewed"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_percentile_is_numpys_to_a_bins_width(kind):
    x = drawn(kind)
    wanted = np.percentile(x, [0.05, 99.95], method="nearest")
    np.testing.assert_allclose(observed(*np.split(x, 10)).range("percentile", 99.9, 8), wanted, rtol=0.02)
    assert observed(x).range("percentile", 100, 8) == (x.min(), x.max())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("kind", KINDS)
def test_no_range_has_much_less_squared_error(kind, bits):
    x, shrinks = drawn(kind).astype(float), np.geomspace(0.05, 1, 16)
    least = min(squared_error(x, low, high, bits) for low in {*x.min() * shrinks} for high in x.max() * shrinks)
    assert squared_error(x, *observed(*np.split(x, 10)).range("mse", 100, bits), bits) < 1.05 * least


@pytest.mark.parametrize("method", ["percentile", "mse"])
def test_the_order_of_the_samples_makes_no_difference(method):
    growing = [drawn("normal")[:500] * 10.0**power for power in range(-12, 4)]
    assert observed(*growing).range(method, 99, 8) == observed(*growing[::-1]).range(method, 99, 8)


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min, -1e300, -1e9, 1e9, np.nan])
def test_a_huge_element_is_left_out(mask):
    observer = observed([-1, 2, mask], [mask], [0.5])
    assert (observer.seen, observer.range("percentile", 100, 8), observer.masked) == ((-1, 2), (-1, 2), True)


def test_a_large_element_is_a_mask_only_before_a_softmax():
    assert observed([-1e4, 2]).seen == (-1e4, 2)
    assert observed([-1e4, -1, 2], masks=True).seen == (-1, 2)


def test_a_value_that_is_huge_throughout_keeps_its_range():
    for elements in [1.5e9, 2e9], [1e8, 2e9]:
        observer = observed(elements)
        assert (observer.range("mse", 100, 8), observer.masked) == ((0, 2e9), False)


def test_a_percentile_does_not_clip_a_sparse_value_to_nothing():
    assert observed(np.r_[np.zeros(100_000), 3]).range("percentile", 99, 8) == (0, 3)
