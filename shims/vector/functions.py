"""Functions of vectors, written in the vector layer itself. All pass NaN on."""

import math

from shims.vector.arithmetic import absolute, convert, fma, reinterpret, scaled, totals, where, zeros
from shims.vector.frontend import routine
from shims.vector.values import F32, I32, Number, Vec

ROUNDER = 1.5 * 2**23
"""Adding this to an f32 below 2**22 leaves the nearest integer, ties to even, in the low bits."""
ROUNDER_BITS = 0x4B400000
LOG2_E = 1 / math.log(2)
LN2_HIGH = 0.693359375
"""So few bits that its product with an exponent is exact."""
LN2_LOW = math.log(2) - LN2_HIGH

EXP_SERIES = tuple(1 / math.factorial(n) for n in reversed(range(8)))
ATANH_SERIES = tuple(2 / n for n in (9, 7, 5, 3, 1))
TANH_SERIES = (-1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)
ERF_SERIES = tuple((-1) ** n * 2 / math.sqrt(math.pi) / (math.factorial(n) * (2 * n + 1)) for n in reversed(range(8)))
ERFC_FIT = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
"""Abramowitz and Stegun, formula 7.1.26."""


@routine
def total(x: Vec) -> Number:
    """The sum of one row."""
    return totals(x)[0]


@routine
def filled(number: float) -> Vec:
    """One row of f32."""
    return number - zeros(F32)


@routine
def maximum(x: Vec, y: Vec) -> Vec:
    return where((x > y) | (x != x), x, y)


@routine
def minimum(x: Vec, y: Vec) -> Vec:
    return where((x < y) | (x != x), x, y)


@routine
def clamp(x: Vec, low: float, high: float) -> Vec:
    x = where(x < low, low, x)
    return where(x > high, high, x)


@routine
def nearest(x: Vec) -> Vec:
    """The nearest whole numbers, ties to even, for |x| below 2**22."""
    return (x + ROUNDER) - ROUNDER


@routine
def nearest_ints(x: Vec) -> Vec:
    """`nearest` as i32. NaN gives some integer."""
    return reinterpret(x + ROUNDER, I32) - ROUNDER_BITS


@routine
def polynomial(x: Vec, coefficients: tuple[float, ...]) -> Vec:
    """The highest power's coefficient comes first."""
    y = fma(x, coefficients[0], coefficients[1])
    for n in range(2, len(coefficients)):
        y = fma(y, x, coefficients[n])
    return y


@routine
def exp(x: Vec) -> Vec:
    """2**n * exp(r), with |r| at most ln(2) / 2. It overflows and underflows gradually."""
    x = clamp(x, -104.0, 89.0)
    n = fma(x, LOG2_E, ROUNDER) - ROUNDER
    return scaled(polynomial(fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x)), EXP_SERIES), n)


@routine
def log(x: Vec) -> Vec:
    """n * ln(2) + 2 * atanh((m - 1) / (m + 1)), with m between sqrt(1/2) and sqrt(2)."""
    tiny = x < 2.0**-126
    bits = reinterpret(where(tiny, x * 2.0**23, x), I32)
    power = (bits - 0x3F3504F3) >> 23
    m, n = reinterpret(bits - (power << 23), F32), convert(where(tiny, power - 23, power), F32)
    s = (m - 1) / (m + 1)
    y = fma(n, LN2_HIGH, fma(n, LN2_LOW, s * polynomial(s * s, ATANH_SERIES)))
    return where(x > 0, where(x == math.inf, x, y), where(x == 0, -math.inf, x * math.nan))


@routine
def sigmoid(x: Vec) -> Vec:
    e = exp(-absolute(x))
    return where(x >= 0, 1, e) / (e + 1)


@routine
def tanh(x: Vec) -> Vec:
    size = absolute(x)
    far = 1 - 2 / (exp(size * 2) + 1)
    return where(size < 0.375, x * polynomial(x * x, TANH_SERIES), where(x < 0, -far, far))


@routine
def erf(x: Vec) -> Vec:
    size = absolute(x)
    t = 1 / fma(size, 0.3275911, 1)
    far = 1 - t * polynomial(t, ERFC_FIT) * exp(-(x * x))
    return where(size < 0.75, x * polynomial(x * x, ERF_SERIES), where(x < 0, -far, far))
