"""What each op means: floats in float64, integers exactly."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias, assert_never

import numpy as np

from numerics.dtypes import Array, DType
from numerics.tensor import PIECE
from registry import ops
from registry.ir.errors import RunError
from registry.ir.graph import TensorGraph
from registry.ir.node import Computed, Constant, Node, Pick, Value, walk
from registry.ops import Op, as_op
from registry.ops.composite import Decomposable
from registry.ops.custom import CustomParts
from registry.recurrence import recurrence

Compute: TypeAlias = Callable[[Op, Sequence[Array], int], Sequence[Array]]
"""(op, its operands' values, the row count) to its results' values"""


def exact(values: Array, dtype: DType) -> Array:
    """Values of this type as the meaning holds them."""
    return np.asarray(values, np.float64 if dtype.is_float else dtype.numpy)


def constant_values(constant: Constant) -> Array:
    values = constant.tensor.values()
    return values if constant.quant is None else constant.quant.round(values)


def check_indices(what: str, index: Array, size: int) -> None:
    outside = index[(index < 0) | (index >= size)]
    if outside.size:
        raise RunError(f"{what}: the index {outside[0]} is out of range; it must be at least 0 and below {size}")


def meaning(op: Op, operands: Sequence[Array], rows: int = 1) -> tuple[Array, ...]:
    """The results of one op. `rows` is the run-time row count."""
    for value, size in op.indices().items():
        check_indices(op.name or op.mnemonic, np.asarray(operands[op.operands.index(value)]), size)
    if isinstance(op, ops.Fused | CustomParts):
        return through_parts(op, operands, rows, meaning)
    if isinstance(op, ops.Custom):
        return op.meant(operands, rows)
    if isinstance(op, ops.Gather):  # before the table is widened, since it may be a whole embedding
        return (exact(operands[0][operands[1]], op.type.dtype),)
    if isinstance(op, ops.Linear):
        return (_linear(exact(operands[0], op.type.dtype), np.asarray(operands[1])),)
    if isinstance(op, ops.ExpertLinear):
        return (by_experts(_linear, exact(operands[0], op.type.dtype), *operands[1:]),)
    values = [exact(array, operand.type.dtype) for array, operand in zip(operands, op.operands, strict=True)]
    with np.errstate(all="ignore"):
        if isinstance(op, ops.Recurrent):
            return recurrence(op, values)
        return (exact(_single(op, values, rows), op.type.dtype),)


def through_parts(op: Decomposable, operands: Sequence[Array], rows: int, compute: Compute) -> tuple[Array, ...]:
    """The results of an op, with `compute` running each of its parts."""
    return values_of(op.parts(), dict(zip(op.operands, operands, strict=True)), rows, compute)


def values_of(
    wanted: Sequence[Value], known: Mapping[Node, Array], rows: int = 1, compute: Compute = meaning
) -> tuple[Array, ...]:
    """Compute some values from known ones and constants, letting go of each as soon as it has been read."""
    order = walk(wanted, stop=known)
    unread = Counter([*wanted, *(operand for node in order for operand in node.operands)])
    held: dict[Node, Sequence[Array]] = {node: (array,) for node, array in known.items()}
    for node in order:
        if op := as_op(node):
            held[node] = compute(op, [held[operand][0] for operand in op.operands], rows)
        elif isinstance(node, Pick):
            held[node] = (held[node.op][node.index],)
        elif isinstance(node, Constant):
            held[node] = (constant_values(node),)
        else:
            raise RunError(f"no value was given for {getattr(node, 'key', node)!r}")
        for operand in node.operands:
            unread[operand] -= 1
            if not unread[operand]:
                del held[operand]
    return tuple(exact(held[value][0], value.type.dtype) for value in wanted)


def evaluate(graph: TensorGraph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The graph's outputs, with no planning and every state at zero."""
    known: dict[Node, Array] = {x: np.asarray(inputs[x.key], x.type.dtype.numpy) for x in graph.inputs}
    sizes = (
        size for x in graph.inputs for dim, size in zip(x.type.shape, known[x].shape, strict=True) if dim == graph.rows
    )
    known |= {state: np.zeros(state.type.capacity, state.type.dtype.numpy) for state in graph.states}
    return dict(zip(graph.outputs, values_of(list(graph.outputs.values()), known, next(sizes, 1)), strict=True))


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))))


def _divide(a: Array, b: Array) -> Array:
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


_erf: Callable[[Array], Array] = np.vectorize(math.erf, otypes=[np.float64])

_ELEMENTWISE: Mapping[type[Computed], Callable[..., Array]] = {
    ops.Add: np.add,
    ops.Sub: np.subtract,
    ops.Mul: np.multiply,
    ops.Div: _divide,
    ops.Maximum: np.maximum,
    ops.Minimum: np.minimum,
    ops.Neg: np.negative,
    ops.Abs: np.abs,
    ops.Exp: np.exp,
    ops.Log: np.log,
    ops.Sqrt: np.sqrt,
    ops.Tanh: np.tanh,
    ops.Sigmoid: _sigmoid,
    ops.Erf: _erf,
    ops.Sin: np.sin,
    ops.Cos: np.cos,
    ops.Floor: np.floor,
    ops.Round: np.rint,
    ops.Less: np.less,
    ops.Equal: np.equal,
    ops.And: np.bitwise_and,
    ops.Or: np.bitwise_or,
    ops.Not: np.invert,
    ops.Where: np.where,
}


def _single(op: ops.Base | ops.Composite, operands: Sequence[Array], rows: int) -> Array:
    x = operands[0]
    match op:
        case ops.Cast(_, dtype):
            return _cast(x, dtype)
        case ops.Add() | ops.Sub() | ops.Mul() | ops.Div() | ops.Maximum() | ops.Minimum() | ops.Neg() | ops.Abs():
            return _ELEMENTWISE[type(op)](*operands)
        case ops.Exp() | ops.Log() | ops.Sqrt() | ops.Tanh() | ops.Sigmoid() | ops.Erf():
            return _ELEMENTWISE[type(op)](x)
        case ops.Sin() | ops.Cos() | ops.Floor() | ops.Round():
            return _ELEMENTWISE[type(op)](x)
        case ops.Less() | ops.Equal() | ops.And() | ops.Or() | ops.Not() | ops.Where():
            return _ELEMENTWISE[type(op)](*operands)
        case ops.Quantize(_, format):
            return format.round(x)
        case ops.Reduce(_, "mean", axis):
            return np.asarray(x.sum(axis, keepdims=True) / x.shape[axis])
        case ops.Reduce(_, kind, axis):
            return np.asarray(getattr(x, kind)(axis, keepdims=True)).astype(x.dtype)
        case ops.Linear():
            return _linear(x, operands[1])
        case ops.ExpertLinear():
            return by_experts(_linear, *operands)
        case ops.TopK(_, k):
            return descending(x)[1][..., :k]
        case ops.MatMul():
            return np.asarray(x @ operands[1])
        case ops.Reshape():
            return x.reshape(op.type.at(rows))
        case ops.Transpose(_, order):
            return x.transpose(order)
        case ops.Slice(_, axis, start, stop, step):
            return np.asarray(x.take(np.arange(start, stop, step), axis))
        case ops.Concat(_, axis):
            return np.concatenate(operands, axis)
        case ops.Broadcast() | ops.Copy() | ops.Relayout():
            return np.broadcast_to(x, op.type.at(rows))
        case ops.LastRow():
            return x[-1:]
        case ops.Gather():
            return np.asarray(x[operands[1]])
        case ops.Scatter():
            written = x.copy()
            for index, row in zip(operands[1], operands[2], strict=True):
                written[index] = row
            return written
        case ops.Activate(_, kind):
            return _activate(x, kind)
        case ops.Softmax(_, axis):
            return softmax(x, axis)
        case ops.RmsNorm(_, _, eps):
            return np.asarray(_unit_rows(x, eps) * operands[1])
        case ops.LayerNorm(_, _, _, eps):
            return np.asarray(_unit_rows(x - x.sum(-1, keepdims=True) / x.shape[-1], eps) * operands[1] + operands[2])
        case ops.Rotate():
            (a, b), cos, sin = np.split(x, 2, axis=2), operands[1][:, None], operands[2][:, None]
            return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2)
        case ops.IntLinear():  # float64 holds every sum exactly
            return _linear(x.astype(np.float64), operands[1]).astype(np.int64).astype(np.int32)
        case ops.LatentAttention() | ops.Conv() | ops.Pool() | ops.MaskedAttention():
            return through_parts(op, operands, rows, meaning)[0]
        case ops.Attention():
            return _attention(op, *operands)
        case _:
            assert_never(op)


def _linear(x: Array, weight: Array) -> Array:
    """The weight is widened a piece at a time, which stays in the cache."""
    out = np.empty((*x.shape[:-1], len(weight)))
    step = max(1, PIECE // max(1, weight.shape[1]))
    with np.errstate(all="ignore"):
        for start in range(0, len(weight), step):
            out[..., start : start + step] = x @ np.asarray(weight[start : start + step], np.float64).T
    return out


def descending(x: Array) -> tuple[Array, Array]:
    """The values with +inf for NaN, and their indices from the largest down."""
    keys = np.where(np.isnan(x), np.inf, x)
    return keys, np.argsort(-keys, axis=-1, kind="stable")


def routes(chosen: Array, rank: int) -> Iterator[tuple[int, tuple[Array, ...], tuple[Array, ...]]]:
    """Each expert that is chosen, the vectors that it reads from an x of this rank, and where its results go."""
    for expert in np.unique(chosen).tolist():
        places = np.nonzero(chosen == expert)
        yield expert, places[: rank - 1], places


def by_experts(linear: Callable[[Array, Array], Array], x: Array, weights: Array, chosen: Array) -> Array:
    out = np.empty((*chosen.shape, weights.shape[1]))
    for expert, read, written in routes(chosen, x.ndim):
        out[written] = linear(x[read], weights[expert])
    return out


def _cast(x: Array, dtype: DType) -> Array:
    if dtype.is_float:
        return dtype.round(x)
    if dtype is DType.BOOL or x.dtype != np.float64:
        return x.astype(dtype.numpy)
    limits = np.iinfo(dtype.numpy)
    inside = np.where(np.isnan(x) | (x >= limits.max), 0, np.maximum(x, limits.min)).astype(dtype.numpy)
    return np.where(x >= limits.max, np.array(limits.max, dtype.numpy), inside)


def _activate(x: Array, kind: ops.composite.Activation) -> Array:
    match kind:
        case "silu":
            gate = _sigmoid(x)
        case "relu":
            return np.asarray(np.maximum(x, 0))
        case "gelu":
            gate = (1 + _erf(x / math.sqrt(2))) / 2
        case "gelu_tanh":
            gate = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        case _:
            assert_never(kind)
    return np.asarray(x * gate)


def _unit_rows(x: Array, eps: float) -> Array:
    return np.asarray(x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps))


def soft_capped(x: Array, cap: float | None) -> Array:
    return x if cap is None else np.asarray(np.tanh(x / cap) * cap)


def softmax(x: Array, axis: int) -> Array:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(weights / weights.sum(axis, keepdims=True))


def _attention(op: ops.Attention, queries: Array, keys: Array, values: Array, start: Array, stop: Array) -> Array:
    rows, heads, width = queries.shape
    slots, groups, out_width = values.shape
    out = np.zeros((rows, groups, heads // groups, out_width))
    for row in range(rows):
        first, last = max(start[row], 0), min(stop[row], slots)
        if first < last:
            scores = queries[row].reshape(groups, heads // groups, width) @ keys[first:last].transpose(1, 2, 0)
            out[row] = softmax(soft_capped(scores * op.scale, op.cap), 2) @ values[first:last].transpose(1, 0, 2)
    return out.reshape(rows, heads, out_width)
