"""What eager mode asks of an `out=` argument. Torch's tracing turns that into a copy, which would take anything."""

from torch import Tensor, fx
from torch._C._dynamo.guards import compute_overlapping_tensors

from shims.torch.tensors import Unsupported, storage_of

MOVING = frozenset({"cat", "gather", "index_select", "take"})
"""Ops whose `out=` cannot overlap one of their operands."""
UNCONVERTED = frozenset({"amax", "amin", "aminmax", "bmm", "gather", "index_select", "mm", "take"})
"""Ops whose `out=` must have the dtype of their first operand."""


def check_outs(graph: fx.Graph) -> None:
    """For a graph of calls to torch's public functions, as Dynamo hands it over."""
    for node in graph.nodes:
        if (given := node.kwargs.get("out")) is None or not node.args:
            continue
        name, outs, operands = getattr(node.target, "__name__", ""), _tensors_in(given), _tensors_in(node.args)
        if name in MOVING and any(_overlap(out, x) for out in outs for x in operands):
            raise Unsupported("out overlaps one of its operands: clone that first", name)
        if name in UNCONVERTED and len({x.dtype for x in (*operands[:1], *outs)}) > 1:
            raise Unsupported("out must have the dtype of its result", name)


def _overlap(a: Tensor, b: Tensor) -> bool:
    return storage_of(a) == storage_of(b) and bool(compute_overlapping_tensors([a, b], symbolic=True))


def _tensors_in(argument: fx.node.Argument) -> list[Tensor]:
    traced: list[object] = []
    fx.map_arg(argument, lambda node: traced.append(node.meta.get("example_value")))
    return [x for x in traced if isinstance(x, Tensor)]
