"""The searches and comparisons that several rules share."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator

from numerics import DType
from registry.ir import Node, TensorGraph, Value
from registry.ops import Activate, Div, Elementwise, IntLinear, LayerNorm, Linear, Mul, RmsNorm
from registry.rewrites.graph import RuleGraph

ByElement = Elementwise | Activate
ByRow = Linear | IntLinear | RmsNorm | LayerNorm
LARGEST_TABLE = 1 << 22
"""A constant mask or table of angles is read at plan time only up to this many values."""


def either_way(op: Node, kind: type[Node]) -> list[tuple[Value, Value]]:
    """The two operands in both orders, if the op is of this kind."""
    return [(op.operands[0], op.operands[1]), (op.operands[1], op.operands[0])] if isinstance(op, kind) else []


def close(a: float, b: float, dtype: DType) -> bool:
    """Whether two constants differ only as a few roundings to `dtype` would make them."""
    return math.isclose(a, b, rel_tol=4 * dtype.unit_roundoff)


def as_scaled(x: Value, g: RuleGraph) -> tuple[Value, float] | None:
    """(y, factor) if x is y times a positive, finite number."""
    if isinstance(x, Mul | Div) and x.a.type == x.type and x.type.dtype.is_float:
        number = g.number(x.b)
        if number is not None and 1e-30 < number < 1e30:
            return x.a, number if isinstance(x, Mul) else 1 / number
    return None


def users_before(node: Node, value: Value, g: TensorGraph) -> Iterator[Node]:
    """The readers of `value` that come before `node`, the nearest first."""
    users = g.users(value)
    return (users[n] for n in reversed(range(bisect_left(users, g.position[node], key=g.position.__getitem__))))


def cone(root: Node, g: TensorGraph, admits: Callable[[Node], bool], limit: int | None = None) -> list[Node]:
    """The root and the admitted nodes above it whose values are read nowhere else, operands first."""
    members: dict[Node, None] = {}
    reads: dict[Node, int] = {}
    ready = [-g.position[root]]
    while ready and len(members) != limit:
        node = g.nodes[-heapq.heappop(ready)]
        members[node] = None
        for operand in dict.fromkeys(node.operands):
            reads[operand] = reads.get(operand, 0) + 1
            if reads[operand] == len(g.users(operand)) and not g.leaves(operand) and admits(operand):
                heapq.heappush(ready, -g.position[operand])
    return list(reversed(members))
