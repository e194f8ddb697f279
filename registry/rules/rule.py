"""What a rule is, and the searches that several rules share."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from registry.classes import ClassId
from registry.graph import TensorGraph
from registry.node import Node, Value
from registry.ops import Op

Rewrite: TypeAlias = Value | Mapping[Value, Value] | None
"""What takes the op's place; or several values, each with its replacement; or `None` for no match."""

Pattern: TypeAlias = Callable[[Op, TensorGraph], Rewrite]


@dataclass(frozen=True)
class Rule:
    """A pure function that proposes a rewrite. The planner checks dataflow, asks the chip and keeps the record.

    `builds` lists the classes that it may bring into a graph, beside those of the ops that it replaces.
    """

    name: str
    builds: tuple[ClassId, ...]
    propose: Pattern

    @property
    def equation(self) -> str:
        return (self.propose.__doc__ or "").strip().partition("\n")[0]


def rule(*builds: ClassId) -> Callable[[Pattern], Rule]:
    """Make a rule of a function, named after it. The first line of its docstring is its equation."""
    return lambda propose: Rule(propose.__name__, builds, propose)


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
