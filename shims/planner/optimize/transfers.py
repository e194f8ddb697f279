"""Explicit crossings between a chip and its fallback."""

from registry.ir.graph import TensorGraph
from registry.ir.node import Constant, Input, Node, Place, Value, named
from registry.ops import Quantize, Transfer, as_op
from shims.planner.chip import Chip
from shims.planner.record import Decision


def insert_transfers(graph: TensorGraph, chip: Chip, record: list[Decision]) -> TensorGraph:
    """A value crosses once, however many ops read it. Constants and inputs go straight to each chip that reads them."""
    if chip.fallback is None:
        return graph
    graph = _quantizes_fall_back(graph, chip, record)
    done: dict[Node, Node] = {}
    arrived: dict[Value, Value] = {}

    def seen_by(reader: Node, old: Value) -> Value:
        value, there = done[old], Place(reader.place.fallback)
        if isinstance(value, Constant) or value.place.fallback == there.fallback:
            return value
        if value not in arrived:
            with named(reader.name, there):
                arrived[value] = value.placed(there) if isinstance(value, Input) else Transfer(value)
        return arrived[value]

    for node in graph.nodes:
        done[node] = node.reading(seen_by(node, x) for x in node.operands) if as_op(node) else node.over(done)
    outputs = {name: done[value] for name, value in graph.outputs.items()}
    updates = {state: seen_by(state, value) for state, value in graph.updates.items()}
    twins = [value for value in arrived.values() if isinstance(value, Input)]
    return TensorGraph([*graph.inputs, *twins], outputs, updates)


def _quantizes_fall_back(graph: TensorGraph, chip: Chip, record: list[Decision]) -> TensorGraph:
    """They were inserted after the partition, and a chip may read a form that it cannot make."""
    new: dict[Node, Node] = {}
    for op in graph.ops:
        if isinstance(op, Quantize) and not (op.place.fallback or op.place.pinned):
            objection = chip.objection(op, graph)
            if objection and chip.sides[True].objection(op, graph) is None:
                record.append(Decision.about(op, "optimize", "fell back", op.cls.name, objection.why))
                new[op] = op.placed(Place(fallback=True))
    return graph.replaced(new) if new else graph
