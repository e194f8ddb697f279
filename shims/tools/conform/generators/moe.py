"""Mixture of experts (MoE): choosing experts, and matmuls by them."""

from collections.abc import Iterator

from numerics import DType, Tensor, WeightFormat
from registry import ops
from registry.ir import Constant, Node
from shims.tools.conform.draw import BRIEF, FLOATS, THOROUGH, CaseGenerator, Draw, cases, depth

EXPERTS = 5


def choices() -> Iterator[CaseGenerator]:
    yield from (cases(depth(dtype is DType.F32), _top_k, dtype) for dtype in FLOATS)
    yield cases(BRIEF, _top_k, DType.F32, before=(3,))


def matmuls() -> Iterator[CaseGenerator]:
    """A format of `None` makes the weights a run-time input."""
    yield cases(THOROUGH, _matmul, WeightFormat.Q8_0)
    yield from (cases(BRIEF, _matmul, format) for format in (WeightFormat.F32, WeightFormat.Q4_K, None))
    yield cases(BRIEF, _matmul, WeightFormat.Q8_0, shared=False)
    yield from (cases(BRIEF[:1], _matmul, WeightFormat.Q8_0, stray=stray) for stray in (-1, EXPERTS))


def _top_k(d: Draw, dtype: DType, before: tuple[int, ...] = ()) -> Node:
    width = min(d.width() or 1, 259)
    return ops.TopK(d.input((*before, d.rows, width), dtype), min(width, d.among((1, 2, 8))))


def _matmul(d: Draw, format: WeightFormat | None, shared: bool = True, stray: int | None = None) -> Node:
    """`shared` says that all of a row's choices read the same vector."""
    n, k, picks = min(d.width(), 131), d.terms(format.block if format else 1), d.among((1, 2, 3))
    x = d.input((d.rows, k) if shared else (d.rows, picks, k))
    if format is None:
        weights = d.input((EXPERTS, n, k), values="normal")
    else:
        matrices = (d.weight(n, k, format) for _ in range(EXPERTS))
        weights = Constant(Tensor.stacked([each.tensor for each in matrices if isinstance(each, Constant)]))
    return ops.ExpertLinear(x, weights, d.indices((d.rows, picks), EXPERTS, stray=stray))
