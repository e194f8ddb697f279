"""RoPE, as `rotate_half` spells them."""

from math import prod

import numpy as np

from registry.idioms import broadcast_to, dims, rank_of, reshape, sliced
from registry.ir import ClassId, Constant, Value
from registry.ops import Add, Broadcast, Concat, Gather, Mul, Neg, Op, Reshape, Rotate, Slice, Transpose
from registry.rewrites.graph import RuleGraph
from registry.rewrites.matching import LARGEST_TABLE, ByElement, either_way
from registry.rewrites.rule import Rewrite, rule

DEEPEST = 12


@rule(ClassId.ROTATION, stage="prepare", on=Add)
def spelled_rotation(op: Op, g: RuleGraph) -> Rewrite:
    """x * cos + concat(-x[n:], x[:n]) * sin, where cos and sin repeat after n"""
    for straight, crossed in either_way(op, Add):
        for turned, sin in either_way(crossed, Mul):
            for x, cos in either_way(straight, Mul):
                if _turns(turned, x) and x.type == op.type and dims(cos) == dims(sin):
                    return _rotated(x, cos, sin, g)
    return None


def _turns(turned: Value, x: Value) -> bool:
    match turned:
        case Concat((Neg(Slice() as second), Slice() as first), axis) if first.x is second.x is x:
            half, odd = divmod(dims(x)[-1], 2)
            cuts = [(piece.axis, piece.start, piece.stop, piece.step) for piece in (first, second)]
            return axis == rank_of(x) - 1 and not odd and cuts == [(axis, 0, half, 1), (axis, half, 2 * half, 1)]
    return False


def _rotated(x: Value, cos: Value, sin: Value, g: RuleGraph) -> Value | None:
    *lead, width = dims(x)
    if dims(cos)[-1:] != (width,) or not all(_repeats(angle, -1, g, DEEPEST) for angle in (cos, sin)):
        return None
    varying = ((1,) * (rank_of(x) - rank_of(cos)) + dims(cos))[:-1]
    cut = max((axis + 1 for axis, size in enumerate(varying) if size != 1), default=0)
    rows, half = prod(lead[:cut]), width // 2

    def by_row(angle: Value) -> Value:
        first = reshape(sliced(angle, -1, 0, half), [*varying[:cut], half])
        return reshape(broadcast_to(first, [*lead[:cut], half]), [rows, half])

    return reshape(Rotate(reshape(x, [rows, prod(lead[cut:]), width]), by_row(cos), by_row(sin)), dims(x))


def _repeats(x: Value, axis: int, g: RuleGraph, depth: int) -> bool:
    """Whether the second half of an axis, counted from the end, is sure to equal the first."""
    if rank_of(x) < -axis or dims(x)[axis] == 1:
        return True
    if not depth:
        return False
    match x:
        case Constant():
            values = g.values(x, LARGEST_TABLE)
            return values is not None and np.array_equal(values, np.roll(values, dims(x)[axis] // 2, axis))
        case Concat(pieces, along) if along - rank_of(x) == axis:
            return pieces[: len(pieces) // 2] == pieces[len(pieces) // 2 :]
        case Transpose(source, order):
            return _repeats(source, order[axis] - rank_of(x), g, depth - 1)
        case Reshape(source):
            place = dims(x)[axis], prod(dims(x)[axis:])
            found = [n for n in range(-rank_of(source), 0) if (dims(source)[n], prod(dims(source)[n:])) == place]
            return bool(found) and _repeats(source, found[0], g, depth - 1)
        case Gather(table) if -axis < rank_of(table):
            return _repeats(table, axis, g, depth - 1)
        case Slice(source, along) if along - rank_of(x) != axis:
            return _repeats(source, axis, g, depth - 1)
    return isinstance(x, ByElement | Broadcast) and all(_repeats(y, axis, g, depth - 1) for y in set(x.operands))
