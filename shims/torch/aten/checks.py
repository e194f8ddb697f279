"""The errors that eager mode raises: for arguments, at once; for values, by an index, which every chip checks."""

from numerics import DType
from registry import idioms as ix
from registry import ops
from registry.ir import GraphError, Value, current_name, named


def require(holds: object, why: str) -> None:
    if not holds:
        raise GraphError(why)


def require_alike(*operands: Value | None) -> None:
    dtypes = dict.fromkeys(str(x.type.dtype) for x in operands if x is not None)
    require(len(dtypes) == 1, f"its operands must have one dtype, not {' and '.join(dtypes)}")


def asserted(condition: Value, message: str) -> Value:
    """Zeros of the condition's shape. Computing them fails the run unless it holds everywhere."""
    with named(f"{current_name()} asserts {message!r}"):
        return ops.Gather(ix.constant([0], DType.I32), ix.cast(ops.Not(condition), DType.I32))


def checked(x: Value, condition: Value, message: str) -> Value:
    """`x`, for whoever reads it once the condition has held. The condition broadcasts to its shape."""
    if (holds := ix.known(condition)) is not None and holds.all():
        return x
    return x + ix.cast(asserted(condition, message), x.type.dtype)
