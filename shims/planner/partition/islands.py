"""Ops that the chip could run, but that are not worth the crossings to reach it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from registry.ir.graph import TensorGraph
from registry.ir.node import Node, Pick, Place, Value
from registry.ops import Op, as_op, is_view
from shims.planner.chip import Chip
from shims.planner.cost import Costs, duration
from shims.planner.groups import components
from shims.planner.record import Decision
from shims.protocol import Rates


def move_islands(graph: TensorGraph, chip: Chip, record: list[Decision], homes: Mapping[str, bool]) -> TensorGraph:
    """An island moves when the crossings that it saves cost more than its work on the chip, and than it loses.

    The first condition keeps real work on a chip that is slower than its fallback. A chip that declares no rates
    loses only reshapes, which are no work.
    """
    costs = Costs(graph, chip, chip.rates or Rates(transfers=1))
    sides = _Sides(graph, homes)
    movable = {
        op
        for op in graph.ops
        if not (op.place.fallback or op.place.pinned) and (chip.rates or is_view(op))
        if chip.sides[True].objection(op, graph) is None
    }
    new: dict[Node, Node] = {}
    for island in (*_islands(graph, movable), *([op] for op in reversed(graph.ops) if op in movable)):
        if sides.fallback[island[0]]:
            continue
        before = sides.crossing(island)
        sides.flip(island)
        after = sides.crossing(island)
        saved = sum(map(costs.crossing, before)) - sum(map(costs.crossing, after))
        if saved > 0 and saved > max(here := costs.running(island, False), costs.running(island, True) - here):
            reason = f"its crossings would take an estimated {duration(saved)}, for {duration(here)} of work"
            for op in island:
                why = "it only reshapes what the fallback needs" if len(island) == 1 and is_view(op) else reason
                record.append(Decision.about(op, "partition", "moved", op.cls.name, why))
                new.update(zip(op.results, op.placed(Place(fallback=True)).results, strict=True))
        else:
            sides.flip(island)
    return graph.replaced(new) if new else graph


class _Sides:
    """Where each op is, and how many ops on each chip read each value."""

    def __init__(self, graph: TensorGraph, homes: Mapping[str, bool]) -> None:
        self.fallback: dict[Node, bool] = {op: op.place.fallback for op in graph.ops}
        self.fallback.update((state, homes[state.key]) for state in graph.states if state.key in homes)
        self._readers = Counter((x, op.place.fallback) for op in graph.ops for x in op.operands)

    def flip(self, island: Sequence[Op]) -> None:
        for op in island:
            side = self.fallback[op] = not self.fallback[op]
            self._readers.update((x, side) for x in op.operands)
            self._readers.subtract((x, not side) for x in op.operands)

    def crossing(self, island: Sequence[Op]) -> list[Value]:
        """Those of its values that are read where they are not. Inputs, constants and new state go where needed."""
        values = dict.fromkeys(value for op in island for value in (*op.operands, *op.results))
        return [
            x for x in values if (maker := _maker(x)) in self.fallback and self._readers[x, not self.fallback[maker]]
        ]


def _maker(value: Value) -> Node:
    return value.op if isinstance(value, Pick) else value


def _islands(graph: TensorGraph, movable: set[Op]) -> Iterator[list[Op]]:
    """Connected ops with equally many crossings behind them, which would therefore run in one partition."""
    depth: dict[Node, int] = {}
    edges = []
    for op in graph.ops:
        makers = [maker for x in op.operands if (maker := as_op(_maker(x)))]
        depth[op] = max((depth[x] + (x.place.fallback != op.place.fallback) for x in makers), default=0)
        edges += [(op, maker) for maker in makers if {op, maker} <= movable and depth[maker] == depth[op]]
    return components((op for op in graph.ops if op in movable), edges)
