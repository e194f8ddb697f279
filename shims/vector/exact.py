"""Whole numbers, and the functions that need an exact remainder: sine and cosine."""

import math
from fractions import Fraction

from llvmlite import ir

from numerics import DType
from shims.vector.arithmetic import where
from shims.vector.emit import by_row, common, constant, overloaded
from shims.vector.frontend import Emit, Numba, current_target, primitive, routine
from shims.vector.values import Vec

SINE_SERIES = tuple((-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in reversed(range(8)))
"""Of sin(pi * r), for |r| up to 1/2."""


def _arctan_of_inverse(n: int) -> Fraction:
    return sum((Fraction((-1) ** k, (2 * k + 1) * n ** (2 * k + 1)) for k in range(48)), Fraction())


_INVERSE_PI = int(2**196 / (16 * _arctan_of_inverse(5) - 4 * _arctan_of_inverse(239)))
INVERSE_PI_PIECES = tuple((_INVERSE_PI >> at & (2**28 - 1)) * 2.0 ** (at - 196) for at in range(0, 196, 28))
"""1 / pi in pieces of 28 bits, smallest first. The product of an f32 and a piece is exact in a double."""


@primitive
def rint(x: Numba) -> tuple[Numba, Emit]:
    """The nearest whole numbers, ties to even, for any x."""

    def each(b: Numba, row: Numba) -> Numba:
        if current_target().isa != "portable":
            return overloaded(b, "roundeven", row)
        size, large = overloaded(b, "fabs", row), constant(row.type, 2.0**23)
        whole = b.select(b.fcmp_ordered("<", size, large), b.fsub(b.fadd(size, large), large), size)
        return overloaded(b, "copysign", whole, row)

    return by_row((x,), each)


@routine
def floor(x: Vec) -> Vec:
    whole = rint(x)
    return where(whole > x, whole - 1, whole)


@primitive
def quotient(x: Numba, y: Numba) -> tuple[Numba, Emit]:
    """Of integers, toward zero. Dividing by zero gives 0, and the one quotient that is too large wraps around."""
    dtype = common(x, y).element
    if not dtype.is_integer:
        raise TypeError("needs integers")

    def each(b: Numba, top: Numba, bottom: Numba) -> Numba:
        zero, one = top.type(None), constant(top.type, 1)
        by_zero = b.icmp_signed("==", bottom, zero)
        if dtype is DType.U8:
            return b.select(by_zero, zero, b.udiv(top, b.select(by_zero, one, bottom)))
        traps = b.or_(by_zero, b.icmp_signed("==", bottom, constant(top.type, -1)))
        return b.select(traps, b.mul(top, bottom), b.sdiv(top, b.select(traps, one, bottom)))

    return by_row((x, y), each)


def _sine(b: Numba, row: Numba, phase: float) -> Numba:
    """sin(x + pi * phase), in doubles. Whole turns are dropped from each piece of x / pi, so no x is too large."""
    x = b.fpext(row, wide := ir.VectorType(ir.DoubleType(), row.type.count))

    def beyond(y: Numba, period: int) -> Numba:
        """y less the nearest multiple of the period."""
        large = constant(wide, period * 2.0**52)
        rounder = overloaded(b, "copysign", large, y)
        small = b.fcmp_ordered("<", overloaded(b, "fabs", y), large)
        return b.fsub(y, b.select(small, b.fsub(b.fadd(y, rounder), rounder), y))

    half_turns = constant(wide, phase)
    for piece in INVERSE_PI_PIECES:
        half_turns = b.fadd(half_turns, beyond(b.fmul(x, constant(wide, piece)), 2))
    r = beyond(half_turns, 1)
    odd = b.fcmp_ordered("!=", beyond(b.fsub(half_turns, r), 2), wide(None))
    square, series = b.fmul(r, r), wide(None)
    for coefficient in SINE_SERIES:
        series = b.fadd(b.fmul(series, square), constant(wide, coefficient))
    return b.fptrunc(b.fmul(series, b.select(odd, b.fneg(r), r)), row.type)


@primitive
def sin(x: Numba) -> tuple[Numba, Emit]:
    return by_row((x,), lambda b, row: _sine(b, row, 0.0))


@primitive
def cos(x: Numba) -> tuple[Numba, Emit]:
    return by_row((x,), lambda b, row: _sine(b, row, 0.5))
