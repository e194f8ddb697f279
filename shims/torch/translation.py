"""The nodes of a functional FX graph of aten ops, as values."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

import torch
from torch import fx
from torch._ops import OpOverload

from numerics import ShimsError
from registry import idioms as ix
from registry.ir import GraphError, Input, Node, TensorType, Value, named
from shims.torch.aten import lower
from shims.torch.aten.checks import asserted
from shims.torch.aten.table import aten
from shims.torch.tensors import Unsupported, constant_of, dtype_of

Known: TypeAlias = dict[fx.Node, Any]
"""For each node a value, a number, or a tuple of those."""

SIZES: Mapping[object, Callable[..., int]] = {
    aten.sym_size.int: lambda x, axis: ix.dims(x)[axis],
    aten.sym_numel.default: lambda x: x.type.size,
}
ASSERTIONS = (aten._assert_async.default, aten._assert_async.msg)
_BY_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default)


def translate(nodes: Iterable[fx.Node], known: Known) -> None:
    """Add the nodes' results to `known`."""
    for node in nodes:
        with named(scope_of(node)):
            try:
                known[node] = _translated(node, known)
            except GraphError as error:
                raise Unsupported(str(error), node.target) from None


def lacking(nodes: Iterable[fx.Node], accept: Callable[[fx.Node, Known], None] | None = None) -> dict[fx.Node, str]:
    """The nodes that cannot be translated, each tried alone on the types that torch traced, with the reasons.

    `accept` may refuse a translation, by raising.
    """
    reasons = {}
    for node in nodes:
        if node.op == "call_function" and node.target is not operator.getitem and not is_arithmetic(node):
            try:
                if not isinstance(node.target, OpOverload):
                    raise Unsupported("it is no operator on tensors")
                known = {source: _stand_in(source.name, _traced(source)) for source in node.all_input_nodes}
                translate([node], known)
                if accept:
                    accept(node, known)
            except ShimsError as error:
                reasons[node] = error.why if isinstance(error, Unsupported) else str(error)
    return reasons


def listed(reasons: Mapping[fx.Node, str]) -> str:
    """A line for each op and reason, with its count and where it first occurs."""
    counts = Counter((str(node.target), why) for node, why in reasons.items())
    first = {(str(node.target), why): scope_of(node) for node, why in reversed(list(reasons.items()))}
    return "".join(f"\n  {op} ({count}x, first in {first[op, why]}): {why}" for (op, why), count in counts.items())


def scope_of(node: fx.Node) -> str:
    """The path of the module that made the node, or else the node's own name."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    words = re.findall(r"\w+", re.sub(r"^[LG]\['\w+'\]|\b_(modules|orig_mod)\b", "", paths[-1] if paths else ""))
    return ".".join(words) or node.meta.get("custom", {}).get("scope") or node.name


def read_by_offset(nodes: Collection[fx.Node]) -> set[fx.Node]:
    """The values from outside these nodes whose storage they address from its beginning."""
    found = set()
    for node in nodes:
        if node.target in _BY_STORAGE and _storage_offset(node) is not None:
            source = node.all_input_nodes[0]
            while source in nodes and (source.target is operator.getitem or getattr(source.target, "is_view", False)):
                source = source.all_input_nodes[0]
            found.add(source)
    return found - set(nodes)


def _storage_offset(node: fx.Node) -> object:
    op: Any = node.target
    return node.args[-1] if len(node.args) == len(op._schema.arguments) else node.kwargs.get("storage_offset")


def is_arithmetic(node: fx.Node) -> bool:
    """Whether it computes with sizes alone, and touches no tensor."""
    numbers = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, type(None))
    inputs = node.all_input_nodes
    return all(each.op != "get_attr" and isinstance(each.meta.get("val"), numbers) for each in (node, *inputs))


def arguments(node: fx.Node, known: Known) -> Any:
    return fx.map_arg((node.args, node.kwargs), known.__getitem__)


def attribute(node: fx.Node) -> Any:
    return reduce(getattr, str(node.target).split("."), node.graph.owning_module)


def memory_order(traced: torch.Tensor) -> list[int]:
    """The axes from the slowest in memory to the fastest. Axes of one element stay in place."""
    sizes, strides = ([_hint(size, 2) for size in sizes] for sizes in (traced.shape, traced.stride()))
    moving = iter(sorted((axis for axis, size in enumerate(sizes) if size > 1), key=lambda axis: -strides[axis]))
    return [next(moving) if size > 1 else axis for axis, size in enumerate(sizes)]


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _translated(node: fx.Node, known: Known) -> Any:
    if node.op == "get_attr":
        held = attribute(node)
        return constant_of(held) if isinstance(held, torch.Tensor) else held
    args, kwargs = arguments(node, known)
    op: Any = node.target
    if op is operator.getitem or is_arithmetic(node):
        return op(*args, **kwargs)
    if op in SIZES:
        return SIZES[op](*args)
    if op in ASSERTIONS:
        return _asserted(*args)
    if not isinstance(op, OpOverload):
        raise Unsupported("it is no operator on tensors", op)
    if op in _BY_STORAGE:
        return _by_storage(node, op, args, kwargs)
    return _as_traced(op, lower(op, args, kwargs), node.meta.get("val"))


def _asserted(condition: Value, message: str = "a condition") -> Value:
    return asserted(ix.equal(ix.reshape(condition, (1,)), 0), message)


def _by_storage(node: fx.Node, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """The table takes every tensor for contiguous, so these ops get theirs in the order of its storage."""
    traced = _traced(node.all_input_nodes[0])
    order, step = memory_order(traced), 1
    for axis in reversed(order):
        size = _hint(traced.shape[axis])
        if _hint(traced.storage_offset()) or (size > 1 and _hint(traced.stride(axis)) != step):
            raise Unsupported("its operand does not fill its storage", op)
        step *= size
    result: Any = lower(op, (ix.transpose(args[0], order), *args[1:]), kwargs)
    return result if op.is_view else ix.transpose(result, inverse(order))


def _as_traced(op: OpOverload, result: Any, traced: object) -> Any:
    """Torch's trace is the judge of types: where kernels differ in what they return, it knows the CPU's."""
    if isinstance(result, tuple) and isinstance(traced, tuple | list):
        return tuple(_as_traced(op, *pair) for pair in zip(result, traced, strict=True))
    if not (isinstance(result, Node) and isinstance(traced, torch.Tensor)):
        return result
    if not traced.is_cpu or traced.layout is not torch.strided:
        raise Unsupported(f"its result is a {traced.layout} tensor on {traced.device}, not a dense one on the CPU", op)
    return ix.cast(result, dtype_of(traced.dtype))


def _traced(node: fx.Node) -> Any:
    return attribute(node) if node.op == "get_attr" else node.meta.get("val")


def _stand_in(name: str, traced: object) -> object:
    if isinstance(traced, torch.Tensor):
        if traced.layout is not torch.strided:
            raise Unsupported("graphs have only dense tensors")
        value: Value = Input(name, TensorType(tuple(map(_hint, traced.shape)), dtype_of(traced.dtype)))
        return value
    return _hint(traced) if isinstance(traced, torch.SymInt | torch.SymFloat | torch.SymBool) else traced


def _hint(number: Any, unknown: int | None = None) -> Any:
    """What a size was when torch traced the graph."""
    hint = number if isinstance(number, int) else number.node.hint
    if hint is None and unknown is None:
        raise Unsupported("a shape depends on computed data")
    return unknown if hint is None else hint
