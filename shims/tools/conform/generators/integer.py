"""The ops of integer NPUs, on codes from all over their range, at its ends, and on the ties of each rounding."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Literal, TypeAlias, get_args

import numpy as np

from numerics import Array, DType, FixedPoint
from numerics.fixed_point import ShiftRounding, code_range, multiplier_and_shift
from registry import ops
from registry.analysis.reference import values_of
from registry.idioms.integer import Codes, Grid, add
from registry.idioms.integer.codes import rescaled_by_channel
from registry.ir import Dim, Node, TensorGraph, TensorType, Value, walk
from registry.ops import Window
from registry.ops.fixed_point import CODES, TABLE_ENTRIES, integers
from shims.tools.conform.draw import FEW, MANY, CaseGenerator, Draw, Situation, cases, since
from shims.tools.conform.generators.windows import OTHERS, PADDED, image_shape

I8, U8, I16, I32, I64 = DType.I8, DType.U8, DType.I16, DType.I32, DType.I64
BLOCK = 16
Weights: TypeAlias = Literal["symmetric", "zero points", "4 bits", "blocks"]

BRIEF = since(2, [
    Situation("odd sizes", MANY),
    Situation("exact ties", MANY, values="ties", varying=True),
    Situation("extreme codes", FEW, values="level"),
])  # fmt: skip
THOROUGH = since(2, [
    *BRIEF,
    Situation("round sizes", (8, 16, 32), (16, 32, 64), (64, 128)),
    Situation("sizes of one", (1,), (1,), (1,)),
    Situation("no rows", (0,)),
    Situation("no width", FEW, widths=(0,)),
    Situation("large sizes", (67, 131), (131, 259), (259, 515), varying=True),
])  # fmt: skip
SUMS = since(2, [
    *THOROUGH,
    Situation("no terms", FEW, terms=(0,)),
    Situation("long sums of extreme codes", MANY, (3, 7), (4099, 8192), values="level"),
])  # fmt: skip


def products() -> Iterator[CaseGenerator]:
    yield cases(SUMS, linear, I8)
    yield cases(SUMS, convolution, I8, PADDED)
    yield cases(SUMS, matmul, I8, I8)
    yield cases(SUMS, linear, I16)
    yield cases(BRIEF, linear, U8)
    yield cases(BRIEF, linear, I16, "zero points")
    yield from (cases(BRIEF, linear, I8, weights) for weights in ("zero points", "4 bits", "blocks"))
    yield from (cases(BRIEF, convolution, I8, window) for window in OTHERS)
    yield from (cases(BRIEF, convolution, dtype, PADDED, groups=groups) for dtype in CODES for groups in (3, None))
    yield cases(BRIEF, convolution, I16, PADDED)
    yield from (cases(BRIEF, convolution, U8, PADDED, weights) for weights in ("zero points", "blocks"))
    yield from (cases(BRIEF, matmul, a, b) for a, b in ((U8, I8), (I16, I16)))


def fixed_point() -> Iterator[CaseGenerator]:
    for rounding, by_channel in product(get_args(ShiftRounding), (True, False)):
        yield cases(THOROUGH if by_channel else BRIEF, _rescale, I32, I8, 32, rounding, by_channel)
        yield cases(BRIEF, _rescale, I8, I32 if by_channel else I16, 32, rounding, by_channel)
    yield from (cases(BRIEF, _rescale, x, y, 32, "single", False) for x, y in ((U8, I8), (I8, U8), (I16, I16)))
    yield from (cases(BRIEF, _rescale, x, y, 16, "single", True) for x, y in ((I32, I8), (I64, I16), (I64, I32)))
    yield from (cases(THOROUGH, table, dtype) for dtype in TABLE_ENTRIES)
    yield cases(THOROUGH, average_pool, I8, PADDED)
    yield from (cases(BRIEF, average_pool, I8, window) for window in (Window((2, 2), strides=(2, 2)), *OTHERS[2:3]))
    yield from (cases(BRIEF, average_pool, dtype, PADDED) for dtype in (U8, I16))


def chains() -> Iterator[CaseGenerator]:
    for rounding in get_args(ShiftRounding):
        yield cases(SUMS, _chain, partial(convolution, dtype=I8, window=PADDED), rounding, residual=True)
        yield cases(BRIEF, _chain, partial(linear, dtype=I8), rounding)
        yield cases(BRIEF, _chain, lambda d: codes(d, (d.rows, d.width()), I8), rounding, residual=True)
    yield cases(BRIEF, _chain, partial(convolution, dtype=I8, window=PADDED, groups=None))
    yield cases(BRIEF, _chain, partial(matmul, left=I8, right=I8))
    yield cases(BRIEF, _chain, partial(linear, dtype=I16))


def _chain(d: Draw, head: Callable[[Draw], Value], rounding: ShiftRounding = "single", residual: bool = False) -> Node:
    """A product's rescale, and perhaps a sum with other codes."""
    first, unit = head(d), FixedPoint(rounding=rounding)
    dtype = I16 if first.type.dtype is I64 else I8
    largest = max(1, np.abs(values_of([first], d.known, d.count)[0], dtype=np.float64).max(initial=0))
    scales = 2 ** d.random.uniform(-2, 1, first.type.capacity[-1]) * code_range(dtype)[1] / max(largest, 128)
    grids = [Grid(2 ** d.random.uniform(-0.5, 0.5), _zero(d, dtype), dtype) for _ in range(3)]
    if d.situation.values == "ties":
        scales, grids = 2 ** np.rint(np.log2(scales)), [replace(grid, scale=2**n) for n, grid in enumerate(grids)]
    y = rescaled_by_channel(first, scales, 1, grids[0], unit)
    if residual:
        y = add(y, Codes(codes(d, first.type.shape, dtype), grids[1]), grids[2].clamped(0, np.inf), unit)
    inputs = tuple(node for node in walk([y.value]) if not node.operands)
    return ops.FixedPointChain(inputs, TensorGraph.between(inputs, [y.value]))


def linear(d: Draw, dtype: DType, weights: Weights = "symmetric") -> ops.QuantizedLinear:
    shape = d.width(), d.terms(BLOCK if weights == "blocks" else 1)
    return ops.QuantizedLinear(codes(d, (d.rows, shape[1]), dtype), *_weighted(d, shape, dtype, weights))


def convolution(
    d: Draw, dtype: DType, window: Window, weights: Weights = "symmetric", groups: int | None = 1
) -> ops.QuantizedConv:
    """With no number of groups it is depthwise."""
    out, each = (d.width(groups), -(-d.terms() // window.taps)) if groups else (d.width(), 1)
    x = codes(d, image_shape(d, window, each * (groups or out)), dtype)
    return ops.QuantizedConv(x, *_weighted(d, (out, *window.size, each), dtype, weights), window)


def matmul(d: Draw, left: DType, right: DType) -> ops.QuantizedMatMul:
    k = d.terms()
    a, b = codes(d, (2, 3, d.rows, k), left), codes(d, (2, d.among((1, 3)), k, d.width()), right)
    return ops.QuantizedMatMul(a, b, _zero(d, left), _zero(d, right), I64 if I16 in (left, right) else I32)


def table(d: Draw, dtype: DType) -> Node:
    entries = d.random.integers(*code_range(dtype), TABLE_ENTRIES[dtype], endpoint=True)
    if dtype is I16:  # TOSA holds the difference of neighbours in 16 bits
        entries = np.sort(entries) if d.random.random() < 0.5 else entries // 2
    return ops.Table(codes(d, (d.rows, d.width()), dtype), integers(entries, dtype))


def average_pool(d: Draw, dtype: DType, window: Window) -> Node:
    x = codes(d, image_shape(d, window, d.width()), dtype)
    return ops.QuantizedAveragePool(x, window, _zero(d, dtype), _zero(d, dtype))


def _rescale(d: Draw, source: DType, dtype: DType, bits: int, rounding: ShiftRounding, by_channel: bool) -> Node:
    width, (low, high), x_zero, zero = d.width(), code_range(source), _zero(d, source), _zero(d, dtype)
    count = width if by_channel else 1
    if d.situation.values == "ties":  # halves, and the values next to them that double rounding takes for halves
        shifts = d.random.integers(2, 6 if source in CODES else 12, count)
        multiplier, shift = multiplier_and_shift(2.0**-shifts, bits)
        halves = d.random.integers(-4, 4, (d.count, width)) * 2 + 1
        steps = (halves << shifts - 1) + d.random.integers(-1, 2, halves.shape)
        x = d.holding(TensorType((d.rows, width), source), np.clip(steps + x_zero, low, high))
    else:  # some results saturate, and some are close to zero
        whole_range = min(code_range(dtype)[1], 2**12 * high // 16, 2**27) / high
        multiplier, shift = multiplier_and_shift(whole_range * 2 ** d.random.uniform(-4, 1, count), bits)
        x = codes(d, (d.rows, width), source)
    low_limit = zero if d.random.random() < 0.25 else None
    factors = integers(multiplier, DType.of(multiplier.dtype)), integers(shift, I8)
    return ops.Rescale(x, *factors, dtype, x_zero, zero, rounding, low_limit)


def _weighted(
    d: Draw, shape: tuple[int, ...], x: DType, weights: Weights
) -> tuple[Value, Value | None, int, Value | None, Value | None, int, int, DType, None]:
    """The fields that follow `x` in a matmul or a convolution."""
    dtype, bits = U8 if weights == "zero points" else I8, 4 if weights in ("4 bits", "blocks") else 8
    limits, block = code_range(dtype, bits), BLOCK if weights == "blocks" else 0
    weight = integers(_between(d, shape, *limits), dtype)
    factors = (*shape[:-1], -(-shape[-1] // block)) if block else (shape[0], *(1 for _ in shape[1:]))
    zero = integers(_between(d, factors, *limits), dtype) if weights in ("zero points", "blocks") else None
    step = integers(_between(d, factors, -128, 127), I8) if block else None
    sums = I64 if x is I16 else I32
    bias = integers(_between(d, shape[:1], *code_range(sums, 40 if x is I16 else 24)), sums)
    x_zero = int(_between(d, (1,), *code_range(x))[0]) if weights == "zero points" else _zero(d, x)
    return weight, bias if d.random.random() < 0.8 else None, x_zero, zero, step, block, bits, sums, None


def codes(d: Draw, shape: Sequence[Dim], dtype: DType) -> Value:
    type = TensorType(tuple(shape), dtype)
    return d.holding(type, _between(d, type.at(d.count), *code_range(dtype)))


def _zero(d: Draw, dtype: DType) -> int:
    """As in TOSA, only bytes have a zero point."""
    return int(_between(d, (1,), *code_range(dtype))[0]) if dtype.itemsize == 1 else 0


def _between(d: Draw, shape: tuple[int, ...], low: int, high: int) -> Array:
    if d.situation.values == "level":  # one end all along a row
        return np.broadcast_to(d.random.choice([low, high], (*shape[:-1], 1)), shape)
    return d.random.integers(low, high, shape, endpoint=True)
