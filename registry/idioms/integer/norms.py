"""Softmax, layer norm and RMS norm in 32-bit integers.

Each row is first brought to the top of the range by a whole factor of its own, so that its sum keeps about 28 bits
whatever its length and its spread. The row is then divided by that sum, or its root, in long division.
"""

import math

import numpy as np

from numerics import Array, DType, FixedPoint
from numerics.fixed_point import FRACTION_BITS, code_range
from registry.idioms.integer.codes import Codes, Grid, Reals, derived, requantize, rescaled, rescaled_by_channel
from registry.idioms.integer.reductions import length
from registry.idioms.shapes import axis_of
from registry.ir import GraphError, Value
from registry.ops import Abs, Gather, Maximum, Minimum, Reduce, Table, Where
from registry.ops.elementwise import alike, cast
from registry.ops.fixed_point import integers

I32 = DType.I32
ONE = 2**30
"""The most that a term of a row may be."""
DIGIT = 2**10
"""The base of the long division. Its divisors are at most ONE / DIGIT."""
OCTAVE = 2**16
"""Steps of a score that halve its exponential."""
LONGEST_ROW = 2**20


def softmax(
    x: Codes, axis: int, to: Grid, unit: FixedPoint, keep: Value | None = None, mask: Codes | None = None
) -> Codes:
    """Of x + mask, over the places where `keep` is true. A row with none gives zeros.

    The mask has a grid of its own, and saturates at about 2,800 either way, so it may be as huge as it likes.
    """
    axis, by_table = axis_of(x.value, axis), mask is None and x.grid.dtype.itemsize == 1
    scores = cast(x.value, I32) if by_table else _in_octaves(x, axis, keep, unit)
    if mask is not None:
        scores += requantize(mask, Grid(math.log(2) / OCTAVE, 0, I32, -(2**28), 2**28), unit).value
    lowest = code_range(x.grid.dtype)[0] if by_table else -ONE
    scores = _kept(keep, scores, lowest)
    below = Reduce(scores, "max", axis) - scores
    if by_table:
        terms: Value = Gather(integers(np.rint(ONE * np.exp(-x.grid.scale * np.arange(256))), I32), below)
    else:
        terms = _power_of_two(Minimum(*alike(below, 31 * OCTAVE - 1)))
    terms = _kept(keep, terms, 0)

    terms = _nearest(terms, _headroom(terms, axis))
    divisor = Maximum(*alike((Reduce(terms, "sum", axis) + DIGIT // 2) / DIGIT, 1))
    digits = 2 if to.scale >= 2**-17 else 3
    return rescaled(_long_division(terms, divisor, digits), DIGIT**-digits, to, unit)


def layer_norm(x: Codes, gain: Reals | None, bias: Reals | None, eps: float, to: Grid, unit: FixedPoint) -> Codes:
    """Along the last axis. The mean is taken off exactly, as width * x - sum(x)."""
    axis, width, (low, high) = axis_of(x.value, -1), length(x.value, -1), code_range(x.grid.dtype)
    if width * (high - low) >= 2**31:
        raise GraphError(
            f"a layer norm of {x.grid.dtype} takes rows of up to {2**31 // (high - low + 1):,}, not {width:,}"
        )
    codes = cast(x.value, I32)
    centred = Codes(codes * width - Reduce(codes, "sum", axis), Grid(x.grid.scale / width, 0, I32))
    return _normalized(centred, width * (high - low), gain, bias, eps, to, unit)


def rms_norm(x: Codes, gain: Reals | None, eps: float, to: Grid, unit: FixedPoint) -> Codes:
    steps = Codes(x.steps(), Grid(x.grid.scale, 0, I32))
    return _normalized(steps, x.grid.reach, gain, None, eps, to, unit)


def _kept(keep: Value | None, x: Value, otherwise: int) -> Value:
    return x if keep is None else Where(keep, *alike(x, otherwise))


def _in_octaves(x: Codes, axis: int, keep: Value | None, unit: FixedPoint) -> Value:
    """Each score less the largest of its row, so that the error of the multiplier is least where it matters."""
    codes = _kept(keep, cast(x.value, I32), code_range(x.grid.dtype)[0])
    grid = Grid(math.log(2) / OCTAVE, 0, I32, -(2**27), 2**27)
    return rescaled(codes - Reduce(codes, "max", axis), x.grid.scale, grid, unit).value


def _power_of_two(below: Value) -> Value:
    """ONE * 2^(-below / OCTAVE): a table for the fraction of an octave, and a division for the whole ones."""
    octaves = below / OCTAVE
    fraction = cast(below - octaves * OCTAVE - OCTAVE // 2, DType.I16)
    entries = np.rint(2**16 * 2 ** -np.linspace(0, 1, 513)) - (2**16 - 2**14)
    mantissa = (Table(fraction, integers(entries, DType.I16)) + ((2**16 - 2**14) << FRACTION_BITS)) * 2**7
    return _nearest(mantissa, Gather(integers(2 ** np.arange(31), I32), octaves))


def _normalized(
    x: Codes, largest: int, gain: Reals | None, bias: Reals | None, eps: float, to: Grid, unit: FixedPoint
) -> Codes:
    """A unit vector times sqrt(width) and the gain, plus the bias, with 8 bits of fraction until the end."""
    width, fine = length(x.value, -1), Grid(to.scale / 2**8, 0, I32, -(2**29), 2**29)
    digits = 2 if 32 * math.sqrt(width) < to.scale * DIGIT**2 else 3
    vector, step = _unit_vector(x, largest, eps, digits, unit), math.sqrt(width) / DIGIT**digits
    y = rescaled_by_channel(vector, 1.0 if gain is None else gain, step, fine, unit).value
    if gain is not None:
        y *= derived(_signs, (width,), I32, gain)
    if bias is not None:
        y += derived(_fine_codes, (width,), I32, bias, fine.scale)
    return rescaled(y, fine.scale, to, unit)


def _unit_vector(x: Codes, largest: int, eps: float, digits: int, unit: FixedPoint) -> Value:
    """DIGIT^digits * x / sqrt(sum(x^2) + width * eps). No code is beyond `largest`. The eps is one more element."""
    axis, width = axis_of(x.value, -1), length(x.value, -1)
    extra = math.sqrt(width * eps) / x.grid.scale
    top = max(largest, extra)
    finer = 2.0 ** math.floor(math.log2(ONE / top if top > 2**26 else 2**26 / top))
    row = x.value * int(finer) if finer >= 1 else rescaled(x.value, finer, Grid(1, 0, I32), unit).value
    extra = max(1, round(extra * finer))

    peak = Maximum(*alike(Reduce(Abs(row), "max", axis), extra))
    factor = ONE / peak
    row = row * factor
    squares, extra_square = _square(row), _square(factor * extra)

    ratios = np.arange(width + width**2 // ONE + 4)
    root = Gather(integers(np.ceil(np.sqrt(ratios)), I32), _headroom(squares, axis, extra_square))
    square = root * root
    total = Reduce(_nearest(squares, square), "sum", axis) + extra_square / square
    return _long_division(row / root, _root(total, steps=3 + max(0, width.bit_length() - 14)), digits)


def _square(x: Value) -> Value:
    """x^2 / ONE, from its halves."""
    high = x / 2**15
    return high * high + high * (x - high * 2**15) / 2**14


def _root(x: Value, steps: int) -> Value:
    """32 * sqrt(x) for x of up to ONE, by Newton's method from above. The last step gives the five bits of fraction."""
    root = x / 2**16 + 2**14
    for _ in range(steps - 1):
        root = (root + x / root) / 2
    return root * 32 + (x - root * root) * 16 / root


def _signs(gain: Array) -> Array:
    """`derived` names a function by its module, which a ufunc lacks before NumPy 2.2."""
    return np.asarray(np.sign(gain))


def _fine_codes(reals: Array, scale: Array) -> Array:
    return Grid(float(scale), 0, I32, -(2**29), 2**29).encode(reals)


def _headroom(terms: Value, axis: int, extra: Value | None = None) -> Value:
    """For each row of terms up to ONE, a divisor that is just large enough for their sum to stay within ONE."""
    count = terms.type.capacity[axis] + 1
    if count > LONGEST_ROW:
        raise GraphError(f"in integers, a row is shorter than {LONGEST_ROW:,}, unlike those of {terms.type}")
    mean = Reduce(terms / count, "sum", axis) + count
    return (mean + extra / count if extra else mean) / (ONE // count) + 1


def _nearest(a: Value, b: Value) -> Value:
    """a / b rounded, for a >= 0."""
    return (a + b / 2) / b


def _long_division(a: Value, b: Value, digits: int) -> Value:
    """a * DIGIT^(digits - 1) / b, toward zero."""
    quotient = digit = a / b
    for _ in range(digits - 1):
        a = (a - digit * b) * DIGIT
        digit = a / b
        quotient = quotient * DIGIT + digit
    return quotient
