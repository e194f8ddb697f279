"""Fixed-point arithmetic as TOSA 1.0 defines it: a real scale is an integer multiplier and a right shift."""

from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from numerics.dtypes import Array, DType
from numerics.errors import ShimsError

ShiftRounding: TypeAlias = Literal["single", "double"]

SHIFTS = range(2, 63)
"""The shifts that TOSA allows."""
WIDE_BITS = 48
"""Of the accumulator for 16-bit codes, which an i64 holds."""
FRACTION_BITS = 7
"""Of a 16-bit table's index, and so of its result."""


def code_range(dtype: DType, bits: int | None = None) -> tuple[int, int]:
    """The lowest and the highest integer that a type holds in so many bits. An i64 stands for the wide accumulator."""
    bits = bits or min(8 * dtype.itemsize, WIDE_BITS)
    return (0, 2**bits - 1) if dtype is DType.U8 else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def multiplier_and_shift(scale: ArrayLike, bits: int = 32) -> tuple[Array, Array]:
    """The signed multiplier of so many bits and the i8 shift for which multiplier / 2^shift is nearest to `scale`."""
    scales = np.asarray(scale, np.float64)
    limit = 2.0 ** (bits - 1 - SHIFTS[0])
    if (wrong := scales[~((scales >= 0) & (scales < limit))]).size:
        raise ShimsError(f"a {bits}-bit multiplier gives scales from 0 to below {limit:,.0f}, not {wrong[0]:g}")
    shift = np.minimum(bits - 1 - np.frexp(scales)[1], SHIFTS[-1])
    shift -= (np.rint(np.ldexp(scales, shift)) == 2 ** (bits - 1)) & (shift > SHIFTS[0])  # rounding carried a bit
    multiplier = np.minimum(np.rint(np.ldexp(scales, shift)), 2 ** (bits - 1) - 1)
    return np.asarray(multiplier, f"int{bits}"), np.asarray(shift, np.int8)


def reciprocal(count: Array) -> tuple[Array, Array]:
    """The multiplier and the shift by which an average pool divides: a little over 1 / count, so ties leave zero."""
    bits = np.frexp(count - 1)[1].astype(np.int64)
    return ((2**30 + 1) << bits) // count, 30 + bits


def scaled(x: Array, multiplier: Array, shift: Array, rounding: ShiftRounding = "single") -> Array:
    """x * multiplier / 2^shift in i64. Single rounding takes the nearest integer, and ties go up.

    Double rounding first rounds at bit 31, as a doubling high multiply does, and then sends ties away from zero.
    """
    shift = np.asarray(shift, np.int64)
    total = np.asarray(x * np.asarray(multiplier, np.int64))
    total += (1 << shift) >> 1
    if rounding == "double":
        nudge = np.where(shift > 31, 1 << 30, 0)
        total += np.where(x < 0, -nudge, nudge)
    total >>= shift
    return total
