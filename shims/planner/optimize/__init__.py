"""Stage 3: run the rule table, then insert the quantizes, transfers and layout changes that are needed."""

from collections import Counter
from dataclasses import replace

from numerics.quant import QuantFormat
from registry.ir.graph import TensorGraph
from registry.ir.node import Constant, Node, Place, Value, named
from registry.ops import Quantize
from shims.planner.chip import Chip
from shims.planner.optimize.driver import Sweep
from shims.planner.optimize.layouts import assign_layouts
from shims.planner.optimize.transfers import insert_transfers
from shims.planner.partition.order import scheduled, with_engines
from shims.planner.record import Decision, PlanError

MOST_ROUNDS = 64
MOST_GROWTH = 64


def optimize(graph: TensorGraph, chip: Chip, record: list[Decision]) -> TensorGraph:
    graph = insert_transfers(run_rules(graph, chip, record), chip, record)
    return scheduled(with_engines(assign_layouts(graph, chip, record), chip))


def run_rules(graph: TensorGraph, chip: Chip, record: list[Decision]) -> TensorGraph:
    """Rules see plain operands first; then the quantizes go in, and the rules may fuse those too."""
    limit = MOST_GROWTH * (len(graph.nodes) + 1)
    standing: Counter[Decision] = Counter()
    fired: list[str] = []
    tables = [(rule, side is chip.fallback) for side in chip.sides for rule in side.table]
    for _ in range(MOST_ROUNDS):
        before, fired = graph, []
        for rule, fallback in tables:
            sweep = Sweep(rule, graph, chip, fallback)
            # A refusal stands in every round, and is recorded in the first.
            seen: Counter[Decision] = Counter()
            for decision in sweep.decisions:
                site = replace(decision, op="") if decision.source else decision  # its text changes with its operands
                seen[site] += 1
                if decision.outcome == "fired" or seen[site] > standing[site]:
                    record.append(decision)
            standing |= seen
            if sweep.replacements:
                graph = graph.replaced(sweep.replacements)
                fired.append(rule.name)
        if not fired:
            graph = insert_quantizes(graph, chip, record)
        if graph is before:
            return graph
        if len(graph.nodes) > limit:
            break
    names = ", ".join(fired) or "its answers to activation()"
    raise PlanError(f"{chip.name}: the rules never settle. Still rewriting: {names}. Mend or hold one of them.")


def insert_quantizes(graph: TensorGraph, chip: Chip, record: list[Decision]) -> TensorGraph:
    """Each value is quantized once for each form in which it is read. Constants are stored in that form."""
    forms: dict[tuple[Value, QuantFormat, Chip], Value] = {
        (op.x, op.format, chip.of(op)): op for op in graph.ops if isinstance(op, Quantize)
    }

    def read_as(value: Value, format: QuantFormat | None, side: Chip) -> Value:
        if format is None or format == value.type.quant:
            return value
        if (value, format, side) not in forms:
            quantize = Quantize(value, format)
            forms[value, format, side] = Constant(value.tensor, format) if isinstance(value, Constant) else quantize
            record.append(Decision.about(quantize, "optimize", "inserted", quantize.cls.name))
        return forms[value, format, side]

    new: dict[Node, Node] = {}
    for op in graph.ops:
        if not isinstance(op, Quantize):
            side = chip.of(op)
            with named(op.name, Place(op.place.fallback)):
                reading = op.reading(read_as(x, side.activation(op, i, graph), side) for i, x in enumerate(op.operands))
            if reading is not op:
                new.update(zip(op.results, reading.results, strict=True))
    return graph.replaced(new) if new else graph
