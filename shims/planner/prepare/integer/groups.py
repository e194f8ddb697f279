"""A group is the float ops that an integer chip does in one go, with one rounding at the end. Both steps go by them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Literal, NamedTuple, TypeAlias

from numerics import DType, FixedPoint
from registry import ops
from registry.idioms import integer
from registry.idioms.integer import Codes, Grid
from registry.ir import Input, Node, State, TensorGraph, Value, named
from registry.ops import Op
from registry.rewrites.graph import RuleGraph
from shims.planner.prepare.integer.grids import encoded, grid_of, reals

MOST_OPS = 32
"""In one group."""


class Read(NamedTuple):
    """An operand that a group needs as codes."""

    reader: Op
    operand: int
    role: Literal["activation", "mask", "weight", "rescaled"] = "activation"
    """One that is `rescaled` goes straight to the group's grid, whatever its own."""

    @property
    def value(self) -> Value:
        return self.reader.operands[self.operand]


@dataclass(frozen=True)
class Group:
    """Its ops, the last first, and what builds the codes of their result on a given grid."""

    ops: tuple[Op, ...]
    reads: tuple[Read, ...]
    build: Callable[[Grid], Value]
    selects: bool = False
    """Each element of its result is one that it reads, or zero."""
    unrounded: Callable[[], Value] | None = None
    """What builds its result as a dequantize of exact sums, for when that has no grid."""

    @property
    def keeps_grid(self) -> bool:
        """Whether its result lies on the grid of the one value that it reads."""
        return self.selects and len(self.reads) == 1

    @property
    def operands(self) -> list[Value]:
        """What its ops read from outside it."""
        return [x for op in self.ops for x in op.operands if x not in self.ops]


Pattern: TypeAlias = Callable[[Op, "Groups"], Group | None]


class Groups:
    """The group that each op of a graph would end, and what a pattern makes one from.

    Before a group is built, `codes` must hold the activations and masks that it reads.
    """

    def __init__(self, graph: TensorGraph, unit: FixedPoint, pattern: Pattern) -> None:
        self.g, self.unit = RuleGraph(graph), unit
        self.codes: dict[Value, Codes] = {}
        self.varying: set[Node] = set()
        self.after_matmul: set[Node] = set()
        self._groups: dict[Node, Group] = {}
        for node in graph.nodes:
            if isinstance(node, Input | State) or not self.varying.isdisjoint(node.operands):
                self.varying.add(node)
            if isinstance(node, ops.Linear | ops.MatMul | ops.Conv) or not self.after_matmul.isdisjoint(node.operands):
                self.after_matmul.add(node)
            if (op := ops.as_op(node)) and self.touches_floats(op) and (group := pattern(op, self)):
                self._groups[op] = group

    def get(self, value: Node) -> Group | None:
        return self._groups.get(value)

    def touches_floats(self, op: Op) -> bool:
        """Whether it reads or makes floats when the graph runs."""
        return op in self.varying and any(x.type.dtype.is_float for x in (*op.results, *op.operands))

    def grid_of(self, op: Node) -> Grid | None:
        """That of a quantize or a dequantize, if it has one for the whole tensor that is known before the run."""
        return grid_of(op) if isinstance(op, ops.Affine) and self.varying.isdisjoint(op.operands[1:]) else None

    def inner(self, reader: Op, operand: int) -> Group:
        """What gives an operand on its reader's grid: its own ops if nothing else reads them, or else a rescale."""
        x = reader.operands[operand]
        if x not in self.varying and not self.grid_of(x):
            values = self.g.values(x)  # small padding has been folded into an array
            is_zero = self.g.number(x) == 0 or (values is not None and not values.any())
            return Group((), (), lambda to: encoded(x, to), selects=is_zero)
        if (group := self.get(x)) and x not in self.g.shared:
            has_own_grid = is_from_integers(x) or len(group.ops) >= MOST_OPS
            if isinstance(reader, ops.QuantizeLinear) or not has_own_grid:
                return group

        def rescaled(to: Grid) -> Value:
            return integer.requantize(self.codes[x], to, self.unit).value

        return Group((), (Read(reader, operand, "rescaled"),), rescaled, selects=True)

    def computing(self, members: Sequence[Op], reads: Iterable[Read], build: Callable[[Grid], Codes]) -> Group:
        """A group that reads all its operands as they are. What it builds is named after the op that runs first."""

        def build_named(to: Grid) -> Value:
            with named(members[-1].name):
                return build(to).value

        needed = (read for read in reads if read.role == "weight" or read.value in self.varying)
        return Group(tuple(members), tuple(needed), build_named)

    def operand(self, x: Value, dtype: DType = DType.I16, most: float = inf) -> Codes:
        """The codes of what a group reads. A constant is encoded as `dtype`, after it is clipped at `most`."""
        if x in self.codes:
            return self.codes[x]
        if isinstance(x, ops.Broadcast):
            repeated = self.operand(x.x, dtype, most)
            return Codes(ops.Broadcast(repeated.value, x.shape), repeated.grid)
        return integer.constant(reals(x).clip(-most, most), dtype)


def is_from_integers(node: Node) -> bool:
    return isinstance(node, ops.Cast) and node.dtype.is_float and not node.x.type.dtype.is_float
