"""Ops that work along an axis: reductions, softmax, norms and quantizes."""

from collections.abc import Iterator, Sequence
from typing import get_args

from numerics import DType, QuantFormat
from numerics.dtypes import COMMON_DTYPES
from registry import ops
from registry.ir import Dim, Node, Value
from registry.ops.reductions import Reduction
from shims.tools.conform.draw import BRIEF, FLOATS, THOROUGH, CaseGenerator, Draw, cases, depth

AXES = (("trw", 0), ("rtw", 1), ("wrt", 2), ("rw", 0), ("wr", 1))
"""Shapes, a character an axis (rows, terms, width), each with the axis to work along."""


def reductions() -> Iterator[CaseGenerator]:
    for kind in get_args(Reduction):
        for dtype in COMMON_DTYPES:
            if dtype.is_float or kind in ("max", "min") or (kind == "sum" and dtype.is_integer):
                yield cases(depth(dtype is DType.F32), _reduce, kind, dtype, "rt", 1)
        yield from (cases(depth(kind == "sum"), _reduce, kind, DType.F32, shape, axis) for shape, axis in AXES)


def softmaxes() -> Iterator[CaseGenerator]:
    yield from (cases(depth(dtype is DType.F32), _softmax, dtype, "rt", 1) for dtype in FLOATS)
    yield from (cases(BRIEF, _softmax, DType.F32, shape, axis) for shape, axis in AXES)


def norms(residual: bool) -> Iterator[CaseGenerator]:
    yield from (cases(depth(dtype is DType.F32), _norm, residual, dtype) for dtype in FLOATS)
    yield cases(BRIEF, _norm, residual, before=(3,))
    yield cases(BRIEF, _norm, residual, constant=False)
    yield cases(THOROUGH, _norm, residual, eps=0)


def layer_norms() -> Iterator[CaseGenerator]:
    yield from (cases(depth(dtype is DType.F32), _layer_norm, dtype) for dtype in FLOATS)
    yield cases(BRIEF, _layer_norm, before=(3,))
    yield cases(BRIEF, _layer_norm, constant=False)
    yield cases(BRIEF, _layer_norm, eps=0)


def quantized_norms(formats: Sequence[QuantFormat]) -> Iterator[CaseGenerator]:
    for format in formats:
        yield from (cases(THOROUGH, _norm, residual, format=format) for residual in (False, True))
        yield cases(BRIEF, _norm, True, DType.F16, format, before=(3,))


def quantizes(formats: Sequence[QuantFormat]) -> Iterator[CaseGenerator]:
    for format in formats:
        yield from (cases(depth(dtype is DType.F32), _quantize, format, dtype, block(format)) for dtype in FLOATS[:3])
        yield cases(BRIEF, _quantize, format, DType.F32, block(format), before=(3,))
        yield cases(BRIEF, _quantize, format, DType.F32, multiple=1)


def block(format: QuantFormat | None) -> int:
    """What a width should be a multiple of, to fill whole blocks."""
    return format.block if format and format.scale_by == "block" else 1


def _operand(d: Draw, dtype: DType, shape: str, least: int = 0) -> Value:
    sizes: dict[str, Dim] = {"r": d.rows or least, "t": d.terms() or least, "w": d.width() if len(shape) < 3 else 3}
    return d.input([sizes[axis] for axis in shape], dtype)


def _reduce(d: Draw, kind: Reduction, dtype: DType, shape: str, axis: int) -> Node:
    return ops.Reduce(_operand(d, dtype, shape, least=int(kind in ("max", "min"))), kind, axis)


def _softmax(d: Draw, dtype: DType, shape: str, axis: int) -> Node:
    return ops.Softmax(_operand(d, dtype, shape), axis)


def _quantize(d: Draw, format: QuantFormat, dtype: DType, multiple: int, before: tuple[int, ...] = ()) -> Node:
    return ops.Quantize(d.input((*before, d.rows, d.terms(multiple)), dtype), format)


def _layer_norm(
    d: Draw, dtype: DType = DType.F32, before: tuple[int, ...] = (), constant: bool = True, eps: float = 1e-5
) -> Node:
    width = d.terms()
    x = d.input((*before, d.rows, width), dtype)
    gain, bias = (d.constant((width,), dtype) if constant else d.input((width,), dtype) for _ in range(2))
    return ops.LayerNorm(x, gain, bias, eps)


def _norm(
    d: Draw,
    residual: bool,
    dtype: DType = DType.F32,
    format: QuantFormat | None = None,
    before: tuple[int, ...] = (),
    constant: bool = True,
    eps: float = 1e-5,
) -> Node:
    width = d.terms(block(format))
    x = d.input((*before, d.rows, width), dtype)
    gain = d.constant((width,), dtype) if constant else d.input((width,), dtype)
    other = d.input(x.type.shape, dtype) if residual else None
    if format is not None:
        return ops.NormQuant(x, other, gain, eps, format)
    return ops.RmsNorm(x, gain, eps) if other is None else ops.AddNorm(x, other, gain, eps)
