"""Sums, products, concatenation and functions of one value."""

from collections.abc import Callable, Sequence

import numpy as np

from numerics import Array, DType, FixedPoint
from numerics.fixed_point import FRACTION_BITS, code_range
from registry.idioms.integer.codes import Codes, Grid, requantize, rescaled
from registry.idioms.shapes import axis_of
from registry.ir import Value
from registry.ops import Add, Concat, Gather, Sub, Table
from registry.ops.fixed_point import centred, integers


def add(a: Codes, b: Codes, to: Grid, unit: FixedPoint) -> Codes:
    return _combined(Add, a, b, to, unit)


def sub(a: Codes, b: Codes, to: Grid, unit: FixedPoint) -> Codes:
    return _combined(Sub, a, b, to, unit)


def _combined(op: Callable[[Value, Value], Value], a: Codes, b: Codes, to: Grid, unit: FixedPoint) -> Codes:
    """On a grid of i32 that is much finer than either operand's."""
    bytes_only = a.grid.dtype.itemsize == b.grid.dtype.itemsize == 1
    finer = 2**20 if bytes_only and unit.multiplier_bits == 32 else 2**12
    common = Grid(max(a.grid.scale, b.grid.scale) / finer, 0, DType.I32)
    return requantize(Codes(op(requantize(a, common, unit).value, requantize(b, common, unit).value), common), to, unit)


def mul(a: Codes, b: Codes, to: Grid, unit: FixedPoint) -> Codes:
    if a.grid.reach * b.grid.reach > 2**30:  # 16 bits each, with zero points
        b = requantize(b, Grid(b.grid.scale * b.grid.reach / 32767, 0, DType.I16), unit)
    return rescaled(a.steps() * b.steps(), a.grid.scale * b.grid.scale, to, unit)


def concat(pieces: Sequence[Codes], axis: int, to: Grid, unit: FixedPoint) -> Codes:
    values = tuple(requantize(piece, to, unit).value for piece in pieces)
    return Codes(Concat(values, axis_of(values[0], axis)), to)


def lookup(x: Codes, function: Callable[[Array], Array], to: Grid, unit: FixedPoint) -> Codes:
    """A function of the reals, by table. Of bytes it is correctly rounded.

    Of 16-bit codes it is interpolated between every 128th, so it is as close as the function is straight there.
    """

    def at(codes: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(function(x.grid.decode(codes)), np.float64)

    if x.grid.dtype is DType.I16:
        return _interpolated(x.value, at, to, unit)
    first, last = code_range(x.grid.dtype)
    entries = to.encode(at(np.arange(first, last + 1)))
    if to.dtype.itemsize > 1:
        return Codes(Gather(integers(entries, to.dtype), centred(x.value, first, DType.I32)), to)
    signed = _signed(to)
    table = integers(entries.astype(np.int32) + (signed.zero - to.zero), DType.I8)
    return requantize(Codes(Table(requantize(x, _signed(x.grid), unit).value, table), signed), to, unit)


def _signed(grid: Grid) -> Grid:
    return Grid(grid.scale, grid.zero - 128) if grid.dtype is DType.U8 else grid


def _interpolated(x: Value, at: Callable[[Array], Array], to: Grid, unit: FixedPoint) -> Codes:
    """The entries are as fine as 16 bits allow, and go a little past the grid's ends, so that its clamp is sharp.

    Where the function bends one way, they move by half of the chords' sag, which halves the largest error.
    """
    low, high = to.decode(to.limits)
    margin = (high - low) / 16
    codes = np.arange(-(2**15), 2**15 + 1, 2 ** (FRACTION_BITS - 1))
    halves = np.nan_to_num(at(codes)).clip(low - margin, high + margin)
    knots, middles = halves[::2], halves[1::2]
    sag = np.pad(middles - (knots[:-1] + knots[1:]) / 2, 1, "edge")
    before, after = sag[:-1], sag[1:]
    knots = knots + np.where(before * after > 0, np.where(abs(before) < abs(after), before, after), 0) / 2
    step = max(np.abs(knots).max(), np.abs(np.diff(knots)).max() * 1.001, to.scale) / 32767
    entries = Grid(float(step), 0, DType.I16).encode(knots)
    return rescaled(Table(x, integers(entries, DType.I16)), step / 2**FRACTION_BITS, to, unit)
