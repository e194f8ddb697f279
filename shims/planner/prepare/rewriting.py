"""Sharing equal expressions, and the driver of the patterns that bring a graph to its canonical form."""

from collections.abc import Container, Hashable
from functools import cache, lru_cache

from registry import ops
from registry.ir.classes import ClassId
from registry.ir.graph import TensorGraph
from registry.ir.node import Constant, Node, Pick, named, walk
from registry.ir.types import Rows, Shape
from registry.ops import Op, as_op
from registry.rewrites.canonical import PATTERNS
from registry.rewrites.canonical.pattern import Facts, Pattern
from shims.planner.chip import Chip
from shims.planner.prepare.folding import is_constant
from shims.planner.record import Decision, Outcome
from shims.protocol import Native

COMMUTATIVE = ops.Add | ops.Mul | ops.Maximum | ops.Minimum | ops.Equal | ops.And | ops.Or
MOST_PASSES = 8
DEEPEST = 24
"""What a pattern builds is rewritten at once, to this depth; anything deeper waits for the next pass."""


class Shared:
    """Gives each node as the first that computes the same, with commutative operands in order, constants last."""

    def __init__(self, constants: Container[Node] = ()) -> None:
        self._constants = constants
        self._first: dict[Hashable, Node] = {}
        self._rank: dict[Node, int] = {}

    def __call__(self, node: Node) -> Node:
        if isinstance(node, COMMUTATIVE):
            node = node.reading(sorted(node.operands, key=self._order))
        elif (isinstance(node, ops.Reshape | ops.Broadcast | ops.Cast) and node.type == node.x.type) or isinstance(
            node, ops.Relayout | ops.Transfer
        ):
            return node.x
        if not isinstance(node, Pick):
            dtype = node.tensor.dtype if isinstance(node, Constant) else None  # f16 names both a format and a type
            node = self._first.setdefault((type(node), dtype, node.place, *(held for _, held in node.fields())), node)
        self._rank.setdefault(node, len(self._rank))
        return node

    def _order(self, x: Node) -> tuple[bool, bool, int]:
        constant = isinstance(x, Constant)
        return constant or x in self._constants, constant, self._rank[x]


def canonical(graph: TensorGraph, chip: Chip | None, record: list[Decision]) -> TensorGraph:
    """Pass over the graph until no pattern fires. A later pass knows better which values have one reader.

    With no chip, no class is brought in but that of products.
    """
    for _ in range(MOST_PASSES):
        sweep = _Pass(graph, chip)
        graph = sweep.result
        record += sweep.fired
        if not sweep.fired:
            break
    record += sweep.declined
    return graph


@cache
def _patterns_on(kind: type) -> list[Pattern]:
    return [pattern for pattern in PATTERNS if issubclass(kind, pattern.on)]


class _Pass:
    """Operands first, so a pattern sees them in canonical form."""

    def __init__(self, graph: TensorGraph, chip: Chip | None) -> None:
        self.fired: list[Decision] = []
        self.declined: list[Decision] = []
        self._chip, self._facts = chip, Facts()
        self._shared = Shared(self._facts.constant)
        self._settled: dict[Node, Node] = {}
        before = iter(graph.nodes)

        def change(node: Node) -> Node:
            old, new = next(before), self._settle(node, DEEPEST)
            if len(graph.users(old)) + graph.leaves(old) > 1:
                self._share(new)
            return new

        self.result = graph.rebuilt(change)

    def _share(self, node: Node) -> None:
        """Patterns look through moves, so what a shared one reads is shared too."""
        while node not in self._facts.shared:
            self._facts.shared.add(node)
            node = node.x if isinstance(node, ops.Reshape | ops.Transpose) else node

    def _settle(self, node: Node, depth: int) -> Node:
        node = self._shared(node)
        if node not in self._settled:
            self._settled[node] = node
            if is_constant(node, self._facts.constant):
                self._facts.constant.add(node)
            elif depth and (op := as_op(node)) and (new := self._rewritten(op)):
                done: dict[Node, Node] = {}
                for fresh in walk([new], stop=self._settled):
                    done[fresh] = self._settle(fresh.over(done), depth - 1)
                self._settled[node] = done.get(new, new)
        return self._settled[node]

    def _rewritten(self, op: Op) -> Node | None:
        kind: type = type(op)
        patterns = _patterns_on(kind)
        if not patterns or not all(_is_plain(x.type.shape) for x in (op, *op.operands)):
            return None
        with named(op.name, op.place):
            for pattern in patterns:
                new = pattern.rewrite(op, self._facts)
                if new is not None and new.type == op.type and self._decide(op, pattern):
                    return new
        return None

    def _decide(self, op: Op, pattern: Pattern) -> bool:
        if self._chip is None:
            return self._note(op, pattern, "fired" if pattern.builds in (None, ClassId.PRODUCT) else "held")
        if pattern.name in self._chip.held:
            return self._note(op, pattern, "held")
        if pattern.builds and all(side.supports(pattern.builds) != Native() for side in self._chip.sides):
            return self._note(op, pattern, "refused", f"the chip does not run {pattern.builds.name} whole")
        return self._note(op, pattern, "fired")

    def _note(self, op: Op, pattern: Pattern, outcome: Outcome, reason: str = "") -> bool:
        decisions = self.fired if outcome == "fired" else self.declined
        decisions.append(Decision.about(op, "prepare", outcome, pattern.name, reason))
        return outcome == "fired"


@lru_cache(256)
def _is_plain(shape: Shape) -> bool:
    """Patterns take fixed shapes that are not empty."""
    return not any(isinstance(dim, Rows) or not dim for dim in shape)
