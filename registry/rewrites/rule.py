"""What a rule is, and the searches that several rules share."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from numerics.errors import ShimsError
from registry.ir.classes import ClassId
from registry.ir.graph import TensorGraph
from registry.ir.node import Node, Value
from registry.ops import Op

Rewrite: TypeAlias = Value | Mapping[Value, Value] | None
"""What takes the op's place; or several values, each with its replacement; or `None` for no match."""

Pattern: TypeAlias = Callable[[Op, TensorGraph], Rewrite]


@dataclass(frozen=True, init=False)
class Rule:
    """A pure function that proposes a rewrite. The planner checks dataflow, asks the chip and keeps the record.

    `builds` lists the classes that it may bring into a graph, beside those of the ops that it replaces.
    """

    name: str
    builds: tuple[ClassId, ...]
    propose: Pattern

    def __init__(self, name: str, builds: ClassId | Iterable[ClassId], propose: Pattern) -> None:
        if not (isinstance(name, str) and callable(propose)):
            raise ShimsError(f"a rule takes a name, the classes that it builds and a function, not {name!r:.60}, ...")
        vars(self).update(name=name, builds=_classes(builds), propose=propose)

    @property
    def equation(self) -> str:
        return (self.propose.__doc__ or "").strip().partition("\n")[0]


def rule(*builds: ClassId) -> Callable[[Pattern], Rule]:
    """Make a rule of a function, named after it. The first line of its docstring is its equation."""
    classes = _classes(builds)
    return lambda propose: Rule(propose.__name__, classes, propose)


def _classes(builds: ClassId | Iterable[ClassId]) -> tuple[ClassId, ...]:
    given = tuple(builds) if isinstance(builds, Iterable) and not isinstance(builds, str) else (builds,)
    try:
        return tuple(map(ClassId, given))
    except ValueError as error:
        raise ShimsError(f"a rule lists the classes that it builds, as in @rule(ClassId.MOVE): {error}") from None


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
