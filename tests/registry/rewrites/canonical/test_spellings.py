"""Ops that are spelled out, and near misses that must stay so."""

import math

import numpy as np
import pytest

from registry import idioms as ix
from registry.ops import Erf, Exp, Sigmoid, Sqrt, Tanh
from tests.support.canonical import prepared, weight
from tests.support.graphs import normal

X = normal(2, 3, 8)
ROOT = math.sqrt(2 / math.pi)


def mean(x, axis=-1):
    return ix.reduce_mean(x, axis, keepdims=True)


def centred(x, axis=-1):
    return x - mean(x, axis)


def normed(x, axis=-1, eps=1e-5):
    return x / Sqrt(mean(ix.power(x, 2), axis) + eps)


def shares(e, axis):
    return e / ix.reduce_sum(e, axis, keepdims=True)


@pytest.mark.parametrize(
    ("spelling", "left"),
    [
        (lambda x: -(x * 1 / 1 - 0), "neg"),
        (lambda x: ix.where(ix.constant(False), x, -x), "neg"),
        (lambda x: ix.maximum(0, x), "activate"),
        (lambda x: Sigmoid(x) * x, "activate"),
        (lambda x: x / (1 + Exp(-x)), "activate"),
        (lambda x: x * (Erf(x / math.sqrt(2)) + 1) * 0.5, "activate"),
        (lambda x: (x * 3) * (0.5 * (1 + Erf((x * 3) * 0.70710678))), "mul activate"),
        (lambda x: 0.5 * x * (1 + Tanh(ROOT * (x + 0.044715 * ix.power(x, 3)))), "activate"),
        (lambda x: 0.5 * x * (1 + Tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "activate"),
        (lambda x: weight(8) * (x * ix.rsqrt(mean(x * x) + 1e-6)), "rms_norm"),
        (lambda x: x / Sqrt(ix.reduce_sum(x * x, -1, keepdims=True) / 8 + 1e-6), "rms_norm"),
        (lambda x: normed(centred(x)) * weight(8) + weight(1, 8), "layer_norm"),
        (lambda x: centred(x) * ix.rsqrt(ix.variance(x, -1, keepdims=True) + 1e-5), "layer_norm"),
        (lambda x: normed(centred(x, 1), 1) * weight(3, 1), "transpose layer_norm transpose"),
        (lambda x: (normed(centred(x)) + weight(8)) * weight(8, seed=2), "layer_norm mul"),
        (lambda x: normed(x) * weight(3, 8), "rms_norm mul"),
        (lambda x: normed(centred(x, 1)), "reduce sub rms_norm"),
        (lambda x: shares(Exp(x - ix.reduce_max(x, 1, keepdims=True)), 1), "softmax"),
    ],
)
def test_recognized(spelling, left):
    assert prepared(spelling, x=X) == left


@pytest.mark.parametrize(
    ("spelling", "absent"),
    [
        (lambda x: ix.maximum(x, 0.1), "activate"),
        (lambda x: ix.where(ix.greater(x, 0), x, 0), "activate"),
        (lambda x: x * Sigmoid(x * 1.702), "activate"),
        (lambda x: x * (Erf(x / 1.414) + 1) * 0.5, "activate"),
        (lambda x: x * (Erf(x / math.sqrt(2)) + 1), "activate"),
        (lambda x: 0.5 * x * (1 + Tanh(ROOT * (x + 0.044715 * x * x))), "activate"),
        (lambda x: x / (Sqrt(mean(x * x)) + 1e-6), "norm"),
        (lambda x: normed(x, eps=-1e-3), "norm"),
        (lambda x: centred(x) / Sqrt(ix.variance(x, -1, keepdims=True, correction=1) + 1e-5), "norm"),
        (lambda x: shares(Exp(x), 1), "softmax"),
        (lambda x: shares(Exp(x - ix.reduce_max(x, 2, keepdims=True)), 1), "softmax"),
    ],
)
def test_near_misses(spelling, absent):
    assert absent not in prepared(spelling, x=X)


def test_what_only_looks_like_an_identity_stays():
    assert prepared(lambda x: 1 / (x + 0), x=np.array([-0.0, 1], np.float32)) == "add div"
    assert prepared(lambda x: x * ix.full([4, 2], 1, x.type.dtype), x=X[0, 0, :2]) == "mul"


def rotated(x, angles, sign=-1):
    first, second = ix.split(x, [4, 4], -1)
    return x * ix.cosh(angles) + ix.concat([-second if sign < 0 else second, first], -1) * Tanh(angles)


def test_rotation():
    def heads_first(x, half, twice=lambda half: ix.concat([half, half], -1), **how):
        return ix.swapaxes(rotated(ix.swapaxes(x, 1, 2), twice(half), **how), 1, 2)

    given = {"x": normal(2, 5, 3, 8), "half": normal(5, 4)}
    left = prepared(heads_first, **given)
    assert left.endswith("rotate") and "transpose" not in left
    table = ix.constant(np.tile(normal(5, 4), 2))
    assert prepared(lambda x: heads_first(x, None, lambda _: table), x=given["x"]) == "rotate"
    assert "rotate" not in prepared(lambda x: heads_first(x, None, lambda _: weight(5, 8)), x=given["x"])
    assert "rotate" not in prepared(lambda **given: heads_first(**given, twice=lambda h: ix.repeat(h, 2, 1)), **given)
    assert "rotate" not in prepared(lambda **given: heads_first(**given, sign=1), **given)


HEADS = {"q": normal(2, 5, 4, 8), "k": normal(2, 5, 2, 8), "v": normal(2, 5, 2, 6), "mask": normal(2, 1, 1, 5)}
TRIANGLE = ix.constant(np.tri(5, dtype=bool))


def attended(scores, weights=lambda scores: ix.softmax(scores, -1), product=ix.matmul):
    def spelling(q, k, v, mask):
        q, k, v = ix.swapaxes(q, 1, 2), *(ix.repeat(ix.swapaxes(x, 1, 2), 2, 1) for x in (k, v))
        return ix.swapaxes(product(weights(scores(q, ix.swapaxes(k, 2, 3), mask)), v), 1, 2)

    return prepared(spelling, **HEADS)


def flat_product(a, b):
    return ix.reshape(ix.matmul(ix.flatten(a, 0, 1), ix.flatten(b, 0, 1)), [2, 4, 5, -1])


@pytest.mark.parametrize("product", [ix.matmul, flat_product])
@pytest.mark.parametrize(
    ("scores", "before"),
    [
        (lambda dot, q, k, mask: dot(q, k), ""),
        (lambda dot, q, k, mask: dot(q, k) / 3 + mask, ""),
        (lambda dot, q, k, mask: mask + dot(q * 0.5, k * 0.25), ""),
        (lambda dot, q, k, mask: (dot(q, k) + mask) * 0.5 + weight(4, 5, 5), "mul add "),
        (lambda dot, q, k, mask: ix.where(TRIANGLE, dot(q, k) * 0.5 + mask, -np.inf), ""),
    ],
)
def test_attention(scores, before, product):
    assert attended(lambda *given: scores(product, *given), product=product) == f"{before}masked_attention"


def test_attention_whose_weights_are_cleared_of_nan():
    def cleared(scores):
        return ix.where(ix.isnan(weights := ix.softmax(scores, -1)), 0, weights)

    left = attended(lambda q, k, mask: ix.matmul(q, k) + mask, cleared)
    assert "masked_attention" in left and "softmax" not in left


def test_near_misses_of_attention():
    assert "attention" not in attended(lambda q, k, _: ix.matmul(q, k), lambda scores: ix.softmax(scores, 2))
    assert "attention" not in attended(lambda q, k, _: Tanh(ix.matmul(q, k)))
    assert "attention" not in attended(lambda q, k, _: ix.where(TRIANGLE, ix.matmul(q, k), -1e30))
    assert "attention" not in attended(lambda q, k, _: ix.where(ix.transpose(TRIANGLE), ix.matmul(q, k), -np.inf))

    def shown(x):
        weights = ix.softmax(ix.matmul(x, ix.swapaxes(x, 1, 2)), -1)
        return {"weights": weights, "y": ix.matmul(weights, x)}

    assert "attention" not in prepared(shown, x=X)


def test_heads_that_are_tiled_are_not_taken_for_repeated():
    def tiled(q, k, v, mask):
        return ix.attention(ix.swapaxes(q, 1, 2), *(ix.tile(ix.swapaxes(x, 1, 2), [2, 1, 1]) for x in (k, v)))

    assert prepared(tiled, **HEADS).count("broadcast") == 2


@pytest.mark.parametrize(("mask", "before"), [((1, 1, 1, 7), ""), ((2, 4, 1, 7), ""), ((2, 1, 1, 7), "broadcast ")])
def test_a_cache_that_lies_heads_first_is_not_moved(mask, before):
    def step(q, k, v, mask):
        return ix.attention(q, k, v, mask)

    cache = {"k": normal(2, 2, 7, 8), "v": normal(2, 2, 7, 6), "mask": normal(*mask)}
    assert prepared(step, q=normal(2, 4, 1, 8), **cache) == f"{before}masked_attention"
    chunk = prepared(lambda **given: ix.swapaxes(step(**given), 1, 2), q=normal(2, 4, 3, 8), **cache)
    assert chunk == f"transpose {before}masked_attention transpose"
    wide = prepared(lambda q, **rest: step(ix.swapaxes(q, 1, 2), **rest), q=normal(2, 9, 4, 8), **cache)
    assert wide == "transpose transpose masked_attention transpose"
