"""Names for the values of a graph that are the same in every process, and for any batch size or row count."""

from collections import Counter

from registry.ir import Constant, Input, Node, Pick, State, TensorGraph, Value
from registry.ops import Activate, Broadcast, Copy, LastRow, Maximum, Reshape, Scatter, Slice, Transpose


def origins(graph: TensorGraph) -> dict[Value, Value]:
    """For each float value that varies from run to run, the value whose range it has: as a rule, itself.

    A move has the range of its operand, a state that of its next value, and a KV cache that of the rows written to it.
    """
    written = {state: new.rows for state, new in graph.updates.items() if isinstance(new, Scatter)}
    varying: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node, Input | State) or not varying.isdisjoint(node.operands):
            varying.add(node)

    def origin(value: Value) -> Value:
        seen = set()
        while value not in seen:
            seen.add(value)
            match value:
                case Reshape(x) | Transpose(x) | Slice(x) | Broadcast(x) | LastRow(x) | Copy(x):
                    value = x
                case State() as state if (new := written.get(state, graph.updates.get(state))) in varying:
                    value = new
                case Scatter(State() as state) if state in written:
                    value = state
        return value

    return {x: origin(x) for x in graph.nodes if x in varying and len(x.types) == 1 and x.type.dtype.is_float}


def value_names(graph: TensorGraph) -> dict[Value, str]:
    """A name for each value that has a range of its own, in the graph's order.

    It is `source:op`, and a repeat ends in `#2`. Moves have none, since which of them a graph
    holds depends on its sizes.
    """
    repeats: Counter[str] = Counter()
    names = {}
    for value, origin in origins(graph).items():
        if value is origin:
            name = _stem(value)
            repeats[name] += 1
            names[value] = name if repeats[name] == 1 else f"{name}#{repeats[name]}"
    return names


def _stem(value: Value) -> str:
    source = value.key if isinstance(value, Input | State) else value.name
    return f"{source}:{_kind(value)}" if source else _kind(value)


def _kind(value: Value) -> str:
    match value:
        case Pick(op, index):
            return f"{op.mnemonic}.{index}"
        case Activate(kind=kind):
            return kind
        case Maximum(_, Constant(floor)) if floor.shape == () and floor.values() == 0:
            return "relu"  # as a rule would have made it, were its rows fixed
    return value.mnemonic
