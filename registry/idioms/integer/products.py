"""Matmuls and convolutions: their codes' sums, and the rescale after them."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from numerics import Array, DType, FixedPoint
from numerics.fixed_point import code_range
from registry.idioms.constants import known
from registry.idioms.integer.codes import Codes, Grid, Reals, derived, rescaled, rescaled_by_channel, values_of
from registry.ir import Node, Value
from registry.ops import QuantizedConv, QuantizedLinear, QuantizedMatMul, Window


@dataclass(frozen=True)
class Weights:
    """Constant codes [n, k] or [out, *window, channels], which stand for scale * (code - zero).

    The scale and the zero point are one number, or [n]. With a `block`, they have the codes' shape but for the last
    axis, where each serves so many codes.
    """

    value: Value
    scale: Reals
    zero: Reals = 0
    block: int = 0
    bits: int = 8


def linear(x: Codes, weights: Weights, bias: Reals | None, to: Grid, unit: FixedPoint) -> Codes:
    """The bias is in reals, [n]."""
    return rescaled_by_channel(*sums(x, weights, bias), x.grid.scale, to, unit)


def conv(x: Codes, weights: Weights, bias: Reals | None, window: Window, to: Grid, unit: FixedPoint) -> Codes:
    return rescaled_by_channel(*sums(x, weights, bias, window), x.grid.scale, to, unit)


def matmul(a: Codes, b: Codes, to: Grid, unit: FixedPoint, factor: float = 1.0) -> Codes:
    """factor * (a @ b)"""
    wide = _is_wide(a.grid, b.grid.dtype, a.value.type.capacity[-1] * a.grid.reach * b.grid.reach)
    product = QuantizedMatMul(a.value, b.value, a.grid.zero, b.grid.zero, DType.I64 if wide else DType.I32)
    return rescaled(product if factor > 0 else -product, a.grid.scale * b.grid.scale * abs(factor), to, unit)


def sums(x: Codes, weights: Weights, bias: Reals | None, window: Window | None = None) -> tuple[Value, Reals]:
    """A layer before its rescale, and the scales, one or [n], by which it and the scale of `x` give its reals."""
    shape, dtype = weights.value.type.capacity, weights.value.type.dtype
    low, high = code_range(dtype, weights.bits if dtype.itemsize == 1 else None)
    zero, step = _zero_points(weights), None
    largest = prod(shape[1:]) * x.grid.reach * (high - low if zero else max(-low, high))
    if (weights.block and len(_shape(weights.scale)) > 1) or not _is_positive(weights.scale):
        step_type = DType.I16 if largest < 2**31 else DType.I8
        weights, step = _with_steps(weights, step_type)
        largest *= -code_range(step_type)[0]
    wide = DType.I64 if _is_wide(x.grid, dtype, largest) else DType.I32

    codes, limit = None, None
    if bias is not None:
        weights, limit = _with_room(weights, zero, bias, x.grid.scale, (code_range(wide)[1] - largest) // 2)
        codes = derived(_bias_codes, shape[:1], wide, bias, weights.scale, x.grid.scale)
    fields = x.value, weights.value, codes, x.grid.zero, zero, step, weights.block, weights.bits, wide, limit
    return QuantizedConv(*fields, window) if window else QuantizedLinear(*fields), weights.scale


def _is_wide(x: Grid, other: DType, largest: int) -> bool:
    """16-bit codes always sum in 48 bits, as in TOSA."""
    return DType.I16 in (x.dtype, other) or largest >= 2**30


def _shape(reals: Reals) -> tuple[int, ...]:
    return reals.type.capacity if isinstance(reals, Node) else np.shape(reals)


def _at_hand(reals: Reals) -> Array | None:
    """Its values, if no weight has to be read for them."""
    return known(reals) if isinstance(reals, Node) else values_of(reals)


def _is_positive(scales: Reals) -> bool:
    """A file's may be negative or 0, which no multiplier is. Those that are worked out from a weight never are."""
    values = known(scales, scales.type.size) if isinstance(scales, Node) else values_of(scales)
    return values is None or bool((values > 0).all())


def _full_rank(weights: Weights, factor: Reals) -> tuple[int, ...]:
    """The shape in which its scales or zero points broadcast to the codes."""
    given = _shape(factor)
    return given if weights.block and len(given) > 1 else (prod(given), *(1 for _ in weights.value.type.shape[1:]))


def _zero_points(weights: Weights) -> Value | None:
    """With the codes' rank and dtype; `None` if they are all 0."""
    if (values := _at_hand(weights.zero)) is not None and not values.any():
        return None
    return derived(np.asarray, _full_rank(weights, weights.zero), weights.value.type.dtype, weights.zero)


def _with_steps(weights: Weights, dtype: DType) -> tuple[Weights, Value]:
    """Each scale as a whole number of steps, with its sign, and the weights with the size of each channel's step."""
    shape, most = _full_rank(weights, weights.scale), code_range(dtype)[1]
    sizes = derived(_step_sizes, shape[:1], DType.F64, weights.scale, most)
    return replace(weights, scale=sizes), derived(_steps, shape, dtype, weights.scale, most)


def _step_sizes(scales: Array, most: Array) -> Array:
    largest = np.abs(scales).reshape(*scales.shape[:1] or [1], -1).max(1, initial=0)
    return np.where(largest > 0, largest / most, 2.0**-30)


def _steps(scales: Array, most: Array) -> Array:
    return np.asarray(np.rint(scales.T / _step_sizes(scales, most)).T)


def _with_room(weights: Weights, zero: Value | None, bias: Reals, x_scale: float, room: int) -> tuple[Weights, int]:
    """The weights, on scales at which the bias fits in the room that the products leave, and its largest code.

    A channel whose weights are all but zero may have so fine a scale that it does not. That one is coarsened by a
    whole factor, which loses nothing that shows beside its bias.
    """
    reals, scales = _at_hand(bias), _at_hand(weights.scale)
    if reals is not None and scales is not None:
        largest = np.abs(_bias_codes(reals, scales, np.asarray(x_scale))).max(initial=0)
        if largest <= room:
            return weights, int(largest)
    codes = weights.value.type
    factors = derived(_coarsening, codes.capacity[:1], DType.F64, bias, weights.scale, x_scale * room)
    value = derived(_coarsened, codes.capacity, codes.dtype, weights.value, zero or 0, factors, weights.block or 1)
    return replace(
        weights, value=value, scale=derived(_times, codes.capacity[:1], DType.F64, weights.scale, factors)
    ), room


def _bias_codes(bias: Array, scales: Array, x_scale: Array) -> Array:
    return np.asarray(np.rint(bias.ravel() / (scales.ravel() * x_scale)))


def _coarsening(bias: Array, scales: Array, room: Array) -> Array:
    return np.asarray(np.maximum(1, np.ceil(np.abs(bias.ravel() / (scales.ravel() * room)))))


def _coarsened(codes: Array, zero: Array, factors: Array, block: Array) -> Array:
    if zero.ndim and zero.shape[-1] > 1:
        zero = zero.repeat(int(block), -1)[..., : codes.shape[-1]]
    rows, zero, codes = factors > 1, np.broadcast_to(zero, codes.shape), codes.copy()
    codes[rows] = np.rint((codes[rows] - zero[rows].astype(np.float64)).T / factors[rows]).T + zero[rows]
    return codes


def _times(scales: Array, factors: Array) -> Array:
    return np.asarray(scales.ravel() * factors)
