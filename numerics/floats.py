"""The grid of values that a float type holds, and rounding to it in a few passes over whole arrays."""

from dataclasses import dataclass
from math import frexp
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numerics.loops import compiling


@dataclass(frozen=True)
class Floats:
    """The values of one float type."""

    fraction_bits: int
    least_exponent: int
    """That of the smallest normal number."""
    largest: float
    infinity: bool = True
    nan: bool = True
    negative_zero: bool = True
    signed: bool = True
    """The one unsigned type, e8m0, has no zero either."""

    @property
    def greatest_exponent(self) -> int:
        return frexp(self.largest)[1] - 1

    def round(self, x: NDArray[Any], toward_zero: bool = False, saturate: bool = False) -> NDArray[Any]:
        """An f32 or f64 array, rounded once and still in its own type. NaN and infinity never become numbers."""
        if is_large(x) and self.signed and not toward_zero and (fast := self._to_nearest(x)) is not None:
            return fast
        shape, x = x.shape, np.atleast_1d(x)
        with np.errstate(all="ignore"):
            rounded = self.on_grid(x, toward_zero) if self.signed else self._powers(x, toward_zero)
            if not self.negative_zero:
                rounded += 0.0
            if rounded.size and not -self.largest <= rounded.min() <= rounded.max() <= self.largest:
                rounded = np.where(np.abs(rounded) <= self.largest, rounded, self._beyond(x, saturate or toward_zero))
        return rounded.reshape(shape)

    def on_grid(self, x: NDArray[Any], toward_zero: bool = False) -> NDArray[Any]:
        """As `round`, as if the exponent had no upper limit. An infinity becomes NaN."""
        step = power_below(x)
        np.maximum(step, 2.0**self.least_exponent, out=step)
        step *= 2.0**-self.fraction_bits
        steps: NDArray[Any] = x / step
        (np.trunc if toward_zero else np.rint)(steps, out=steps)
        steps *= step
        return steps

    def _to_nearest(self, x: NDArray[Any]) -> NDArray[Any] | None:
        """In one compiled pass, unless a value is too large or not finite."""
        with compiling:
            from numerics._elementwise import to_nearest

        out = np.empty(x.shape, np.float32)
        if not to_nearest(x.ravel(), out.reshape(-1), *limits_of(self)):
            return None
        return out if self.negative_zero else out + np.float32(0)

    def _powers(self, x: NDArray[Any], toward_zero: bool) -> NDArray[Any]:
        """Powers of two. A tie goes to the even code, which is an odd exponent."""
        fraction, exponent = np.frexp(np.maximum(x, 2.0**self.least_exponent))
        up = (fraction > 0.75) | ((fraction == 0.75) & (exponent % 2 == 1))
        power = np.ldexp(x.dtype.type(0.5), exponent + (up & (not toward_zero)))
        return np.where((x >= 0) & (x < np.inf), power, np.nan)

    def _beyond(self, x: NDArray[Any], saturate: bool) -> NDArray[Any]:
        """What becomes of values that are too large, or not finite."""
        endless: NDArray[Any] = np.copysign(x * (np.inf if self.infinity else np.nan), x)
        if self.nan and not saturate:
            return endless
        clamped = np.isfinite(x) & (self.signed | (x >= 0))
        return np.where(clamped, np.copysign(self.largest, x), endless)


def limits_of(floats: Floats) -> tuple[np.float32, np.float32, np.float32]:
    """As the compiled loops take a type: its spacing at 1, its smallest normal number and its largest."""
    return np.float32(2.0**-floats.fraction_bits), np.float32(2.0**floats.least_exponent), np.float32(floats.largest)


def is_large(x: NDArray[Any]) -> bool:
    """Whether this is an f32 array that repays loading numba for a compiled loop."""
    return x.size >= 1 << 15 and x.dtype == np.float32


def power_below(x: NDArray[Any]) -> NDArray[Any]:
    """2 ** floor(log2 |x|) of f32 or f64 values: zero for a subnormal, and infinity for an infinity or NaN."""
    bits = f"u{x.itemsize}"
    exponent: NDArray[Any] = x.view(bits) & np.array(np.inf, x.dtype).view(bits)
    return exponent.view(x.dtype)
