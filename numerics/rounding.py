"""Rounding to a float type in a chip's own way."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from numerics.contract import Arithmetic
from numerics.dtypes import ROUNDED_BY_ARITHMETIC, Array, DType
from numerics.floats import is_large


@dataclass(frozen=True)
class Rounding:
    """Only a finite value saturates: an infinity stays one, or becomes NaN in a type that has none."""

    dtype: DType
    toward_zero: bool = False
    saturate: bool = False
    flush_to_zero: bool = False

    @staticmethod
    def of(arithmetic: Arithmetic, dtype: DType) -> "Rounding":
        return Rounding(dtype, arithmetic.rounding == "toward_zero", arithmetic.saturate, arithmetic.flush_to_zero)

    @property
    def unit(self) -> float:
        """The largest relative error on a normal number."""
        return self.dtype.unit_roundoff * (2 if self.toward_zero else 1)

    @property
    def tiny(self) -> float:
        """The largest absolute error below the normal numbers."""
        return self.dtype.smallest_normal * (1 if self.flush_to_zero else 2 * self.dtype.unit_roundoff)

    @property
    def clamps(self) -> bool:
        """Whether overflow gives the largest finite value."""
        return self.saturate or self.toward_zero or not self.dtype.floats.nan

    def keeps(self, other: DType) -> bool:
        """Whether every value of the other type comes through unchanged."""
        return _keeps(self, other)

    def __call__(self, values: Array) -> Array:
        """The rounded values, in whichever NumPy type holds them with the least work."""
        values = np.asarray(values)
        if _keeps_numpy(self, values.dtype):
            return values
        if values.itemsize < 4:
            values = values.astype(np.float32)
        with np.errstate(all="ignore"):
            if self.dtype in ROUNDED_BY_ARITHMETIC or (self.dtype.itemsize == 2 and is_large(values)):
                rounded = self.dtype.floats.round(values, self.toward_zero, self.saturate).astype(
                    np.float32, copy=False
                )
            else:
                rounded = self._cast(values)
            if self.flush_to_zero:
                rounded = np.where(np.abs(rounded) < np.float64(self.dtype.smallest_normal), rounded * 0, rounded)
        return rounded

    def _cast(self, values: Array) -> Array:
        if self.clamps and self.dtype.largest < float(np.finfo(values.dtype).max):
            values = np.where(np.isinf(values), values, np.clip(values, -self.dtype.largest, self.dtype.largest))
        stored = values.astype(self.dtype.numpy)
        if self.toward_zero:
            # Sign and magnitude: one less, as an integer, is the next float toward zero.
            bits = stored.view(f"u{self.dtype.itemsize}")
            bits -= np.abs(stored.astype(np.float64)) > np.abs(values)
        return stored if self.dtype is DType.F64 else stored.astype(np.float32, copy=False)


@cache
def _keeps_numpy(to: Rounding, other: np.dtype[np.generic]) -> bool:
    return _keeps(to, DType.of(other))


@cache
def _keeps(to: Rounding, other: DType) -> bool:
    wide = to.dtype.unit_roundoff <= other.unit_roundoff and to.dtype.largest >= other.largest
    mine, theirs = to.dtype.floats, other.floats
    special = mine.infinity >= theirs.infinity and mine.signed >= theirs.signed
    return wide and special and to.tiny <= Rounding(other).tiny
