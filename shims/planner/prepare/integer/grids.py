"""Between quantize and dequantize ops, and the grids and weights that the integer idioms take."""

from dataclasses import replace
from functools import cache
from math import ceil, log2, prod

import numpy as np
from numpy.typing import ArrayLike

from numerics import Array, Bytes, DType, QuantFormat, Tensor, stored_as
from numerics.fixed_point import code_range
from registry.analysis.reference import values_of
from registry.idioms.integer import Codes, Grid, Weights
from registry.ir import Constant, RunError, TensorGraph, Value, named
from registry.ops import Affine, Broadcast, DequantizeLinear, QuantizeLinear
from registry.ops.elementwise import cast, scalar
from registry.ops.fixed_point import CODES
from registry.rewrites.dequantized import dequantized
from registry.rewrites.graph import RuleGraph

LEAST_SCALE = 2.0**-80
"""Of a weight, which may be all zeros."""
MASK_REACH = 512
"""What is added to scores before a softmax saturates no sooner. Its steps are then fine enough for a position bias."""
LARGEST_BIAS = 4000
"""Anything larger that is added to scores is there to hide them."""


def is_narrow(dtype: DType) -> bool:
    """Whether it is a float type that could not hold a scale."""
    return dtype.is_float and dtype.itemsize < 4


def reals(constant: Value) -> Array:
    """The values of a constant expression, in float64."""
    return values_of([constant], {})[0]


def spanning(low: float, high: float, bits: int, zero_point: bool) -> Grid:
    """The finest grid of signed codes that holds a range. As in TOSA, codes of over 8 bits have no zero point."""
    dtype, top = DType.I8 if bits <= 8 else DType.I16, 2 ** (bits - 1) - 1
    affine = zero_point and dtype is DType.I8
    scale = float(np.float32((high - low) / (2 * top + 1) if affine else max(-low, high) / top))
    zero = min(round(-top - 1 - low / scale), top) if affine else 0
    return Grid(scale, zero, dtype) if bits == 8 * dtype.itemsize else Grid(scale, zero, dtype, -top - 1, top)


def mask_grid(elements: ArrayLike) -> Grid:
    """For a mask that holds these. Only those that hide a score reach its ends."""
    sizes = np.abs(np.asarray(elements, np.float64))
    largest = 1.01 * sizes.max(initial=0, where=sizes <= LARGEST_BIAS)
    return Grid(2.0 ** ceil(log2(max(largest, MASK_REACH)) - 15), 0, DType.I16)


def grid_of(op: Affine) -> Grid | None:
    """Its grid, if it has integer codes and one scale for the whole tensor. The scale must be a constant."""
    if not op.by_tensor or op.code_type not in CODES or not 0 < (scale := reals(op.scale).item()) < np.inf:
        return None
    return Grid(scale, int(reals(op.zero)) if op.zero else 0, op.code_type, op.low, op.high)


def quantize(x: Value, grid: Grid) -> Value:
    scale, zero = _factors(grid, x.type.dtype)
    return QuantizeLinear(x, scale, zero, grid.dtype, low=grid.low, high=grid.high)


def dequantize(codes: Codes, dtype: DType) -> Value:
    return DequantizeLinear(codes.value, *_factors(codes.grid, dtype), dtype)


def _factors(grid: Grid, dtype: DType) -> tuple[Value, Value | None]:
    return scalar(grid.scale, dtype), scalar(grid.zero, grid.dtype) if grid.zero else None


def encoded(constant: Value, grid: Grid) -> Value:
    """The codes of a constant expression, which is read only when they are."""
    if isinstance(constant, Broadcast):
        return Broadcast(encoded(constant.x, grid), constant.shape)
    source = _tensor(constant)

    def read(start: int, stop: int) -> Bytes:
        return np.ascontiguousarray(grid.encode(source.decoded(start, stop)), grid.dtype.numpy).view(np.uint8)

    return Constant(Tensor(source.shape, grid.dtype, read, (source, grid)))


def rounded_weight(weight: Value, format: QuantFormat) -> Value:
    """A float weight as a dequantize of symmetric codes. Neither they nor their scales are computed until it loads."""
    source, top = _tensor(weight), 2 ** (format.bits - 1) - 1
    outputs, block = source.shape[0], min(format.block, source.width) if format.scale_by == "block" else source.width
    starts = np.arange(0, source.width, block)
    shape = {"tensor": (), "block": (*source.shape[:-1], len(starts))}.get(format.scale_by or "", (outputs,))

    @cache
    def scales() -> Array:
        """[rows, blocks]"""
        pieces = [np.maximum.reduceat(np.abs(source.decoded(*rows)), starts, axis=1) for rows in source.pieces()]
        found = np.maximum(np.concatenate(pieces).reshape(outputs, -1) / top, LEAST_SCALE)
        if not np.isfinite(found).all():
            raise RunError(f"{weight.name or 'a weight'} holds a NaN or an infinity, which integer codes cannot")
        shared = found if len(shape) > 1 else found.max(axis=1 if shape else None, keepdims=True)
        return np.broadcast_to(shared, found.shape).astype(np.float32).reshape(source.rows, -1)

    def read_scales(start: int, stop: int) -> Bytes:
        distinct = scales().reshape(prod(shape), -1)[:, 0].astype(weight.type.dtype.numpy)
        return distinct.reshape(-1, prod(shape[-1:]))[start:stop].view(np.uint8)

    def read_codes(start: int, stop: int) -> Bytes:
        steps = np.repeat(scales()[start:stop], block, axis=1)[:, : source.width]
        return np.asarray(np.rint(source.decoded(start, stop) / steps), dtype.numpy).view(np.uint8)

    dtype, identity = DType.I8 if format.bits <= 8 else DType.I16, (source, str(format), format.block)
    codes = Constant(Tensor(source.shape, dtype, read_codes, identity))
    scale = Constant(Tensor(shape, stored_as(weight.type.dtype), read_scales, (*identity, "scales"), costly=True))
    by_block = {"axis": len(shape) - 1, "block": block} if len(shape) > 1 else {}
    return DequantizeLinear(codes, scale, None, weight.type.dtype, low=-top - 1, high=top, **by_block)


def weights_of(weight: Value) -> Weights | None:
    """The codes behind a constant weight, if their scales go by tensor, by output, or by block of the last axis."""
    if (op := dequantized(weight)) is None or not all(x.type.dtype.is_integer for x in (op.x, op.zero) if x):
        return None
    low, high = op.limits
    holding = [dtype for dtype in (op.code_type, *CODES) if dtype in CODES and _holds(dtype, low, high)]
    if not holding or (not op.by_tensor and op.axis != (len(weight.type.shape) - 1 if op.block else 0)):
        return None
    bits = op.bits if _holds(holding[0], low, high, op.bits) else 8 * holding[0].itemsize
    return Weights(cast(op.x, holding[0]), op.scale, op.zero or 0, op.block, bits)


def _holds(dtype: DType, low: int, high: int, bits: int | None = None) -> bool:
    least, most = code_range(dtype, bits)
    return least <= low and high <= most


def with_signed_codes(graph: TensorGraph, bytes_too: bool) -> TensorGraph:
    """Codes that only pass from a quantize to its dequantizes are held as i8 or i16, with their zero point moved."""
    new: dict[Value, Value] = {}
    g = RuleGraph(graph)
    for op in graph.ops:
        if not isinstance(op, QuantizeLinear) or not op.dtype.is_integer or graph.leaves(op):
            continue
        pairs = [each for each in graph.users(op) if isinstance(each, DequantizeLinear) and each.x is op]
        known = all(each.by_tensor and g.constants.issuperset(each.operands[1:]) for each in (op, *pairs))
        wanted = op.dtype not in CODES or (op.dtype is DType.U8 and bytes_too)
        if wanted and known and op.bits <= 16 and len(pairs) == len(graph.users(op)):
            dtype, (low, high) = DType.I8 if op.bits <= 8 else DType.I16, op.limits
            offset = 0 if _holds(dtype, low, high) else code_range(dtype)[0] - low
            moved = _moved(op, op.x, dtype, offset)
            new |= {each: _moved(each, moved, dtype, offset) for each in pairs}
    return graph.replaced(new) if new else graph


def _moved(op: Affine, x: Value, codes: DType, offset: int) -> Value:
    low, high = (limit + offset for limit in op.limits)
    zero = int(reals(op.zero) if op.zero else 0) + offset
    with named(op.name):
        dtype = codes if isinstance(op, QuantizeLinear) else op.dtype
        return replace(op, x=x, zero=scalar(zero, codes), dtype=dtype, low=low, high=high)


def _tensor(constant: Value) -> Tensor:
    if isinstance(constant, Constant):
        return constant.tensor
    return Tensor.computed(constant.type.capacity, constant.type.dtype, lambda: reals(constant))
