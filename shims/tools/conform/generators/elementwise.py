"""Elementwise ops, activations and chains of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import get_args

from numerics import DType
from numerics.contract import PRESUMED
from numerics.dtypes import COMMON_DTYPES
from registry import ops
from registry.idioms.constants import constant
from registry.ir import Dim, Node, TensorGraph, TensorType, Value
from registry.ops.activations import Activation
from registry.ops.affine import limits_of
from shims.tools.conform.draw import BRIEF, FLOATS, THOROUGH, CaseGenerator, Draw, cases, depth, since

PATTERNS = (("rw", "w"), ("r1", "rw"), ("r1", "1w"), ("rw", ""), ("3rw", "r1"), ("2wr", "21r"), ("2r132", "21w12"))
"""Pairs of shapes that broadcast, a character an axis: the rows, a width, or that size."""


def singles() -> Iterator[CaseGenerator]:
    for kind in get_args(ops.Elementwise):
        if kind is not ops.Cast:
            dtypes = _dtypes(kind)
            newer = getattr(kind, "declared_as", None) not in (None, *PRESUMED)
            for dtype in dtypes:
                situations = depth(dtype is dtypes[0])
                yield cases(since(2, situations) if newer else situations, _single, kind, dtype)
    pairs = [pair for dtype in COMMON_DTYPES for hub in (DType.F32, DType.I32) for pair in ((hub, dtype), (dtype, hub))]
    yield from (cases(BRIEF, _cast, source, to) for source, to in dict.fromkeys(pairs) if source is not to)
    for dtype in (dtype for dtype in DType if dtype not in COMMON_DTYPES):
        yield from (cases(since(2, BRIEF), _cast, *pair) for pair in ((DType.F32, dtype), (dtype, DType.F32)))
    yield from (cases(THOROUGH, _broadcast, ops.Sub, pattern) for pattern in PATTERNS)
    yield cases(BRIEF, _broadcast, ops.Where, ("r1", "w", "3rw"))
    yield cases(BRIEF, _broadcast, ops.Add, ("r", "r"))
    yield cases(BRIEF, _broadcast, ops.Div, ("", ""))
    yield cases(BRIEF, lambda d: d.input((d.rows, width := d.width())) * d.constant((width,)))
    yield cases(BRIEF, lambda d: d.input((d.rows, d.width())) * 0.3)
    yield cases(BRIEF, lambda d: (x := d.input((d.rows, d.width()))) * x)


def activations() -> Iterator[CaseGenerator]:
    for kind in get_args(Activation):
        yield from (cases(depth(dtype is DType.F32), _activation, kind, dtype) for dtype in FLOATS)


def affine() -> Iterator[CaseGenerator]:
    codes = (DType.I8, None), (DType.U8, None), (DType.I16, None), (DType.I8, (-8, 7)), (DType.U8, (0, 15))
    for kind in get_args(ops.Affine):
        for dtype, limits in codes:
            for scale_by in "tensor", "channel", "block":
                usual = (dtype, limits, scale_by) == (DType.I8, None, "tensor")
                yield cases(since(2, depth(usual)), _affine, kind, dtype, limits, scale_by)


def _affine(d: Draw, kind: type[ops.Affine], dtype: DType, limits: tuple[int, int] | None, scale_by: str) -> Node:
    """Half of the scales are powers of two, which keep a tie a tie."""
    (low, high), width, block = limits or limits_of(dtype), d.width(), 4 * (scale_by == "block")
    rows = d.count if block else d.rows
    shape = {"tensor": (), "channel": (width,), "block": (d.count, -(-width // 4))}[scale_by]
    scales = 2.0 ** d.random.integers(-5, 1, shape) * d.random.choice([1, 1.37], shape)
    scale, zero = constant(scales, DType.F32), constant(d.random.integers(low, high + 1, shape), dtype)
    if kind is ops.QuantizeLinear:
        return kind(d.input((rows, width)), scale, zero, dtype, 1, block, low, high)
    codes = d.holding(TensorType((rows, width), dtype), d.random.integers(low, high + 1, (d.count, width)))
    return kind(codes, scale, zero, DType.F32, 1, block, low, high)


def chains() -> Iterator[CaseGenerator]:
    def gated(x: Value, y: Value, gain: Value) -> Value:
        return ops.Activate(x, "silu") * y + gain

    def masked(x: Value, y: Value, gain: Value) -> Value:
        return ops.Where(ops.Less(x, gain), ops.Exp(y), ops.Abs(x) / gain)

    def reused(x: Value, y: Value, gain: Value) -> Value:
        total = x + y
        return ops.Maximum(total * total, ops.Tanh(total) - gain)

    def narrowed(x: Value, y: Value, gain: Value) -> Value:
        return ops.Cast(ops.Cast(x * gain, DType.F16), DType.F32) - y

    def counted(x: Value, y: Value, gain: Value) -> Value:
        return ops.Cast(ops.Equal(x, y), DType.I32) * x + ops.Minimum(y, gain)

    yield from (cases(THOROUGH, _chain, body, DType.F32) for body in (gated, masked, reused, narrowed))
    yield from (cases(BRIEF, _chain, gated, dtype) for dtype in FLOATS[1:])
    yield cases(BRIEF, _chain, counted, DType.I32)


def _dtypes(kind: type[Node]) -> Sequence[DType]:
    if kind in (ops.And, ops.Or, ops.Not):
        return [DType.BOOL, DType.U8, DType.I32, DType.I64]
    if issubclass(kind, ops.functions.Function):
        return FLOATS
    numbers = [*FLOATS, *(dtype for dtype in COMMON_DTYPES if dtype.is_integer)]
    return numbers if issubclass(kind, ops.elementwise.Arithmetic) else [*numbers, DType.BOOL]


def _single(d: Draw, kind: type[Node], dtype: DType) -> Node:
    return _broadcast(d, kind, ["rw"] * len(kind.__match_args__), dtype)


def _broadcast(d: Draw, kind: type[Node], shapes: Sequence[str], dtype: DType = DType.F32) -> Node:
    sizes: dict[str, Dim] = {"r": d.rows, "w": d.width(), "1": 1, "2": 2, "3": 3}
    dtypes = [DType.BOOL if field == "condition" else dtype for field in kind.__match_args__]
    return kind(*(d.input([sizes[axis] for axis in shape], each) for shape, each in zip(shapes, dtypes, strict=True)))


def _cast(d: Draw, source: DType, to: DType) -> Node:
    return ops.Cast(d.input((d.rows, d.width()), source), to)


def _activation(d: Draw, kind: Activation, dtype: DType) -> Node:
    return ops.Activate(d.input((d.rows, d.width()), dtype), kind)


def _chain(d: Draw, body: Callable[[Value, Value, Value], Value], dtype: DType) -> Node:
    shape = d.rows, d.width()
    inputs = d.input(shape, dtype), d.input(shape, dtype), d.constant(shape[1:], dtype)
    return ops.Chain(inputs, TensorGraph.between(inputs, [body(*inputs)]))
