"""What a pattern is, and what it may ask about the graph around it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import UnionType
from typing import TypeAlias

from numerics.dtypes import Array, DType
from registry.idioms.constants import FEW, known
from registry.ir.classes import ClassId
from registry.ir.node import Node, Value
from registry.ops import Broadcast, Div, Mul, Op, Reshape, Transpose

LARGEST_TABLE = 1 << 22
"""A constant mask or table of angles is read at plan time only up to this many values."""


class Facts:
    """The driver fills in the two sets as it goes."""

    def __init__(self) -> None:
        self.constant: set[Node] = set()
        """What will be folded into a constant."""
        self.shared: set[Node] = set()
        """What has several readers, so that absorbing it would compute it twice."""
        self._values: dict[tuple[Node, int], Array | None] = {}

    def values(self, x: Value, most: int = FEW) -> Array | None:
        """Of a constant expression that has no more than `most` at any step. A broadcast is left undone."""
        while isinstance(x, Broadcast):
            x = x.x
        if x not in self.constant and most <= FEW:
            return None
        if (x, most) not in self._values:
            self._values[x, most] = known(x, most)
        return self._values[x, most]

    def number(self, x: Value) -> float | None:
        """The one constant that it holds everywhere."""
        while isinstance(x, Broadcast | Reshape | Transpose):
            x = x.x
        values = self.values(x, most=1) if x.type.size == 1 else None
        return None if values is None else values.item()

    def scaled(self, x: Value) -> tuple[Value, float] | None:
        """(y, factor) if x is y times a positive, finite number."""
        if isinstance(x, Mul | Div) and x.a.type == x.type and x.type.dtype.is_float:
            number = self.number(x.b)
            if number is not None and 1e-30 < number < 1e30:
                return x.a, number if isinstance(x, Mul) else 1 / number
        return None


def close(a: float, b: float, dtype: DType) -> bool:
    """Whether two constants differ only as a few roundings to `dtype` would make them."""
    return math.isclose(a, b, rel_tol=4 * dtype.unit_roundoff)


def either_way(op: Op | Value, kind: type[Node]) -> list[tuple[Value, Value]]:
    """The two operands in both orders, if the op is of this kind."""
    return [(op.operands[0], op.operands[1]), (op.operands[1], op.operands[0])] if isinstance(op, kind) else []


Rewrite: TypeAlias = Callable[[Op, Facts], Value | None]


@dataclass(frozen=True)
class Pattern:
    """A pure function that gives an equal value in a more canonical form, or `None`. Its docstring is its equation."""

    rewrite: Rewrite
    on: type | UnionType
    """The ops that it is tried on."""
    builds: ClassId | None
    """A class that it brings into the graph, which the chip must then run whole."""

    @property
    def name(self) -> str:
        return self.rewrite.__name__


def pattern(on: type | UnionType, builds: ClassId | None = None) -> Callable[[Rewrite], Pattern]:
    return lambda rewrite: Pattern(rewrite, on, builds)
