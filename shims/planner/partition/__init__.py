"""Stage 2: decompose until the chip accepts every op. Give the rest to the fallback, or say what cannot run."""

from collections.abc import Mapping
from dataclasses import replace

from registry.ir import Decomposable, Node, Place, State, TensorGraph, Value, named
from registry.ops import Op, as_op
from shims.planner.chip import Chip
from shims.planner.partition.islands import move_islands
from shims.planner.passes.order import scheduled, with_engines
from shims.planner.passes.simplify import simplify
from shims.planner.passes.spellings import choose_spellings
from shims.planner.record import Decision, Outcome, PlanError, Refusal
from shims.planner.split import Pin


def partition(
    graph: TensorGraph, chip: Chip, record: list[Decision], state_placement: Mapping[str, int] | None = None
) -> TensorGraph:
    """`state_placement` gives the device of each state that already has one."""
    graph = _Placer(chip, record).accepted(graph)
    if chip.fallback:
        graph = move_islands(graph, chip, chip.fallback, record, state_placement or {})
        graph = _place_states(graph, state_placement or {})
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
            graph = simplify(choose_spellings(graph.replaced(new), self.chip, self.record))
        for pin in (pin for pin in self.chip.pins if pin not in self.used):
            raise PlanError(f"the pin {pin} covers no op. Pins name the ops that the partition stage prints.")
        self.chip.reject(refusals)
        return graph

    def _answer(self, op: Op, g: TensorGraph) -> tuple[Value, ...] | Refusal | None:
        """What takes the op's place; or why nothing can; or `None` if it stays as it is."""
        if pins := self.chip.pins_on(op):
            self.used.update(pins)
            if not op.place.pinned:
                self._note(op, "pinned", f"to {self.chip.devices[pins[0].device].name}, by the pin {pins[0]}")
                return op.placed(Place(pins[0].device, pinned=True)).results
        chip = self.chip.of(op)
        if (objection := chip.objection(op, g)) is None:
            return None
        why = chip.explained(op, objection)
        if chip.fallback and not op.place.pinned and (obstacle := chip.obstacle(op, g)):
            for fallback in chip.fallback.devices:
                if (other := fallback.obstacle(op, g)) is None:
                    self._note(op, "fell back", obstacle)
                    return op.placed(Place(fallback.index)).results
                why += f"; nor can {fallback.name}: {other}"
        if isinstance(op, Decomposable) and not objection.final:
            self._note(op, "decomposed", objection.why)
            with named(f"{op.name}/{op.mnemonic}" if op.name else op.mnemonic, op.place):
                return op.parts()
        return Refusal(op, chip.name, why + " (it is pinned there)" * op.place.pinned)

    def _note(self, op: Op, outcome: Outcome, reason: str) -> None:
        self.record.append(Decision.about(op, "partition", outcome, op.cls.name, reason))


def _place_states(graph: TensorGraph, state_placement: Mapping[str, int]) -> TensorGraph:
    """A state lives where it is written in place; else where it is first read; else where its next value is made."""

    def preferred(state: State) -> int:
        users = graph.users(state)
        writers = [
            op
            for user in users
            if (op := as_op(user)) and any(op.operands[i] is state for i in op.overwrites().values())
        ]
        return [*writers, *users, graph.updates.get(state, state)][0].place.device

    moved: dict[Node, Node] = {
        state: state.placed(replace(state.place, device=device))
        for state in graph.states
        if (device := state_placement.get(state.key, preferred(state))) != state.place.device
    }
    return graph.replaced(moved) if moved else graph
