"""Stage 2: decompose until the chip accepts every op, or say which it cannot run."""

from registry.graph import TensorGraph
from registry.node import Value, named
from registry.ops.composite import Decomposable
from shims.planner.chip import Chip
from shims.planner.prepare import simplify
from shims.planner.record import Decision, Refusal
from shims.protocol import Decompose


def partition(graph: TensorGraph, chip: Chip, record: list[Decision]) -> TensorGraph:
    """Parts are always simpler than their op, so this ends."""
    while True:
        parts: dict[Value, Value] = {}
        refusals: list[Refusal] = []
        for op in graph.ops:
            objection = chip.objection(op, graph)
            if objection is None:
                continue
            if isinstance(op, Decomposable) and not objection.final:
                parts.update(decomposed(op))
                record.append(Decision.about(op, "partition", "decomposed", op.cls.name, objection.why))
            else:
                base = ", but a base class has no parts" if chip.supports(op.cls) == Decompose() else ""
                refusals.append(Refusal(op, chip.name, objection.why + base))
        if not parts:
            chip.reject(refusals)
            return graph
        graph = simplify(graph.replaced(parts))


def decomposed(op: Decomposable) -> dict[Value, Value]:
    """Each result with what replaces it. The parts' names say what they are parts of."""
    with named(f"{op.name}/{op.mnemonic}" if op.name else op.mnemonic):
        return dict(zip(op.results, op.parts(), strict=True))
