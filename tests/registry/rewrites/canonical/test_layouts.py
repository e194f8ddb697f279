"""Moves that cancel, and products that take in what surrounds them."""

import numpy as np
import pytest

from numerics import DType
from registry import idioms as ix
from registry.ops import Activate, Exp, Softmax
from shims import GraphBuilder, plan
from tests.support.canonical import prepared, weight
from tests.support.graphs import Scripted, graph_of, mnemonics, normal

X, IMAGE = normal(2, 3, 8), normal(2, 4, 6, 6)


def batch_norm(x):
    count = ix.dims(x)[1]
    return ix.batch_norm(x, weight(count), Exp(weight(count, seed=2)), weight(count, seed=3), weight(count), 1e-5)


def test_a_residual_network_keeps_one_transpose():
    def network(x):
        x = ix.max_pool(ix.relu(batch_norm(ix.conv(x, weight(8, 4, 3, 3), weight(8)))), [2, 2])
        inner = batch_norm(ix.conv(ix.pad(x, [(0, 0), (0, 0), (1, 0), (0, 1)]), weight(8, 4, 2, 2), groups=2))
        x = ix.relu(x + batch_norm(ix.conv(ix.relu(inner), weight(8, 8, 1, 1))))
        return ix.matmul(ix.flatten(ix.adaptive_avg_pool(x, [1, 1]), 1), weight(8, 3))

    assert prepared(network, x=IMAGE) == (
        "transpose conv add activate pool concat concat conv add activate linear add add activate reduce reduce linear"
    )


def test_patches_become_tokens_without_a_second_transpose():
    def tokens(x):
        return ix.swapaxes(ix.flatten(ix.conv(x, weight(8, 4, 2, 2), strides=[2, 2]), 2), 1, 2)

    assert prepared(tokens, x=IMAGE) == "transpose conv"


@pytest.mark.parametrize("how", [{"strides": [2, 2]}, {"pads": [(1, 0), (0, 0)]}, {"groups": 2}])
def test_only_a_plain_pointwise_convolution_is_a_linear(how):
    assert "conv" in prepared(lambda x: ix.conv(x, weight(6, 4 // how.get("groups", 1), 1, 1), **how), x=IMAGE)


@pytest.mark.parametrize(
    ("spelling", "left"),
    [
        (lambda x, w: ix.matmul(x, weight(8, 4)), "linear"),
        (lambda x, w: ix.matmul(x, ix.transpose(w)), "linear"),
        (lambda x, w: ix.matmul(ix.sliced(x, 2, 0, 4), w), "slice mat_mul"),
        (lambda x, w: ix.matmul(x, weight(2, 8, 4)), "mat_mul"),
        (lambda x, w: (ix.linear(x, weight(4, 8)) - weight(4)) / weight(1, 4) + weight(4, seed=2), "linear add"),
        (lambda x, w: ix.linear(x, w) * weight(4), "linear mul"),
        (lambda x, w: ix.linear(x, weight(4, 8)) * weight(3, 1), "linear mul"),
        (lambda x, w: ix.linear(x, weight(4, 8)) * ix.constant([1, 2, np.inf, 0], DType.F32), "linear mul"),
        (lambda x, w: ix.linear(x, weight(4, 8)) / ix.constant([1, 2, 3, 0], DType.F32), "linear div"),
        (lambda x, w: ix.linear(x, GraphBuilder().constant(np.eye(4, 8), format="f16")) * weight(4), "linear mul"),
        (lambda x, w: (y := ix.linear(x, weight(4, 8))) * weight(4) + y, "linear mul add"),
    ],
)
def test_products(spelling, left):
    assert prepared(spelling, x=X, w=normal(4, 8)) == left


def test_no_reshape_stands_between_a_product_and_its_epilogue():
    def block(x):
        product = ix.reshape(ix.matmul(ix.flatten(x, 0, 1), weight(8, 8)), [2, 3, 8])
        return Activate(product + weight(1, 1, 8), "gelu") + x

    assert prepared(block, x=X) == "linear add activate add"
    made = plan(graph_of(lambda b, x: block(x), x=X), Scripted())
    assert [name for name in mnemonics(made) if name != "reshape"] == ["chained_product"]


def test_all_that_follows_a_dynamically_quantized_product_is_one_chain():
    def layer(b, x):
        codes, scale, zero = ix.dynamic_quantize(x)
        sums = ix.int_matmul(codes, ix.constant(normal(8, 4) * 50, DType.I8), zero, ix.constant([0] * 4, DType.I8))
        return Activate(ix.cast(sums, DType.F32) * (scale * weight(4)) + weight(4), "gelu")

    assert mnemonics(plan(graph_of(layer, x=X), Scripted()))[-1] == "chained_product"


def random_step(random, x, earlier):
    shape, axis = ix.dims(x), int(random.integers(ix.rank_of(x)))
    alike = [y for y in earlier if sorted(ix.dims(y)) == sorted(shape)]
    other = alike[random.integers(len(alike))]
    other = ix.transpose(other, np.argsort(ix.dims(other))[np.argsort(np.argsort(shape))])
    steps = [
        lambda: ix.transpose(x, random.permutation(len(shape))),
        lambda: ix.transpose(x, random.permutation(len(shape))),
        lambda: ix.flatten(x, max(axis - 1, 0), axis),
        lambda: ix.reshape(x, [*shape[:axis], -1, 2 - shape[axis] % 2, *shape[axis + 1 :]]),
        lambda: ix.reshape(x, random.permutation(shape)),
        lambda: ix.unsqueeze(x, axis),
        lambda: x + other,
        lambda: x * weight(*(size if random.integers(2) else 1 for size in shape[axis:])),
        lambda: ix.reduce_max(x, axis, keepdims=True) - x,
        lambda: ix.concat([ix.flip(x, axis), other], axis),
        lambda: Softmax(x, axis),
        lambda: ix.linear(x, weight(shape[-1], shape[-1])),
        lambda: ix.layer_norm(x, -1, None, None, 0.1),
    ]
    return steps[random.integers(len(steps))]()


@pytest.mark.parametrize("seed", range(100))
def test_random_moves_keep_the_meaning(seed):
    def moves(x):
        random, values = np.random.default_rng(seed), [x]
        for _ in range(12):
            values.append(random_step(random, values[-1], values))
        return values[-1]

    prepared(moves, x=normal(2, 1, 4, 3))
