"""Narrow floats that share scales: how the scales follow from the values, and the elements from both."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numerics.dtypes import Array, DType
from numerics.floats import limits_of, power_below
from numerics.loops import compiling


class Scaled(NamedTuple):
    """A tensor taken apart. Its values are `elements * scales * tensor_scale`."""

    elements: Array
    scales: Array
    """They broadcast to the elements. A group that holds a NaN or an infinity has NaN for its scale."""
    tensor_scale: float = 1.0

    def values(self) -> Array:
        with np.errstate(all="ignore"):
            values = np.asarray(self.elements * self.scales)
            if self.tensor_scale != 1:
                values *= self.tensor_scale
        return values


@dataclass(frozen=True)
class ScaledFloats:
    """Elements of one type, in groups that each have a scale of another.

    A scale follows from the group's peak, its largest magnitude, and never falls as that rises. It is never zero.
    """

    element: DType
    scale: DType

    def carried(self, x: Array) -> Array:
        """In the type in which it is scaled. That is f32, unless the scales are powers of two, which lose nothing."""
        with np.errstate(over="ignore"):
            return np.asarray(x, np.float64 if self.scale is DType.E8M0 and x.dtype == np.float64 else np.float32)

    def tensor_scale(self, peaks: Array) -> float:
        """The f32 scale above e4m3 ones, which puts the largest of them at 448. Other scales have none, and it is 1."""
        if self.scale is not DType.E4M3:
            return 1.0
        peak = np.float32(peaks.max(initial=0, where=np.isfinite(peaks)))
        least = DType.F32.smallest_normal / self.scale.smallest_normal
        return max(float(peak / np.float32(self.element.largest * self.scale.largest)), least)

    def scales(self, peaks: Array, tensor_scale: float = 1.0) -> Array:
        """Each group's, from its peak."""
        with np.errstate(all="ignore"):
            if self.scale is DType.E8M0:
                scales = power_below(peaks) * 2.0**-self.element.floats.greatest_exponent
            else:
                scales = peaks / self.element.largest / tensor_scale
            scales = np.clip(scales, self.scale.smallest_normal, self.scale.largest)
            if self.scale is DType.E4M3:
                scales = self.scale.floats.round(np.asarray(scales))
        return np.where(np.isfinite(peaks), scales, np.nan)

    def elements(self, x: Array, scales: Array, tensor_scale: float = 1.0) -> Array:
        """The nearest, saturating. Two scales are applied as one reciprocal, as kernels do."""
        with np.errstate(all="ignore"):
            if self.scale is DType.E4M3:
                return self.nearest(x * (np.float32(1) / np.float32(tensor_scale) / scales))
            return self.nearest(x / scales)

    def read_back(self, groups: Array) -> Array:
        """The values that are read back from f32 [groups, values], in two compiled passes."""
        with compiling:
            from numerics import _elementwise

        groups = np.ascontiguousarray(groups)
        peaks, out = np.empty(len(groups), np.float32), np.empty_like(groups)
        _elementwise.peaks(groups.view(np.uint32), peaks.view(np.uint32))
        above = self.tensor_scale(peaks)
        scales, limits = self.scales(peaks, above), limits_of(self.element.floats)
        _elementwise.read_back(groups, out, scales, self.scale is DType.E4M3, np.float32(above), *limits)
        return out

    def nearest(self, x: Array) -> Array:
        largest = self.element.largest
        return self.element.floats.on_grid(np.atleast_1d(x).clip(-largest, largest)).reshape(x.shape)

    @property
    def clipping(self) -> float:
        """The largest share of a value that saturation may take, since a scale may be rounded down."""
        if self.scale is DType.E8M0:
            return 1 - self.element.largest / 2.0 ** (self.element.floats.greatest_exponent + 1)
        return self.scale.unit_roundoff

    @property
    def least_step(self) -> float:
        """Between subnormal elements."""
        return 2 * self.element.unit_roundoff * self.element.smallest_normal
