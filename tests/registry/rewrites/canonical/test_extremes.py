"""A rewrite brings no overflow or underflow that the graph as written does not have. NumPy gives the right values."""

import numpy as np
import pytest

from registry import idioms as ix
from shims import ClassId, Contract, plan
from tests.support.graphs import BASE, Scripted, decided, graph_of, normal

IN_F32 = Contract(name="F32")


def agrees(function, wanted, native=ClassId, rtol=1e-4, **arrays):
    made = plan(graph_of(lambda b, **inputs: function(**inputs), **arrays), Scripted(native, contract=IN_F32))
    assert np.isfinite(wanted).all() and wanted.any()
    np.testing.assert_allclose(made.run(arrays)["y"], wanted, rtol, atol=rtol * np.abs(wanted).max())
    return made


@pytest.mark.parametrize(
    ("width", "inputs", "weights", "scale"),
    [(8, 1e-30, 1e30, 1e9), (128, 1e-30, 1e30, 1e9), (8, 1e30, 1e-10, 1e-36), (128, 1e30, 1e-10, 1e-36),
     (8, 1e-30, 1e36, 1e4), (8, 1e30, 1e-36, 1e-8)],
)  # fmt: skip
@pytest.mark.parametrize("divides", [False, True])
def test_a_scale_stays_out_of_weights_that_cannot_hold_it(width, inputs, weights, scale, divides):
    x, weight = normal(3, width) * np.float32(inputs), normal(width, width) * np.float32(weights)
    factors = ix.constant(np.full(width, 1 / scale if divides else scale, np.float32))

    def scaled(x):
        product = ix.matmul(x, ix.constant(weight))
        return product / factors if divides else product * factors

    assert not decided(agrees(scaled, x @ weight * np.float32(scale), x=x), "fold_scale")


def test_shifts_are_not_added_up_to_an_overflow():
    x, shift = np.full((1, 2), -3e38, np.float32), np.full(2, 3e38, np.float32)
    eye = ix.constant(np.eye(2, dtype=np.float32))
    agrees(lambda x: ix.matmul(x, eye) + ix.constant(shift) + ix.constant(shift), x + shift + shift, x=x)


def attention(scores, values):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ values


@pytest.mark.parametrize(("dtype", "size", "scale"), [(np.float32, 1e20, 1e-20), (np.float16, 300, 2**-10)])
@pytest.mark.parametrize("native", [ClassId, BASE])
def test_a_scale_that_keeps_scores_finite_stays_before_them(dtype, size, scale, native):
    q, k, v = ((normal(2, 5, 8, seed=n) * by).astype(dtype) for n, by in enumerate([size, size, 1]))
    wanted = attention((q * dtype(scale)).astype(np.float32) @ k.mT.astype(np.float32), v)
    agrees(lambda q, k, v: ix.attention(q * scale, k, v, scale=1), wanted, native, 1e-2, q=q, k=k, v=v)


def test_scales_on_scores_are_not_gathered_into_an_overflow():
    q, k, v = normal(2, 5, 8) * np.float32(1e-20), normal(2, 6, 8) * np.float32(1e-17), normal(2, 6, 4)

    def spelled(q, k, v):
        return ix.matmul(ix.softmax(ix.matmul(q, ix.swapaxes(k, 1, 2)) * 1e20 * 1e20, -1), v)

    agrees(spelled, attention(q @ k.mT * np.float32(1e20) * np.float32(1e20), v), rtol=1e-3, q=q, k=k, v=v)


def test_a_nan_value_reaches_the_rows_that_see_it_and_gives_no_other_a_wrong_number():
    q, k, v, seen = normal(5, 8), normal(5, 8, seed=1), normal(5, 4), np.tri(5, dtype=bool)
    wanted = attention(np.where(seen, q @ k.T, -np.inf), v)
    v[-1] = np.nan

    def spelled(b, q, k, v):
        return ix.matmul(ix.softmax(ix.where(ix.constant(seen), ix.matmul(q, ix.transpose(k)), -np.inf), -1), v)

    got = plan(graph_of(spelled, q=q, k=k, v=v), Scripted()).run({"q": q, "k": k, "v": v})["y"]
    assert np.isnan(got[-1]).all() and (np.isnan(got) | np.isclose(got, wanted, atol=1e-5)).all()
