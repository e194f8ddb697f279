"""Stage 1: check the graph, and bring it to one canonical form."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache

import numpy as np

from numerics.contract import EXACT, Contract
from numerics.dtypes import Array
from numerics.tensor import Tensor
from registry import ops
from registry.graph import TensorGraph
from registry.meaning import values_of
from registry.node import Constant, Node, Pick, State, named
from registry.ops import as_op
from registry.ops.elementwise import cast
from registry.types import Rows, TensorType
from shims.planner.groups import components

COMMUTATIVE = ops.Add | ops.Mul | ops.Maximum | ops.Minimum | ops.Equal | ops.And | ops.Or
READ_AS_KEPT: Mapping[type, tuple[int, ...]] = {
    ops.Scatter: (0,),
    ops.Attention: (1, 2),
    ops.LatentAttention: (1,),
    ops.CausalConv: (0,),
    ops.GatedDelta: (0,),
}
"""The operands that take a cache or a recurrent state in any float type."""
SMALL = 4096
"""A folded constant may hold this many values even when that is more than it was made from."""


def prepare(
    graph: TensorGraph, contract: Contract | None, elsewhere: Mapping[str, Contract | None] | None = None
) -> TensorGraph:
    """`elsewhere` gives the contract of each state that another chip holds."""
    graph.check()
    return simplify(keep_state(graph, lambda state: (elsewhere or {}).get(state.key, contract)))


def simplify(graph: TensorGraph) -> TensorGraph:
    """Dead ops need no pass: a graph holds only what its results read."""
    return share(fold_constants(graph))


def keep_state(graph: TensorGraph, contract_of: Callable[[State], Contract | None]) -> TensorGraph:
    """Give caches and recurrent state the type in which the chip keeps them."""
    new: dict[Node, Node] = {}
    for state in graph.states:
        contract = contract_of(state) or EXACT
        dtype = {"cache": contract.cache.dtype, "recurrent": contract.state.dtype}.get(state.role or "")
        if dtype not in (None, state.type.dtype) and state.type.dtype.is_float:
            new[state] = State(state.key, TensorType(state.type.shape, dtype or state.type.dtype), state.role)
    if not new:
        return graph

    def as_declared(value: Node) -> Node:
        with named(value.name):
            return cast(new[value], value.type.dtype)

    for node in graph.nodes:
        if as_op(node):
            direct = READ_AS_KEPT.get(type(node), ())
            new[node] = node.reading(
                new[x] if number in direct or new[x].types == x.types else as_declared(x)
                for number, x in enumerate(node.operands)
            )
        elif node not in new:
            new[node] = node.over(new)
    states = {state: kept_as for state in graph.updates if isinstance(kept_as := new[state], State)}
    return TensorGraph(
        graph.inputs,
        {name: as_declared(value) for name, value in graph.outputs.items()},
        {states[state]: cast(new[value], new[state].type.dtype) for state, value in graph.updates.items()},
    )


def fold_constants(graph: TensorGraph) -> TensorGraph:
    """Replace what depends on constants alone by a constant, which is computed when it is first read."""
    known: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node, Constant) or (node.operands and known.issuperset(node.operands) and _foldable(node)):
            known.add(node)
    computed = dict.fromkeys(node for node in graph.nodes if node in known and not isinstance(node, Constant))
    folded: dict[Node, Node] = {}
    for group in components(computed, ((node, x) for node in computed for x in node.operands if x in computed)):
        folded |= _folded([node for node in group if graph.leaves(node) or not known.issuperset(graph.users(node))])
    return graph.replaced(folded) if folded else graph


def _foldable(node: Node) -> bool:
    source = max(SMALL, sum(type.size for operand in node.operands for type in operand.types))
    return all(
        type.quant is None and type.size <= source and not any(isinstance(dim, Rows) for dim in type.shape)
        for type in node.types
    )


def _folded(values: Sequence[Node]) -> dict[Node, Node]:
    """They are computed together, so that what they share is computed once."""

    @cache
    def together() -> dict[Node, Array]:
        arrays = values_of(values, {})
        with np.errstate(over="ignore"):
            return {x: np.asarray(array, x.type.dtype.numpy) for x, array in zip(values, arrays, strict=True)}

    def constant(value: Node) -> Node:
        with named(value.name):
            return Constant(Tensor.computed(value.type.capacity, value.type.dtype, lambda: together()[value]))

    return {value: constant(value) for value in values}


def share(graph: TensorGraph) -> TensorGraph:
    """Put commutative operands in order, constants last, and compute equal expressions once."""
    first: dict[Hashable, Node] = {}
    rank: dict[Node, int] = {}

    def canonical(node: Node) -> Node:
        if isinstance(node, COMMUTATIVE):
            node = node.reading(sorted(node.operands, key=lambda x: (isinstance(x, Constant), rank[x])))
        elif (isinstance(node, ops.Reshape | ops.Broadcast | ops.Cast) and node.type == node.x.type) or isinstance(
            node, ops.Relayout | ops.Transfer
        ):
            return node.x
        if not isinstance(node, Pick):
            node = first.setdefault((type(node), node.place, *(held for _, held in node.fields())), node)
        rank.setdefault(node, len(rank))
        return node

    return graph.rebuilt(canonical)
