"""TOSA's rescale, table and average, on vectors. Scaling is done in 64 bits, so it is exact."""

from typing import NamedTuple

from numerics.fixed_point import FRACTION_BITS, WIDE_BITS
from shims.chips.lane.cpu.kernels.strided import share
from shims.vector import (
    I32,
    I64,
    Ptr,
    Routine,
    Vec,
    convert,
    load,
    maximum,
    minimum,
    routine,
    store_some,
    view,
    where,
    zeros,
)

WIDEST = 2 ** (WIDE_BITS - 1)
FRACTIONS = 2**FRACTION_BITS


class Ends(NamedTuple):
    """Of a rescale: its zero points, and its lowest and highest result. They are not compiled in."""

    x_zero: int
    zero: int
    low: int
    high: int


class Axis(NamedTuple):
    """A window along one spatial axis."""

    places: int
    length: int
    taps: int
    stride: int
    gap: int
    before: int


@routine
def from_codes(x: Vec, ends: Ends) -> Vec:
    """Up to 32 bits, which lets the multiply after it be one of 32 by 32."""
    return convert(convert(x, I32) - ends.x_zero, I64)


@routine
def from_wide(x: Vec, ends: Ends) -> Vec:
    return minimum(maximum(x, -WIDEST), WIDEST - 1)


@routine
def round_once(x: Vec, multiplier: Vec, shift: Vec, ends: Ends) -> Vec:
    """Gives i64 between the ends."""
    return _shifted(x * convert(multiplier, I64), convert(shift, I64), ends)


@routine
def round_twice(x: Vec, multiplier: Vec, shift: Vec, ends: Ends) -> Vec:
    wide = convert(shift, I64)
    nudge = convert(wide > 31, I64) << 30
    return _shifted(x * convert(multiplier, I64) + where(x < 0, -nudge, nudge), wide, ends)


@routine
def _shifted(product: Vec, shift: Vec, ends: Ends) -> Vec:
    steps = (product + (1 << shift >> 1)) >> shift
    return minimum(maximum(steps, ends.low - ends.zero), ends.high - ends.zero) + ends.zero


@routine
def entry(table: Ptr, code: int) -> int:
    return int(table[code + 128])


@routine
def interpolated(table: Ptr, code: int) -> int:
    at = (code >> FRACTION_BITS) + 256
    return int(table[at] * FRACTIONS + (table[at + 1] - table[at]) * (code & FRACTIONS - 1))


@routine
def look_up_all(chunk: int, chunks: int, x: Ptr, count: int, table: Ptr, out: Ptr, read: Routine) -> None:
    first, stop = share(chunk, chunks, count)
    for at in range(first, stop):
        out[at] = read(table, x[at])


@routine
def taps_inside(place: int, axes: tuple[Axis, ...]) -> int:
    """How many of a window's taps lie on the image. `place` counts through the batch and every axis."""
    count = 1
    for number in range(len(axes) - 1, -1, -1):
        axis, inside = axes[number], 0
        start = place % axis.places * axis.stride - axis.before
        for tap in range(axis.taps):
            inside += 0 <= start + tap * axis.gap < axis.length
        count *= inside
        place //= axis.places
    return count


@routine
def finish_average(
    sums: Ptr,
    stride: int,
    arrays: tuple[Ptr, int, Ends, tuple[Axis, ...], Routine],
    row: int,
    rows: int,
    column: int,
    count: int,
) -> None:
    """An epilogue of `slide`: it divides as `numerics.fixed_point.reciprocal` says."""
    out, pitch, ends, axes, narrowed = arrays
    for r in range(rows):
        taps, bits = taps_inside(row + r, axes), 0
        while 1 << bits < taps:
            bits += 1
        product = convert(load(view(sums + r * stride, I32)), I64) * ((2**30 + 1 << bits) // taps)
        means = _shifted(product, zeros(I64) + (30 + bits), ends)
        store_some(out + (row + r) * pitch + column, narrowed(means), count)
