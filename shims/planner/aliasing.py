"""Which values share memory, and the copies that keep that safe."""

from collections.abc import Iterator
from math import inf

from registry.graph import TensorGraph
from registry.node import Constant, Node, State, Value, named
from registry.ops import Copy, Op, Reshape
from shims.planner.record import Decision


def is_view(op: Node) -> bool:
    """It reads its operand's memory under another shape, and needs no launch."""
    return isinstance(op, Reshape) and op.x.type.quant is None and not isinstance(op.x, Constant)


def aliases(op: Op) -> Iterator[tuple[Value, Value]]:
    """Each result that lies in an operand's memory, with that operand."""
    pairs = {0: 0} if is_view(op) else op.overwrites()
    return ((op.results[result], op.operands[operand]) for result, operand in pairs.items())


def owners(graph: TensorGraph) -> dict[Value, Value]:
    """For each value that lies in another's memory, the first value that lay there."""
    owner: dict[Value, Value] = {}
    for op in graph.ops:
        for result, operand in aliases(op):
            owner[result] = owner.get(operand, operand)
    return owner


def make_safe(graph: TensorGraph, record: list[Decision]) -> tuple[TensorGraph, dict[Node, State]]:
    """The graph with the copies that it needs, and those of them that write a state once all else has run."""

    def copy(value: Value, name: str, reason: str) -> Copy:
        with named(name):
            saved = Copy(value)
        record.append(Decision.about(saved, "compile", "inserted", saved.cls.name, reason))
        return saved

    new: dict[Node, Node] = {}
    unsafe = _unsafe_overwrites(graph)
    for op in dict.fromkeys(op for op, _ in unsafe):
        reading = op.reading(
            copy(x, op.name, f"{op.mnemonic} would overwrite a value that must last") if (op, i) in unsafe else x
            for i, x in enumerate(op.operands)
        )
        new.update(zip(op.results, reading.results, strict=True))
    graph = graph.replaced(new) if new else graph

    owner = owners(graph)
    late = {state for state, value in graph.updates.items() if owner.get(value, value) is not state}

    def rescued(value: Value, name: str) -> Value:
        return copy(value, name, "its state is about to change") if owner.get(value, value) in late else value

    commits = {
        state: copy(rescued(value, state.key), state.key, "the state's next value was computed elsewhere")
        for state, value in graph.updates.items()
        if state in late
    }
    if commits:
        outputs = {name: rescued(value, name) for name, value in graph.outputs.items()}
        graph = TensorGraph(graph.inputs, outputs, {**graph.updates, **commits})
    return graph, {commit: state for state, commit in commits.items()}


def _unsafe_overwrites(graph: TensorGraph) -> dict[tuple[Op, int], None]:
    """Operands that are constant, are read later, or are a state's memory without leading to its next value."""
    viewed: dict[Value, Value] = {}
    last_read: dict[Value, float] = {}
    for time, op in enumerate(graph.ops):
        if is_view(op):
            viewed[op] = viewed.get(op.operands[0], op.operands[0])
        last_read.update((viewed.get(x, x), time) for x in op.operands)
    last_read.update((viewed.get(x, x), inf) for x in (*graph.outputs.values(), *graph.updates.values()))

    unsafe: dict[tuple[Op, int], None] = {}
    writes: dict[Value, tuple[Op, int, Value]] = {}
    for time, op in enumerate(graph.ops):
        sources = [viewed.get(x, x) for x in op.operands]
        for result, operand in op.overwrites().items():
            source = sources[operand]
            if isinstance(source, Constant) or last_read[source] > time or sources.count(source) > 1:
                unsafe[op, operand] = None
            else:
                writes[source] = op, operand, op.results[result]
    for state in graph.states:
        final: Value = state
        while final in writes:
            final = writes[final][2]
        update = graph.updates.get(state, state)
        if final is not state and final is not viewed.get(update, update):
            unsafe[writes[state][:2]] = None
    return unsafe
