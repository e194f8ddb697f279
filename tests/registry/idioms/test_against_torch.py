"""Activations, windows, resizing, norms and attention."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from registry import idioms as ix
from tests.support.idioms import doubles, integers, same, through

IMAGE = doubles(2, 4, 7, 10)


def eager(function, *args, **kwargs):
    return function(*(torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in args), **kwargs)


def both_sides(padding):
    return [(n, n) for n in padding]


@pytest.mark.parametrize(
    ("name", "args"),
    [
        *((name, ()) for name in ("relu", "selu", "softsign", "hardsigmoid", "hardswish", "mish")),
        *((name, (0.3,)) for name in ("leaky_relu", "elu", "celu", "softplus")),
        *((name, (0,)) for name in ("softmax", "log_softmax")),
    ],
)
def test_activations(name, args):
    x = np.array([[-800, -30, -3, -1e-9, 0, 1e-9, 0.7, 3, 800], [np.nan, *range(8)]]).T
    same(through(getattr(ix, name), x, *args), eager(getattr(functional, name), x, *args))


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("stride", "dilation", "padding"), [((1, 1), (1, 1), (0, 0)), ((2, 2), (1, 1), (1, 2)), ((3, 2), (2, 3), (2, 0))]
)
def test_convolutions(stride, dilation, padding, groups):
    theirs = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    ours = {"strides": stride, "dilations": dilation, "pads": both_sides(padding), "groups": groups}
    operands = IMAGE, doubles(6, 4 // groups, 3, 4), doubles(6)
    same(through(ix.conv, *operands, **ours), eager(functional.conv2d, *operands, **theirs))
    operands, more = (IMAGE, doubles(4, 6 // groups, 3, 4), doubles(6)), {"output_padding": (stride[0] - 1, 0)}
    same(
        through(ix.conv_transpose, *operands, **ours, **more),
        eager(functional.conv_transpose2d, *operands, **theirs, **more),
    )
    x, weight = integers(*IMAGE.shape, low=0, high=255, dtype="u1"), integers(6, 4 // groups, 3, 4, dtype="i1")
    zeros = np.array(131, "u1"), integers(6, dtype="i1")
    exact = eager(functional.conv2d, x - 131.0, weight - zeros[1].reshape(6, 1, 1, 1) * 1.0, **theirs)
    same(through(ix.int_conv, x, weight, *zeros, **ours), exact.int())


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(("size", "stride", "padding"), list(itertools.product([2, 3], [1, 2, 3], [0, 1])))
def test_pools(size, stride, padding, ceil_mode):
    ours = {
        "size": (size, size),
        "strides": (stride, stride),
        "pads": both_sides([padding] * 2),
        "ceil_mode": ceil_mode,
    }
    ties = IMAGE.round()
    for gap in 1, 2:
        values, places = eager(functional.max_pool2d, ties, size, stride, padding, gap, ceil_mode, True)
        same(through(ix.max_pool, ties, dilations=(gap, gap), **ours), values)
        same(through(ix.max_pool_indices, ties, dilations=(gap, gap), **ours), places)
    for counted in False, True:
        theirs = eager(functional.avg_pool2d, IMAGE, size, stride, padding, ceil_mode, counted)
        same(through(ix.avg_pool, IMAGE, count_include_pad=counted, **ours), theirs)


@pytest.mark.parametrize("size", [(1, 1), (3, 5), (7, 13)])
def test_adaptive_pools(size):
    same(through(ix.adaptive_avg_pool, IMAGE, size), eager(functional.adaptive_avg_pool2d, IMAGE, size))


def test_same_padding_puts_the_odd_one_where_asked():
    assert ix.same_pads([7, 10], [3, 3], [2, 2]) == [(1, 1), (0, 1)]
    assert ix.same_pads([7, 10], [4, 1], [1, 3], lower=True) == [(2, 1), (0, 0)]


@pytest.mark.parametrize("size", [(14, 20), (3, 5), (9, 4)])
@pytest.mark.parametrize(
    ("mode", "antialias"), [("nearest", False), ("linear", False), ("cubic", False), ("linear", True), ("cubic", True)]
)
def test_resize(mode, antialias, size):
    def resized(x):
        for axis, count in enumerate(size, 2):
            step = IMAGE.shape[axis] / count
            smooth = {"stretch": step, "exclude_outside": True, "cubic_a": -0.5} if antialias else {}
            x = ix.resize(x, axis, (np.arange(count) + 0.5) * step - 0.5 * (mode != "nearest"), mode, **smooth)
        return x

    theirs = "nearest-exact" if mode == "nearest" else f"bi{mode}"
    same(through(resized, IMAGE), eager(functional.interpolate, IMAGE, size, mode=theirs, antialias=antialias))


def test_norms():
    gain, bias, mean, variance = (np.exp(doubles(4, seed=n)) for n in range(4))
    same(
        through(ix.batch_norm, IMAGE, mean, variance, gain, bias, 1e-3),
        eager(functional.batch_norm, IMAGE, mean, variance, gain, bias, eps=1e-3),
    )
    same(through(ix.group_norm, IMAGE, 2, gain, bias, 1e-3), eager(functional.group_norm, IMAGE, 2, gain, bias, 1e-3))
    same(through(ix.instance_norm, IMAGE, None, None, 1e-3), eager(functional.instance_norm, IMAGE, eps=1e-3))
    gain = doubles(7, 10)
    same(
        through(ix.layer_norm, IMAGE, -2, gain, None, 1e-3),
        eager(functional.layer_norm, IMAGE, (7, 10), gain, eps=1e-3),
    )
    same(through(ix.rms_norm, IMAGE, 2, gain, 1e-3), eager(functional.rms_norm, IMAGE, (7, 10), gain, 1e-3))
    same(through(ix.vector_norm, IMAGE, 3, (1, 2)), eager(torch.linalg.vector_norm, IMAGE, 3, (1, 2)))
    same(through(ix.variance, IMAGE, 1, correction=1), eager(torch.var, IMAGE, 1))


@pytest.mark.parametrize("lead", [(), (4,), (2, 4), (3, 2, 4)])
@pytest.mark.parametrize("mask", [None, "causal", doubles(3, 5), np.tri(3, 5, -1, bool)])
def test_attention(lead, mask):
    shared = (*lead[:-1], 2) if lead else ()
    q, k, v = doubles(*lead, 3, 8), doubles(*shared, 5, 8), doubles(*shared, 5, 6)
    causal = isinstance(mask, str)
    mask = None if causal else mask
    theirs = eager(functional.scaled_dot_product_attention, q, k, v, mask, is_causal=causal, enable_gqa=bool(lead))
    same(through(ix.attention, q, k, v, mask, causal=causal), theirs)
