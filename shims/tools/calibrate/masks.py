"""Finds the values in which a large negative number stands for "not this one"."""

from registry.ir import Constant, Input, TensorGraph, Value
from registry.ops import Cast, Move, Softmax, Where
from registry.ops.elementwise import Arithmetic

FILL = -5000
"""Models hide an element with -10,000, -65,504, -1e9, the least float or -inf."""


def may_hold_masks(graph: TensorGraph) -> set[Value]:
    """Those that lead to a softmax by arithmetic alone, and those that choose between a value and such a number."""
    scores: set[Value] = set()
    for op in reversed(graph.ops):
        if isinstance(op, Softmax) or op in scores:
            scores.update(x for x in op.operands if isinstance(x, Arithmetic | Where | Cast | Move | Input))
    return scores | {op for op in graph.ops if isinstance(op, Where) and any(map(_is_fill, op.operands[1:]))}


def _is_fill(x: Value) -> bool:
    return isinstance(x, Constant) and x.type.size == 1 and bool(x.tensor.values() <= FILL)
