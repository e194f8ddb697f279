"""Writes to a KV cache and attention over it, where a chip keeps it in a way that the usual cases do not draw."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from numerics import DType, Kept, QuantFormat
from registry.ir import ClassId, Node, Value
from registry.ops import Scatter, as_op
from shims.tools.conform.draw import BRIEF, FLOATS, CaseGenerator, Draw, cases, since


def in_own_format(cls: ClassId, usual: Sequence[CaseGenerator], kept: Kept | QuantFormat) -> Iterator[CaseGenerator]:
    """One of a class's `usual` cases again, with its cache as the contract says."""
    way = kept if isinstance(kept, QuantFormat) else kept.dtype
    if way is not None and way not in FLOATS and cls in _CACHES:
        yield cases(since(2, BRIEF), _rebuilt, _written if cls is ClassId.SCATTER else usual[0].build, way)


_CACHES = {
    ClassId.SCATTER: (0,),
    ClassId.ATTENTION: (1, 2),
    ClassId.DECODE_ATTENTION: (1, 2),
    ClassId.PREFILL_ATTENTION: (1, 2),
    ClassId.LATENT_ATTENTION: (1,),
    ClassId.EXPANDED_ATTENTION: (1,),
}
"""The operands that are caches."""


def _written(d: Draw) -> Node:
    slots, row = d.terms(), (2, d.width(32))
    return Scatter(d.input((slots, *row)), d.indices((d.rows,), slots), d.input((d.rows, *row)))


def _rebuilt(d: Draw, build: Callable[[Draw], Node], way: DType | QuantFormat) -> Node:
    op = as_op(build(d))
    assert op is not None
    caches = (0, 2) if isinstance(op, Scatter) and isinstance(way, QuantFormat) else _CACHES[op.cls]

    def kept(x: Value) -> Value:
        type = (
            replace(x.type, dtype=DType.F32, quant=way) if isinstance(way, QuantFormat) else replace(x.type, dtype=way)
        )
        return d.holding(type, way.round(d.known[x]))

    return op.reading(kept(x) if number in caches else x for number, x in enumerate(op.operands))
