"""What one value has held, in a fixed amount of memory."""

import math
from typing import Literal, TypeAlias

import numpy as np

from numerics import Array
from shims.tools.calibrate.histogram import Histogram
from shims.tools.calibrate.masks import FILL

Method: TypeAlias = Literal["minmax", "percentile", "mse"]

HUGE = 5e8
"""In any value, an element beyond this is a mask, provided that the others are a hundred times smaller."""


class Observer:
    """NaN, infinities and masks are left out. With `masks`, so is whatever lies below `FILL`."""

    def __init__(self, masks: bool, histogram: bool) -> None:
        self._masks = masks
        self._histogram = Histogram() if histogram else None
        self._ordinary, self._huge = _Extremes(), _Extremes()
        self._left_out = False

    def add(self, array: Array) -> None:
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(array, np.float32).ravel()
        least, greatest = values.min(initial=np.inf), values.max(initial=-np.inf)
        if not (least > (FILL if self._masks else -HUGE) and greatest < HUGE):
            kept = np.isfinite(values) & (values > (FILL if self._masks else -np.inf))
            ordinary = np.abs(values) < HUGE
            self._left_out |= not kept.all()
            self._huge.add(values[kept & ~ordinary])
            values = values[kept & ordinary]
        self._ordinary.add(values)
        if self._histogram:
            self._histogram.add(values)

    @property
    def masked(self) -> bool:
        return self._left_out or (bool(self._huge) and not self._is_huge_itself)

    @property
    def seen(self) -> tuple[float, float]:
        """The least and the greatest element; zeros if there was none."""
        found = [each for each in (self._ordinary, self._is_huge_itself and self._huge) if each]
        return min((each.least for each in found), default=0), max((each.greatest for each in found), default=0)

    def range(self, method: Method, percentile: float, bits: int) -> tuple[float, float]:
        """It includes zero. A method that would keep nothing but zero keeps everything."""
        low, high = whole = min(self.seen[0], 0), max(self.seen[1], 0)
        if self._histogram is None or self._is_huge_itself or low == high:
            return whole
        if method == "percentile":
            low, high = np.clip(self._histogram.middle(percentile / 100), low, high)
        else:
            low, high = self._histogram.least_error(low, high, bits)
        low, high = min(low, 0), max(high, 0)
        return (low, high) if low < high else whole

    @property
    def _is_huge_itself(self) -> bool:
        """Whether its huge elements are ordinary for it, as timestamps are."""
        return bool(self._huge) and (not self._ordinary or self._ordinary.magnitude > HUGE / 100)


class _Extremes:
    """False until it has seen an element."""

    def __init__(self) -> None:
        self.least, self.greatest = math.inf, -math.inf

    def add(self, values: Array) -> None:
        self.least = float(values.min(initial=self.least))
        self.greatest = float(values.max(initial=self.greatest))

    @property
    def magnitude(self) -> float:
        return max(-self.least, self.greatest)

    def __bool__(self) -> bool:
        return self.least <= self.greatest
