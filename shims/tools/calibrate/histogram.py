"""A histogram with logarithmic bins, and the ranges that are chosen from one."""

import numpy as np

from numerics import Array

OCTAVE = 128
BINS = 24 * OCTAVE
"""For each sign. A bin is the top 16 bits of an f32, so it is at most 0.8% wide."""
SHRINKS = np.exp2(-np.arange(8 * 24) / 24)
"""The shares of each extreme at which the search for the least error tries to clip."""


class Histogram:
    """The bins end at the largest magnitude so far, and the first takes all that is smaller.

    When that magnitude grows, the bins slide and none is split, so the order of the samples makes no difference.
    """

    def __init__(self) -> None:
        self._counts = np.zeros((2, BINS), np.int64)
        """By magnitude: of positive elements, then of negative ones."""
        self._first = 0
        """The bits of the first bin's magnitude."""

    def add(self, values: Array) -> None:
        """Finite f32 values."""
        counts = np.bincount(values.view(np.uint32) >> 16, minlength=1 << 16).reshape(2, -1)
        counts[:, self._first : self._first + BINS] += self._counts
        self._first = max(0, int(np.flatnonzero(counts.any(axis=0)).max(initial=0)) + 1 - BINS)
        self._counts[:] = counts[:, self._first : self._first + BINS]
        self._counts[:, 0] += counts[:, : self._first].sum(axis=1)

    def middle(self, share: float) -> tuple[float, float]:
        """The range that leaves out as many elements below it as above, and holds at least this share."""
        starts, stops, counts = self._bins()
        tail = (1 - share) / 2 * counts.sum()
        first, last = (np.searchsorted(np.cumsum(each), tail, side="right") for each in (counts, counts[::-1]))
        return float(starts[first]), float(stops[-1 - last])

    def least_error(self, least: float, greatest: float, bits: int) -> tuple[float, float]:
        """The range within these extremes whose codes have the least squared error.

        An element outside it is clipped. One within half a step of zero is lost whole, and any other is off by a
        twelfth of a step squared, on average.
        """
        starts, stops, counts = self._bins()
        centres = np.clip((starts + stops) / 2, least, greatest)
        moments = np.pad(np.cumsum([counts, counts * centres, counts * centres**2], axis=1), ((0, 0), (1, 0)))

        def between(start: Array | float, stop: Array | float) -> Array:
            """The count, the sum and the sum of squares of the elements there."""
            first, last = (np.searchsorted(centres, each) for each in np.broadcast_arrays(start, stop))
            return np.asarray(moments[:, last] - moments[:, first])

        def clipped(found: Array, edge: Array) -> Array:
            count, total, squares = found
            return np.asarray(squares - 2 * edge * total + edge**2 * count)

        low, high = np.unique(least * SHRINKS)[:, None], np.unique(greatest * SHRINKS)[None, :]
        step = (high - low) / ((1 << bits) - 1)
        lost, _, their_squares = between(np.maximum(-step / 2, low), np.minimum(step / 2, high))
        rounding = (between(low, high)[0] - lost) * step**2 / 12 + their_squares
        errors = rounding + clipped(between(-np.inf, low), low) + clipped(between(high, np.inf), high)
        row, column = np.unravel_index(np.argmin(errors), errors.shape)
        return float(low[row, 0]), float(high[0, column])

    def _bins(self) -> tuple[Array, Array, Array]:
        """Where each starts and stops, and its count, from the most negative up. The two at zero are taken for it."""
        edges = (np.arange(self._first, self._first + BINS + 1, dtype=np.uint32) << 16).view(np.float32).astype(float)
        inner, outer = np.r_[0, edges[1:-1]], np.r_[0, edges[2:]]
        positive, negative = self._counts
        return np.r_[-outer[::-1], inner], np.r_[-inner[::-1], outer], np.r_[negative[::-1], positive]
