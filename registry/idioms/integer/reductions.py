"""Sums and means, along axes and under a window."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import prod

import numpy as np

from numerics import DType, FixedPoint
from registry.idioms.integer.codes import Codes, Grid, requantize, rescaled
from registry.idioms.integer.products import Weights, sums
from registry.idioms.shapes import axis_of
from registry.ir import GraphError, Rows, Value
from registry.ops import Pool, QuantizedAveragePool, Reduce, Window
from registry.ops.fixed_point import integers


def reduce_sum(x: Codes, axes: Sequence[int], to: Grid, unit: FixedPoint) -> Codes:
    """The axes are kept, with size 1. Terms whose sum could pass 32 bits first lose their lowest ones."""
    total, scale, largest = x.steps(), x.grid.scale, x.grid.reach
    for axis in (axis_of(x.value, axis) for axis in axes):
        largest *= total.type.capacity[axis]
        if excess := max(0, largest.bit_length() - 31):
            total = rescaled(total, 1, Grid(2 ** (excess + 1), 0, DType.I32), unit).value
            scale, largest = scale * 2 ** (excess + 1), largest >> excess
        total = Reduce(total, "sum", axis)
    return rescaled(total, scale, to, unit)


def reduce_mean(x: Codes, axes: Sequence[int], to: Grid, unit: FixedPoint) -> Codes:
    return reduce_sum(_divided(x, prod(length(x.value, axis) for axis in axes)), axes, to, unit)


def max_pool(x: Codes, window: Window) -> Codes:
    return Codes(Pool(x.value, "max", window), x.grid)


def sum_pool(x: Codes, window: Window, to: Grid, unit: FixedPoint) -> Codes:
    """As a depthwise convolution by ones."""
    ones = integers(np.ones((x.value.type.capacity[-1], *window.size, 1)), DType.I8)
    return rescaled(sums(x, Weights(ones, 1.0), None, window)[0], x.grid.scale, to, unit)


def average_pool(x: Codes, window: Window, to: Grid, unit: FixedPoint, count_padding: bool = False) -> Codes:
    """On the scale of `x` it is the chip's own pool. Otherwise the sums are rescaled, so that they are rounded once."""
    counts = reduce(np.multiply.outer, window.counts(x.value.type.capacity[1:-1]))[..., None]
    uniform = bool((counts == window.taps).all())
    if (x.grid.scale, x.grid.dtype) == (to.scale, to.dtype) and (uniform or not count_padding):
        pooled = QuantizedAveragePool(x.value, window, x.grid.zero, to.zero)
        return requantize(Codes(pooled, replace(to, low=None, high=None)), to, unit)
    if uniform or count_padding:
        return sum_pool(_divided(x, window.taps), window, to, unit)
    finer = min(2**12, 2 ** (29 - (window.taps * x.grid.reach).bit_length()))
    fine = Grid(x.grid.scale / finer, 0, DType.I32)
    means = sum_pool(x, window, fine, unit).value / integers(np.maximum(counts, 1), DType.I32)
    return requantize(Codes(means, fine), to, unit)


def length(x: Value, axis: int) -> int:
    size = x.type.shape[axis_of(x, axis)]
    if isinstance(size, Rows) or not size:
        raise GraphError(f"in integers, axis {axis} of {x.type} must have a fixed size, and not be empty")
    return size


def _divided(x: Codes, count: int) -> Codes:
    return Codes(x.value, replace(x.grid, scale=x.grid.scale / count))
