"""Stage 2: decompose until the chip accepts every op. Give the rest to the fallback, or say what cannot run."""

from collections.abc import Mapping
from dataclasses import replace

from registry.ir.graph import TensorGraph
from registry.ir.node import Node, Place, State, Value, named, walk
from registry.ir.op import Decomposable
from registry.ops import Custom, Op, as_op
from shims.planner.chip import Chip, Objection
from shims.planner.partition.islands import move_islands
from shims.planner.partition.order import scheduled, with_engines
from shims.planner.prepare import simplify
from shims.planner.record import Decision, Outcome, PlanError, Refusal
from shims.planner.split import Pin
from shims.protocol import Decompose


def partition(
    graph: TensorGraph, chip: Chip, record: list[Decision], homes: Mapping[str, bool] | None = None
) -> TensorGraph:
    """`homes` says of each state that already has a place whether the fallback holds it."""
    graph = _Placer(chip, record).accepted(graph)
    if chip.fallback:
        graph = _house_state(move_islands(graph, chip, record, homes or {}), homes or {})
    return scheduled(with_engines(graph, chip))


class _Placer:
    def __init__(self, chip: Chip, record: list[Decision]) -> None:
        self.chip, self.record = chip, record
        self.used: set[Pin] = set()

    def accepted(self, graph: TensorGraph) -> TensorGraph:
        """Parts are always simpler than their op, and an op moves only once, so this ends."""
        while True:
            new: dict[Value, Value] = {}
            refusals: list[Refusal] = []
            for op in graph.ops:
                match self._answer(op, graph):
                    case Refusal() as refusal:
                        refusals.append(refusal)
                    case tuple() as results:
                        new.update(zip(op.results, results, strict=True))
            if not new:
                break
            graph = simplify(graph.replaced(new))
        for pin in (pin for pin in self.chip.pins if pin not in self.used):
            raise PlanError(f"the pin {pin} covers no op. Pins name the ops that the partition stage prints.")
        self.chip.reject(refusals)
        return graph

    def _answer(self, op: Op, g: TensorGraph) -> tuple[Value, ...] | Refusal | None:
        """What takes the op's place; or why nothing can; or `None` if it stays as it is."""
        pins = [pin for pin in self.chip.pins if pin.covers(op)]
        self.used.update(pins)
        if pins and not op.place.pinned:
            self._note(op, "pinned", f"to {self.chip.sides[pins[0].fallback].name}, by the pin {pins[0]}")
            return op.placed(Place(pins[0].fallback, pinned=True)).results
        side = self.chip.of(op)
        if (objection := side.objection(op, g)) is None:
            return None
        why = _explained(side, op, objection)
        if side.fallback and not op.place.pinned and (obstacle := _obstacle(side, op, g)):
            if (second := _obstacle(side.fallback, op, g)) is None:
                self._note(op, "fell back", obstacle)
                return op.placed(Place(fallback=True)).results
            why += f"; nor can {side.fallback.name}: {second}"
        if isinstance(op, Decomposable) and not objection.final:
            self._note(op, "decomposed", objection.why)
            return tuple(decomposed(op).values())
        return Refusal(op, side.name, why + " (it is pinned there)" * op.place.pinned)

    def _note(self, op: Op, outcome: Outcome, reason: str) -> None:
        self.record.append(Decision.about(op, "partition", outcome, op.cls.name, reason))


def decomposed(op: Decomposable) -> dict[Value, Value]:
    """Each result with what replaces it. The parts' names say what they are parts of."""
    with named(f"{op.name}/{op.mnemonic}" if op.name else op.mnemonic, op.place):
        return dict(zip(op.results, op.parts(), strict=True))


def _explained(chip: Chip, op: Op, objection: Objection) -> str:
    if isinstance(op, Decomposable) or chip.supports(op.cls) != Decompose():
        return objection.why
    return f"{objection.why}, but {op.mnemonic if isinstance(op, Custom) else 'a base class'} has no parts"


def _obstacle(chip: Chip, op: Op, g: TensorGraph) -> str | None:
    """Why the chip can run the op neither whole nor in parts."""
    if (objection := chip.objection(op, g)) is None:
        return None
    if objection.final or not isinstance(op, Decomposable):
        return _explained(chip, op, objection)
    for part in filter(None, map(as_op, walk(op.parts(), stop=op.operands))):
        if why := _obstacle(chip, part, g):
            return f"{objection.why}, and cannot run its part {part.mnemonic}: {why}"
    return None


def _house_state(graph: TensorGraph, homes: Mapping[str, bool]) -> TensorGraph:
    """A state lives where it is written in place; else where it is first read; else where its next value is made."""

    def home(state: State) -> bool:
        users = graph.users(state)
        writers = [
            op
            for user in users
            if (op := as_op(user)) and any(op.operands[i] is state for i in op.overwrites().values())
        ]
        return [*writers, *users, graph.updates.get(state, state)][0].place.fallback

    moved: dict[Node, Node] = {
        state: state.placed(replace(state.place, fallback=True))
        for state in graph.states
        if homes.get(state.key, home(state))
    }
    return graph.replaced(moved) if moved else graph
