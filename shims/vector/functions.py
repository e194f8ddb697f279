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
TANH_OVER = (1.3897724e-08, 2.0993904e-05, 0.0035187486, 0.1340047, 1.0)
TANH_UNDER = (7.996567e-07, 0.0003323655, 0.02596491, 0.4673379, 1.0)
ERF_OVER = (2.0664693e-06, 0.0002850625, 0.0037383635, 0.052668136, 0.18966724, 1.1283791)
ERF_UNDER = (3.8269995e-05, 0.0011573802, 0.014914312, 0.11381913, 0.501421, 1.0)
"""f(x) / x as a ratio of polynomials in x * x, fitted for the least relative error up to where f rounds to 1."""
ERFC_ROOT = (-0.0035738373, 0.017530801, 0.018915391, -0.2824355, 0.51139318)
"""The eighth root of 1 - erf(x), as a polynomial in x - 2, fitted from 2 to 4."""
ERFC_TAIL = (-0.05919714, 0.04841224, 0.09532618, -0.1030141, -0.1718662, 0.14574148, 0.55893916, 0.68716097, 0.5107914)
"""erfc(x) * exp(x * x) / t as a polynomial in t - 1/2, where t = 2 / (2 + x), fitted from 0 to 10.5."""


@routine
def total(x: Vec) -> Number:
    """The sum of one row."""
    return totals(x)[0]


@routine
def add_compensated(sums: Vec, lost: Vec, terms: Vec) -> tuple[Vec, Vec]:
    """A step of Kahan's summation: the new sums, and what their rounding lost, to go in with the next terms."""
    terms += lost
    new = sums + terms
    lost = terms - (new - sums)
    return new, where(lost - lost == 0, lost, 0)  # an infinite sum has lost nothing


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
    """Its fit has passed 1 by 10.5, so beyond that it is exactly 1."""
    x = clamp(x, -10.5, 10.5)
    return clamp(x * polynomial(x * x, TANH_OVER) / polynomial(x * x, TANH_UNDER), -1.0, 1.0)


@routine
def erf(x: Vec) -> Vec:
    """Beyond 2 it is 1 less a small tail, and so rounds well: GELU of a negative x is made of that tail alone."""
    size = absolute(x)
    root = polynomial(where(size > 4, 2, size - 2), ERFC_ROOT)
    square = root * root
    fourth = square * square
    far = 1 - fourth * fourth
    return where(size > 2, where(x < 0, -far, far), x * polynomial(x * x, ERF_OVER) / polynomial(x * x, ERF_UNDER))


@routine
def erfc(x: Vec) -> Vec:
    """1 - erf(x), with a small relative error however small it is. By 10.5 it has underflowed."""
    size = clamp(absolute(x), 0.0, 10.5)
    square = size * size
    high = reinterpret(reinterpret(size, I32) & -4096, F32)  # so few bits that its square is exact
    lost = (high * high - square) + (size - high) * (size + high)  # by rounding the square, which exp would magnify
    t = 2 / (2 + size)
    scale = t * polynomial(t - 0.5, ERFC_TAIL)
    tail = (scale - scale * lost) * exp(-square)
    return where(x < 0, 2 - tail, tail)
