"""Rounding, division, powers and shifts."""

import math
from itertools import product

import numpy as np

from numerics import DType
from registry.idioms.constants import constant, full, known
from registry.idioms.logic import (
    Operand,
    clamp,
    equal,
    greater,
    greater_equal,
    isfinite,
    isinf,
    less,
    minimum,
    not_equal,
    signbit,
    where,
    xor,
)
from registry.idioms.shapes import dims, expand
from registry.ir import GraphError, Value
from registry.ops import Abs, And, Either, Exp, Floor, Gather, Log, Not, Or, Round, Sqrt
from registry.ops.elementwise import alike, cast

MOST_MULTIPLIED = 64
"""A float to a constant whole power up to this is a run of products."""


def widened(x: Value) -> Value:
    """Floats narrower than f32 as f32, for an idiom of several steps that should round once."""
    return cast(x, DType.F32) if x.type.dtype.is_float and x.type.dtype.itemsize < 4 else x


def sign(x: Value) -> Value:
    """NaN for NaN."""
    return where(greater(x, 0), 1, x if x.type.dtype in (DType.U8, DType.BOOL) else where(less(x, 0), -1, x))


def floor(x: Value) -> Value:
    return Floor(x) if x.type.dtype.is_float else x


def ceil(x: Value) -> Value:
    return -Floor(-x) if x.type.dtype.is_float else x


def trunc(x: Value) -> Value:
    return where(less(x, 0), ceil(x), floor(x)) if x.type.dtype.is_float else x


def rint(x: Value) -> Value:
    """Ties go to the even neighbour."""
    return Round(x) if x.type.dtype.is_float else x


def reciprocal(x: Value) -> Value:
    return 1 / x


def rsqrt(x: Value) -> Value:
    return 1 / Sqrt(x)


def trunc_divide(a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    return trunc(a / b)


def fmod(a: Operand, b: Operand) -> Value:
    """The remainder with the sign of `a`. For floats it is exact."""
    a, b = alike(a, b)
    if not a.type.dtype.is_float:
        return where(equal(b, 0), 0, a - a / b * b)
    dtype, least = a.type.dtype, a.type.dtype.smallest_normal * (2 * a.type.dtype.unit_roundoff)
    if (divisors := known(b)) is not None:
        least = max(least, np.abs(divisors).min(initial=1, where=~np.isnan(divisors)))
    return _remainder(a, b, math.log2(dtype.largest) - math.log2(least))


def _remainder(a: Value, b: Value, quotient_bits: float) -> Value:
    """By long division, as many bits at a time as a float holds. NaN if the quotient has more than so many."""
    top, bottom = Abs(widened(a)), Abs(widened(b))
    bits = 51 if top.type.dtype is DType.F64 else 22
    multiples: list[Value] = [bottom]
    for _ in range(int(quotient_bits // bits)):
        multiples.append(multiples[-1] * 2.0**bits)
    rest: Value = top
    for multiple in reversed(multiples):
        rest = _reduced(rest, multiple)
    rest = where(less(top, multiples[-1] * 2.0**bits), rest, math.nan)
    return where(less(top, bottom), a, cast(where(signbit(a), -rest, rest), a.type.dtype))


def _reduced(top: Value, bottom: Value) -> Value:
    """The remainder of positive floats, exact if their type holds the whole quotient."""
    dtype = top.type.dtype
    unit = where(less(bottom, math.sqrt(dtype.largest)), full((), 1, dtype), 2.0**-32)  # so that nothing overflows
    rest, divisor = top * unit, bottom * unit
    for times, piece in product(_halves(Floor(rest / divisor)), _halves(divisor)):
        rest -= times * piece
    rest = clamp(where(less(rest, 0), rest + divisor, rest), 0, divisor)  # the quotient may have been rounded up
    return where(less(top, bottom), top, rest / unit)


def _halves(x: Value) -> tuple[Value, Value]:
    """Two that add up to it, with half its digits each, so that a product of two such is exact."""
    spread = x * (2**27 + 1 if x.type.dtype is DType.F64 else 2**12 + 1)
    high = spread - (spread - x)
    return high, x - high


def _wrong_side(rest: Value, b: Value) -> Value:
    return And(not_equal(rest, 0), xor(less(rest, 0), less(b, 0)))


def mod(a: Operand, b: Operand) -> Value:
    """The remainder with the sign of `b`."""
    a, b = alike(a, b)
    rest = fmod(a, b)
    return where(_wrong_side(rest, b), rest + b, rest)


def floor_divide(a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    dtype = a.type.dtype
    rest = _remainder(a, b, 64 if dtype is DType.F64 else 32) if dtype.is_float else fmod(a, b)  # the rest rounds away
    over = cast(_wrong_side(rest, b), dtype)
    if not dtype.is_float:
        return a / b - over
    no_remainder = Or(equal(b, 0), And(not_equal(rest, rest), isfinite(a)))
    return where(no_remainder, a / b, cast(Round((widened(a) - widened(rest)) / widened(b)), dtype) - over)


def power(x: Value, exponent: Operand) -> Value:
    """In the dtype of `x`, whatever that of the exponent."""
    dtype = x.type.dtype
    wide = widened(x) if dtype.is_float else cast(x, DType.F32)
    if isinstance(exponent, Value):
        number = None if (values := known(exponent, most=1)) is None or values.size != 1 else values.item()
    else:
        number, exponent = exponent, constant(exponent, DType.I64 if isinstance(exponent, int) else wide.type.dtype)
    if number is not None and (found := _constant_power(widened(x), number)):
        return expand(cast(found, dtype), dims(exponent))
    if not dtype.is_float and not exponent.type.dtype.is_float:
        return _integer_power(x, cast(exponent, DType.I64))
    real = cast(exponent, wide.type.dtype)
    if dtype.is_float:
        return cast(_float_power(wide, real), dtype)
    near = snapped(_float_power(wide, real), 32)  # so that 16 ** 0.25 is not cut down to 1
    inexact = cast(Either(where(equal(real, 0.5), Sqrt(wide), near), near, "a large root may be rounded up"), dtype)
    return where(equal(Floor(real), real), _integer_power(x, cast(exponent, DType.I64)), inexact)


def snapped(x: Value, roundings: int) -> Value:
    """The nearest whole number, where it is no more than so many roundings away."""
    return where(less(Abs(Round(x) - x), Abs(x) * (roundings * x.type.dtype.unit_roundoff)), Round(x), x)


def _constant_power(x: Value, exponent: float) -> Value | None:
    floats = x.type.dtype.is_float
    if exponent == 0:
        return full(dims(x), 1, x.type.dtype)
    if floats and exponent in (0.5, -0.5):
        return Sqrt(x) if exponent > 0 else rsqrt(x)
    if floats and exponent in (-1, -2):
        return 1 / (x if exponent == -1 else x * x)
    if floats and math.isfinite(exponent) and exponent != int(exponent):
        return Exp(Log(where(equal(x, -math.inf), math.inf, x)) * exponent)
    if not 0 < exponent <= (MOST_MULTIPLIED if floats else 2**63) or exponent != int(exponent):
        return None
    result = x
    for bit in f"{int(exponent):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result


def _integer_power(x: Value, exponent: Value) -> Value:
    """Any result that fits its type has an exponent below 64, or a base of -1, 0 or 1. Bytes repeat after 64."""
    size = Abs(exponent)
    result = by_squaring(x, minimum(size, And(*alike(size, 63)) + 64), 7)
    return where(And(less(exponent, 0), not_equal(Abs(x), 1)), 0, result)


def by_squaring(x: Value, exponent: Value, bits: int) -> Value:
    """For a whole exponent from 0 up to 2 ** bits."""
    squares = [x]
    while len(squares) < bits:
        squares.append(squares[-1] * squares[-1])
    result = full((), 1, x.type.dtype)
    for bit in reversed(range(bits)):
        unset = less(exponent, 1 << bit)
        result, exponent = where(unset, result, result * squares[bit]), where(unset, exponent, exponent - (1 << bit))
    return result


def _float_power(x: Value, exponent: Value) -> Value:
    """The whole part of a small exponent multiplies, so that 2 ** 3 is just 8, and the logarithm errs less."""
    times = where(less(Abs(exponent), 32), trunc(exponent), 0)
    multiplied = by_squaring(Abs(x), Abs(times), 5)
    overflows = And(less(times, 0), equal(multiplied, math.inf))  # where its reciprocal may be a subnormal
    rest, multiplied = where(overflows, exponent, exponent - times), where(overflows, 1, multiplied)
    is_one = Or(Or(equal(rest, 0), equal(x, 1)), And(equal(x, -1), isinf(exponent)))
    grown = Exp(where(is_one, 0, rest * Log(Abs(x))))
    size = where(less(times, 0), grown / multiplied, grown * multiplied)
    whole = equal(Floor(exponent), exponent)
    odd = And(whole, not_equal(Floor(exponent * 0.5) * 2, exponent))
    undefined = And(And(less(x, 0), isfinite(x)), Not(whole))
    return where(undefined, math.nan, where(And(signbit(x), odd), -size, size))


def shift_left(a: Operand, b: Operand) -> Value:
    """A count that is negative, or the type's width or more, shifts everything out."""
    a, b = alike(a, b)
    bits = 8 * a.type.dtype.itemsize
    return where(_within(b, bits), a * _two_to(b, bits), 0)


def shift_right(a: Operand, b: Operand) -> Value:
    """The sign is shifted in."""
    a, b = alike(a, b)
    bits = 8 * a.type.dtype.itemsize - (a.type.dtype is not DType.U8)
    return where(_within(b, bits), floor_divide(a, _two_to(b, bits)), -cast(less(a, 0), a.type.dtype))


def _within(x: Value, stop: int) -> Value:
    return And(greater_equal(x, 0), less(x, stop))


def _two_to(count: Value, bits: int) -> Value:
    if not count.type.dtype.is_integer:
        raise GraphError(f"a shift takes integers, not {count.type}")
    return Gather(constant(1 << np.arange(bits, dtype=np.uint64), count.type.dtype), clamp(count, 0, bits - 1))
