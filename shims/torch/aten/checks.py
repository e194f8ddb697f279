"""Errors that torch raises for the values in a tensor. A graph can fail only by an index, which every chip checks."""

from numerics import DType
from registry import idioms as ix
from registry import ops
from registry.ir import Value, current_name, named


def asserted(condition: Value, message: str) -> Value:
    """Zeros of the condition's shape. Computing them fails the run unless it holds everywhere."""
    with named(f"{current_name()} asserts {message!r}"):
        return ops.Gather(ix.constant([0], DType.I32), ix.cast(ops.Not(condition), DType.I32))


def checked(x: Value, condition: Value, message: str) -> Value:
    """`x`, for whoever reads it once the condition has held. The condition broadcasts to its shape."""
    if (holds := ix.known(condition)) is not None and holds.all():
        return x
    return x + ix.cast(asserted(condition, message), x.type.dtype)
