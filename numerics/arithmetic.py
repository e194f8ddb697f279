"""Sums and functions as a chip computes them, going by its contract alone."""

import math

import numpy as np

from numerics.contract import Approximation
from numerics.dtypes import Array, DType
from numerics.loops import compiling, in_threads
from numerics.rounding import Rounding

RIPPLE = 4 * math.pi / math.log(2)
"""Two waves for each doubling of exp, as in the error of a cubic fitted to it."""

LONGEST_IN_A_ROW = 4096
"""Terms of an f32 sum. BLAS has so few accumulators that a longer one would drift further than a kernel's does."""

WIDE_ENOUGH = 16
"""Sums that must run side by side to fill the vector units."""


def dot(a: Array, b: Array, accumulator: Rounding) -> Array:
    """a[..., m, k] @ b[..., k, n].

    f32 and f64 sums run in the order that BLAS takes. An accumulator that is narrower, or rounds toward
    zero, takes the terms first to last and is rounded after each, as by a fused multiply-add.
    """
    if accumulator.dtype is not DType.F64 and (accumulator.dtype is not DType.F32 or accumulator.toward_zero):
        return _in_order(a, b, accumulator)
    left, right = (x.astype(accumulator.dtype.numpy, copy=False) for x in (a, b))
    if left.ndim == right.ndim == 2 and len(left) == 1 and right.flags.f_contiguous:
        product = np.vecdot(right.T, left)[None]  # BLAS would wake its threads, which is slow on busy cores
    else:
        product = left @ right
    if accumulator.saturate and not np.isfinite(product).all():
        product = a.astype(np.float64) @ b
    return accumulator(product)


def total(x: Array, axis: int, accumulator: Rounding) -> Array:
    """The sum along an axis, which is kept."""
    x = np.moveaxis(x, axis, -1)
    terms = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if x.shape[-1] > LONGEST_IN_A_ROW and accumulator == Rounding(DType.F32):
        sums: Array = np.ascontiguousarray(terms, np.float32).sum(1)  # in pairs
    else:
        sums = dot(terms, np.ones((x.shape[-1], 1), np.float32), accumulator)
    return np.moveaxis(sums.reshape(*x.shape[:-1], 1), -1, axis)


def approximate(exact: Array, x: Array, by: Approximation) -> Array:
    """A function's exact values at x, with an error that ripples between the stated limits and is zero at zero."""
    if not by.relative and not by.absolute:
        return exact
    ripple = np.sin(x.astype(np.float32) * RIPPLE)
    moved = exact + (by.relative * np.abs(exact) + by.absolute) * ripple
    return np.where(np.isfinite(moved), moved, exact)


def exponential(x: Array, sigmoid: bool, by: Approximation) -> Array:
    """exp or the sigmoid of f32 values, approximated and rounded to the nearest f32, in one compiled pass."""
    with compiling:
        from numerics import _elementwise

    out = np.empty(x.shape, np.float32)
    _elementwise.exponential(x.ravel(), out.reshape(-1), sigmoid, np.float32(RIPPLE), by.relative, by.absolute)
    return out


def _in_order(a: Array, b: Array, to: Rounding) -> Array:
    # The kernel runs a row of sums side by side. A weight lies transposed, so its product is best taken that way.
    if turned := a.shape[-2] >= min(b.shape[-1], WIDE_ENOUGH):
        a, b = b.swapaxes(-1, -2), a.swapaxes(-1, -2)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    out = np.empty((*batch, a.shape[-2], b.shape[-1]))
    for at in np.ndindex(batch):
        out[at] = _matrix_in_order(left[at], right[at], to)
    return out.swapaxes(-1, -2) if turned else out


def _matrix_in_order(a: Array, b: Array, to: Rounding) -> Array:
    with compiling:
        from numerics._sequential import accumulating

        accumulate = accumulating(to)
    left, right = np.array(a, np.float64, order="C"), np.array(b, np.float64, order="C")
    out = np.zeros((len(left), right.shape[1]))

    def work(first: int, last: int) -> None:
        accumulate(left[first:last], right, out[first:last])

    in_threads(work, len(out), out.size * len(right))
    return out
