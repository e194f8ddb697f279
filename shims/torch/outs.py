"""What eager mode asks of an `out=` argument. Torch's tracing turns that into a copy, which would take anything."""

from torch import Tensor, fx

from shims.torch.tensors import Unsupported

MOVING = frozenset({"cat", "gather", "index_select", "take"})
"""Ops whose `out=` cannot be one of their operands."""
UNCONVERTED = frozenset({"amax", "amin", "aminmax", "bmm", "gather", "index_select", "mm", "take"})
"""Ops whose `out=` must have the dtype of their first operand."""


def check_outs(graph: fx.Graph) -> None:
    """For a graph of calls to torch's public functions, as Dynamo hands it over."""
    for node in graph.nodes:
        if (given := node.kwargs.get("out")) is None or not node.args:
            continue
        name, outs, operands = getattr(node.target, "__name__", ""), _nodes_in(given), _nodes_in(node.args)
        if name in MOVING and set(outs) & set(operands):
            raise Unsupported("out is one of its operands: clone that first", name)
        traced = [each.meta.get("example_value") for each in (*operands[:1], *outs)]
        if name in UNCONVERTED and len({x.dtype for x in traced if isinstance(x, Tensor)}) > 1:
            raise Unsupported("out must have the dtype of its result", name)


def _nodes_in(argument: fx.node.Argument) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(argument, found.append)
    return found
