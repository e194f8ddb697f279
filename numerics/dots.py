"""`Arithmetic.dot`: many dot products, each in a known order."""

import math

import numpy as np
from numpy.typing import ArrayLike

from numerics.adder import matmul
from numerics.contract import Arithmetic
from numerics.dtypes import Array, DType
from numerics.errors import ShimsError
from numerics.factors import Factor
from numerics.rounding import Rounding


def dots(arithmetic: Arithmetic, a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    left, right, start = _numbers("a", a), _numbers("b", b), _numbers("c", c)
    shape = _shape(left, right, start)
    operands, accumulator = (Rounding.of(arithmetic, dtype) for dtype in (arithmetic.operands, arithmetic.accumulator))
    with np.errstate(all="ignore"):
        start = np.broadcast_to(accumulator(start), shape)
        if arithmetic.adder is None:
            sums = _fused(operands(left), operands(right), start, accumulator)
        else:
            rows, columns = (Factor.plain(x[..., None, :], operands) for x in (left, right))
            sums = matmul(rows, columns, arithmetic, start[..., None, None])[..., 0, 0]
        result = Rounding.of(arithmetic, arithmetic.result)
        return np.array(result(sums), np.float64 if result.dtype is DType.F64 else np.float32)


def _numbers(name: str, given: ArrayLike) -> Array:
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ShimsError(f"dot: {name} is not an array of numbers: {error}") from None
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise ShimsError(f"dot: {name} must hold real numbers, not {array.dtype}")
    return array if array.dtype == np.float32 else array.astype(np.float64)


def _shape(a: Array, b: Array, c: Array) -> tuple[int, ...]:
    shapes = f"a is {list(a.shape)}, b is {list(b.shape)} and c is {list(c.shape)}"
    if not a.ndim or a.shape[-1:] != b.shape[-1:]:
        raise ShimsError(f"dot: the last axes of a and b hold the terms, and must be equally long; {shapes}")
    try:
        return np.broadcast_shapes(a.shape[:-1], b.shape[:-1], c.shape)
    except ValueError:
        raise ShimsError(f"dot: c and the leading axes of a and b must broadcast; {shapes}") from None


def _fused(a: Array, b: Array, start: Array, to: Rounding) -> Array:
    """One fused multiply-add for each term. The product of two f64 operands is rounded first."""
    sums = np.asarray(start, np.float64)
    for k in range(a.shape[-1]):
        product = a[..., k].astype(np.float64) * b[..., k]
        near = sums + product
        part = near - sums
        lost = (sums - (near - part)) + (product - part)  # exactly what that addition lost
        inexact = np.isfinite(lost) & (lost != 0)
        if to.dtype is DType.F64:
            moves = inexact & to.toward_zero & (np.signbit(lost) != np.signbit(near))
        else:
            moves = inexact & (np.asarray(near).view(np.int64) % 2 == 0)  # rounded to odd, it may be rounded again
        sums = _once(np.where(moves, np.nextafter(near, np.copysign(math.inf, lost)), near), to)
    return sums


def _once(x: Array, to: Rounding) -> Array:
    """Rounded straight from float64. A cast to a narrow type may go by way of f32, and so round twice."""
    if to.dtype is not DType.F64 and not to.toward_zero:
        power = np.maximum(np.ldexp(0.5, np.frexp(x)[1]), to.dtype.smallest_normal)
        step = power * (2 * to.dtype.unit_roundoff)
        x = np.rint(x / step) * step
    return np.asarray(to(x), np.float64)
