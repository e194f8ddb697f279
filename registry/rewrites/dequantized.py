"""Finds the codes behind a value, through the moves that importers put between a dequantize and its reader."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import TypeVar

from registry.idioms import dims, rank_of, reshape, transpose
from registry.ir import Value
from registry.ops import Affine, DequantizeLinear, Reshape, Transpose

A = TypeVar("A", bound=Affine)


def dequantized(x: Value) -> DequantizeLinear | None:
    """`x` as one dequantize of moved codes, if it only transposes and reshapes a dequantize, and keeps its channels."""
    if isinstance(x, DequantizeLinear):
        return x
    if not isinstance(x, Transpose | Reshape) or (op := dequantized(x.x)) is None:
        return None
    codes = x.reading([op.x])
    return on_transposed(op, codes, x.order) if isinstance(x, Transpose) else _on_reshaped(op, codes)


def on_transposed(op: A, x: Value, order: Sequence[int]) -> A:
    """The op on `x`, which holds its operand's axes in this order."""
    if op.by_tensor:
        return replace(op, x=x)
    scale, zero = (transpose(f, order) if f and op.block and rank_of(f) else f for f in (op.scale, op.zero))
    return replace(op, x=x, scale=scale or op.scale, zero=zero, axis=order.index(op.axis))


def _on_reshaped(op: DequantizeLinear, x: Value) -> DequantizeLinear | None:
    if op.by_tensor:
        return replace(op, x=x)
    old, new = dims(op), dims(x)
    kept = (axis for axis, size in enumerate(new) if (size, prod(new[:axis])) == (old[op.axis], prod(old[: op.axis])))
    if (axis := next(kept, None)) is None:
        return None
    if not op.block:
        return replace(op, x=x, axis=axis)
    shape = (*new[:axis], -(-new[axis] // op.block), *new[axis + 1 :])
    if any(rank_of(factor) and factor.type.size != prod(shape) for factor in op.operands[1:]):
        return None
    scale, zero = (reshape(f, shape) if f and rank_of(f) else f for f in (op.scale, op.zero))
    return replace(op, x=x, scale=scale or op.scale, zero=zero, axis=axis)
