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


def asserted(wrong: Value, message: str) -> Value:
    """Zeros of the shape of `wrong`. Computing them fails the run if it holds anywhere."""
    with named(f"{current_name()} asserts {message!r}"):
        return ops.Gather(ix.constant([0], DType.I32), ix.cast(wrong, DType.I32))


def checked(x: Value, wrong: Value, message: str) -> Value:
    """`x`, for whoever reads it once `wrong`, which broadcasts to its shape, has been false everywhere."""
    if (found := ix.known(wrong)) is not None and not found.any():
        return x
    return ops.Either(x + ix.cast(asserted(wrong, message), x.type.dtype), x, f"no {message} is raised")
