"""Convolution and pooling, against torch, which holds channels first."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from shims import GraphError, ops
from tests.registry.analysis.test_reference import close, double
from tests.support.graphs import meant, normal

WINDOWS = [
    ops.Window((3,)),
    ops.Window((3, 2), strides=(2, 1), dilations=(1, 3), pads=((2, 0), (1, 2))),
    ops.Window((1, 1), strides=(2, 2)),
    ops.Window((2, 1, 3), pads=((0, 1), (0, 0), (1, 1))),
]


def first(array):
    return double(array).movedim(-1, 1)


def padded(x, window, value):
    return F.pad(first(x), [pad for pair in reversed(window.pads) for pad in pair], value=value)


@pytest.mark.parametrize("groups", [1, 2, 6])
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_convolution(window, groups):
    rank = len(window.size)
    x, w = normal(2, *(7, 5, 4)[:rank], 6), normal(12, *window.size, 6 // groups)
    conv = getattr(F, f"conv{rank}d")
    wanted = conv(padded(x, window, 0), first(w), stride=window.strides, dilation=window.dilations, groups=groups)
    close(meant(lambda b, x, w: b.conv(x, w, window), x=x, w=w), wanted.movedim(1, -1))


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_pooling(window):
    rank = len(window.size)
    x = normal(2, *(7, 5, 4)[:rank], 3) - 2
    top = getattr(F, f"max_pool{rank}d")(padded(x, window, -np.inf), window.size, window.strides, 0, window.dilations)
    close(meant(lambda b, x: b.pool(x, "max", window), x=x), top.movedim(1, -1))
    ones = torch.ones(3, 1, *window.size).double()
    sums = getattr(F, f"conv{rank}d")(padded(x, window, 0), ones, None, window.strides, 0, window.dilations, 3)
    close(meant(lambda b, x: b.pool(x, "sum", window), x=x), sums.movedim(1, -1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, x: ops.Window((3, 3), strides=(1,)), "an entry for each spatial axis"),
        (lambda b, x: ops.Window((3,), strides=(0,)), "sizes and steps are positive"),
        (lambda b, x: ops.Window((3,), pads=(1,)), "pairs for its pads"),
        (lambda b, x: b.pool(x, "max", ops.Window((6,))), "larger than x and its padding"),
        (lambda b, x: b.pool(x, "mean", ops.Window((2,))), "the kinds are max, sum"),
        (lambda b, x: b.conv(x, b.constant(normal(4, 2, 3))), "channels must divide"),
        (lambda b, x: b.conv(x, b.constant(normal(3, 2, 2))), "a multiple of the 2 groups"),
    ],
)
def test_a_fault_is_named(build, message):
    with pytest.raises(GraphError, match=message):
        meant(build, x=normal(1, 5, 4))
