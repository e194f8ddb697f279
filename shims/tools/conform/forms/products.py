"""Products, plain and fused. A weight's format is `None` when it is a run-time input."""

from collections.abc import Callable, Iterator, Sequence
from typing import get_args

from numerics.dtypes import DType
from numerics.formats import WeightFormat
from numerics.quant import QuantFormat
from registry import ops
from registry.node import Node, Value
from registry.ops.composite import Activation
from shims.tools.conform.draw import BRIEF, FLOATS, THOROUGH, Draw, Form, depth, form
from shims.tools.conform.forms.rows import block

FORMATS = (*WeightFormat, None)
USUAL = (WeightFormat.F32, WeightFormat.Q8_0)


def plain() -> Iterator[Form]:
    yield from (form(THOROUGH, _linear, format) for format in FORMATS)
    yield from (form(BRIEF, _linear, format, before=(3,)) for format in (*USUAL, None))
    yield from (form(depth(dtype is DType.F32), _matmul, dtype) for dtype in FLOATS)
    yield from (form(BRIEF, _narrow_linear, dtype) for dtype in FLOATS[1:])
    others: list[Callable[[Draw], Node]] = [
        lambda d: ops.Linear(d.input((k := d.terms(),)), d.weight(d.width(), k, WeightFormat.F32)),
        lambda d: ops.Linear(d.constant((d.width(), k := d.terms())), d.input((d.rows, k))),
        lambda d: ops.MatMul(d.input((d.rows, k := d.terms())), d.constant((k, d.width()))),
        lambda d: ops.MatMul(d.input((2, 3, d.rows, k := d.terms())), d.input((2, 1, k, d.width()))),
        lambda d: ops.MatMul(d.input((d.width(), k := d.terms())), d.input((3, k, d.rows))),
        lambda d: ops.MatMul(d.input((3, d.rows)), d.input((d.rows, d.width()))),
        lambda d: ops.MatMul(d.input((d.rows, 2, k := d.terms())), d.input((d.rows, k, d.width()))),
    ]
    yield from (form(BRIEF, build) for build in others)


def with_epilogue() -> Iterator[Form]:
    yield from (form(depth(format in USUAL), _epilogue, format, bias=True, residual=True) for format in FORMATS)
    for format in USUAL:
        yield form(BRIEF, _epilogue, format, bias=True, residual=False)
        yield form(BRIEF, _epilogue, format, bias=False, residual=True)


def merged() -> Iterator[Form]:
    yield from (form(depth(format in USUAL), _merged, format, (True, False, True)) for format in FORMATS)
    yield from (form(BRIEF, _merged, WeightFormat.Q8_0, biased) for biased in ((False, False), (True,) * 4))


def gated() -> Iterator[Form]:
    yield from (form(depth(format in USUAL), _gated, format, "silu") for format in FORMATS)
    yield from (form(BRIEF, _gated, WeightFormat.Q8_0, kind) for kind in get_args(Activation) if kind != "silu")


def gated_and_quantized(formats: Sequence[QuantFormat]) -> Iterator[Form]:
    for written in formats:
        yield form(THOROUGH, _gated, WeightFormat.Q8_0, "silu", written)
        yield from (form(BRIEF, _gated, format, "silu", written) for format in (WeightFormat.Q4_K, WeightFormat.F16))


def _x(d: Draw, format: WeightFormat | None, before: tuple[int, ...] = ()) -> tuple[Value, int]:
    terms = d.terms(format.block if format else 1)
    return d.input((*before, d.rows, terms)), terms


def _linear(d: Draw, format: WeightFormat | None, before: tuple[int, ...] = ()) -> Node:
    x, terms = _x(d, format, before)
    return ops.Linear(x, d.weight(d.width(), terms, format))


def _narrow_linear(d: Draw, dtype: DType) -> Node:
    terms = d.terms()
    return ops.Linear(d.input((d.rows, terms), dtype), d.constant((d.width(), terms), dtype))


def _matmul(d: Draw, dtype: DType) -> Node:
    terms = d.terms()
    return ops.MatMul(d.input((d.rows, terms), dtype), d.input((terms, d.width()), dtype))


def _epilogue(d: Draw, format: WeightFormat | None, bias: bool, residual: bool) -> Node:
    (x, terms), width = _x(d, format), d.width()
    extras = d.constant((width,)) if bias else None, d.input((d.rows, width)) if residual else None
    return ops.LinearEpilogue(x, d.weight(width, terms, format), *extras)


def _merged(d: Draw, format: WeightFormat | None, biased: Sequence[bool]) -> Node:
    (x, terms), widths = _x(d, format), [d.width() for _ in biased]
    biases = tuple(d.constant((width,)) if bias else None for width, bias in zip(widths, biased, strict=True))
    return ops.MergedLinear(x, tuple(d.weight(width, terms, format) for width in widths), biases)


def _gated(d: Draw, format: WeightFormat | None, kind: Activation, written: QuantFormat | None = None) -> Node:
    (x, terms), width = _x(d, format), d.width(block(written))
    return ops.GatedLinear(x, d.weight(width, terms, format), d.weight(width, terms, format), kind, written)
