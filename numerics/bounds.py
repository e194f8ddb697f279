"""Running error analysis: exact values, each with how far a chip's may lie from it.

Call these under `np.errstate(all="ignore")`: infinities and NaN are part of the arithmetic.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from numerics.contract import Approximation
from numerics.dtypes import Array, DType
from numerics.quant import QuantFormat
from numerics.rounding import Rounding
from numerics.scaled import ScaledFloats
from numerics.sparsity import rivals

OWN = 2 * DType.F64.unit_roundoff
"""Charged beside each of a chip's roundings, since the exact values are themselves computed in float64."""

DEVIATIONS = 6
"""How many standard deviations a random error is allowed."""
MOST_INDEPENDENT = 36
"""Elements may share their roundings in ways that are not modelled, so no more than this many count as independent."""


class Likely(NamedTuple):
    """What a long sum leaves of a radius if its roundings add up as they really do, and not in the worst way."""

    excess: Array
    """The radius without this covers all but a random error."""
    deviation: Array
    """That error's standard deviation, at most."""


@dataclass(frozen=True)
class Ball:
    """The chip's value lies within `radius` of `value`, or is not finite where it `overflows`.

    An infinite radius allows anything. Around a value that is not finite, any other radius means that
    the chip's is not finite either. `radius` and `overflows` broadcast to `value`.
    """

    value: Array
    radius: Array = field(default_factory=lambda: np.zeros(()))
    overflows: Array = field(default_factory=lambda: np.zeros((), bool))
    held: DType | None = None
    """A type to which the chip's values have been rounded already."""
    likely: Likely | None = None

    @staticmethod
    def of(array: Array) -> "Ball":
        """Values that the chip holds exactly."""
        dtype = DType.of(array.dtype)
        return Ball(array, held=dtype if dtype.is_float else None)

    @staticmethod
    def around(value: Array, radius: Array | float) -> "Ball":
        """With a radius that was worked out heedless of infinities and NaN."""
        return Ball(value, np.where(np.isfinite(value), np.where(np.isnan(radius), np.inf, radius), 0))

    @property
    def reach(self) -> Array:
        """The radius that a later step must assume."""
        return np.where(self.overflows, np.inf, self.radius) if self.overflows.any() else self.radius

    @property
    def reaches(self) -> Array:
        """`reach` for each element."""
        return np.broadcast_to(self.reach, self.value.shape)

    @property
    def size(self) -> Array:
        """The largest magnitude that the chip may hold."""
        return np.asarray(np.abs(self.value) + self.reach)

    def within(self, deviations: float) -> "Ball":
        """With the radius that is left if random errors keep within so many standard deviations."""
        if self.likely is None:
            return self
        if deviations == math.inf:
            return replace(self, likely=None)
        saved = np.fmax(self.likely.excess - deviations * self.likely.deviation, 0)
        return replace(self, radius=np.fmin(self.radius, np.maximum(self.radius - saved, 0)), likely=None)

    def tightened(self, excess: Array, deviation: Array) -> "Ball":
        """With figures that were worked out heedless of infinities and NaN."""
        excess = np.where(np.isfinite(excess + deviation + self.radius), np.maximum(excess, 0), 0)
        return replace(self, likely=Likely(excess, np.where(excess > 0, deviation, 0)))

    def times(self, factor: float) -> "Ball":
        """With every error so many times as large."""
        likely = self.likely and Likely(self.likely.excess * factor, self.likely.deviation * factor)
        return replace(self, radius=self.radius * factor, likely=likely)

    def widened(self, extra: Array | float) -> "Ball":
        return replace(self, radius=self.radius + Ball.around(self.value, extra).radius)

    def freed(self, where: Array) -> "Ball":
        """Allowing anything in some places."""
        return replace(self, radius=np.where(where, np.inf, self.radius)) if where.any() else self

    def overflowing(self, where: Array) -> "Ball":
        """Allowing NaN and either infinity in some places."""
        return replace(self, overflows=self.overflows | where) if where.any() else self


def independent(values: Array) -> int:
    """How many count as having errors of their own. Those that are equal are likely to have been rounded alike."""
    return min(MOST_INDEPENDENT, len(np.unique(values.flat[:: 1 + values.size // 4096])))


def growth(to: Rounding, steps: int, terms: int = 0) -> float:
    """The relative error of `steps` roundings in a row, and then of a sum of `terms` in any order."""
    unit = to.unit + OWN
    return math.expm1(steps * math.log1p(unit) + math.log1p(terms * unit))


def rounded(x: Ball, to: Rounding, steps: int = 1) -> Ball:
    """The outcome of arithmetic, rounded `steps` times."""
    size = np.abs(x.value) + x.radius
    return _capped(x.widened(growth(to, steps) * size + np.minimum(size, steps * to.tiny)), size, to)


def stored(x: Ball, to: Rounding) -> Ball:
    """Values converted to a type. Those that it holds exactly lose nothing."""
    if x.held is not None and to.keeps(x.held):
        return x
    if not (exact := x.radius == 0).any():
        return rounded(x, to)
    if (same := exact & (to(x.value) == x.value)).all():
        return x
    moved = rounded(x, to)
    return replace(moved, radius=np.where(same, 0, moved.radius))


def summed(x: Ball, magnitude: Array, to: Rounding, terms: int, steps: int, underflows: float) -> Ball:
    """A sum of terms whose magnitudes add up to `magnitude`, each rounded `steps` times before or after.

    It holds for any order, with or without fused multiply-adds.
    """
    error = growth(to, steps, terms) * magnitude
    return _capped(x.widened(error + np.minimum(magnitude, underflows * to.tiny)), magnitude + error, to)


def _capped(x: Ball, peak: Array, to: Rounding) -> Ball:
    """Where something as large as `peak` was on the way, it may have overflowed."""
    over = (peak > to.dtype.largest) & np.isfinite(x.value)
    if over.any() and to.clamps:
        x = x.widened(np.where(over, peak - to.dtype.largest, 0))
    if not to.saturate and to.dtype.floats.nan:
        x = x.overflowing(over)
    if not to.dtype.floats.infinity:  # it gives NaN instead
        x = x.overflowing(np.isinf(x.value))
    return replace(x, held=to.dtype)


def monotone(value: Array, function: Callable[..., Array], *operands: Ball) -> Ball:
    """`value` is a function of the operands that never falls as one of them rises."""
    if not any(x.reach.any() for x in operands):
        return Ball(value)
    reaches = [np.where(x.reach > 0, x.reach + OWN * np.abs(x.value), 0) for x in operands]
    low, high = (function(*(x.value + way * r for x, r in zip(operands, reaches, strict=True))) for way in (-1, 1))
    return Ball.around(value, np.maximum(value - np.asarray(low, np.float64), np.asarray(high, np.float64) - value))


def approximated(x: Ball, by: Approximation) -> Ball:
    """The outcome of a function that has a stated error. float64's own functions are good to a few units."""
    return x.widened((by.relative + 4 * OWN) * x.size + by.absolute)


def largest_code(format: QuantFormat | None) -> int:
    """By how much an underflow in a scale is magnified in the value."""
    if format is None or format.scale_by is None:
        return 1
    return math.ceil(format.element.largest) if format.element else format.top * format.refinement


def pruned(x: Ball, format: QuantFormat) -> Ball:
    """What is left of x by the format's sparsity. Where magnitudes may be equal, the chip may keep either value."""
    if format.sparsity is None:
        return x
    kept, among = format.sparsity
    lost = ~np.isfinite(x.value)  # a chip must keep one of these
    least = np.where(np.isinf(x.reach), 0, np.where(lost, np.inf, np.maximum(np.abs(x.value) - x.reach, 0)))
    most = np.where(lost, np.inf, x.size)
    stays = rivals(np.nextafter(least, -1), most, among) < kept
    goes = rivals(most, least, among) >= kept
    radius = np.where(stays, x.reach, np.where(goes, 0, most))
    return Ball(format.pruned(x.value), radius, held=x.held)


def quantized(value: Array, x: Ball, format: QuantFormat, to: Rounding) -> Ball:
    """`value` is the exact x in a scaled format; the chip's codes are worked out from its own x, rounding as `to`.

    A code may differ only where x lies near enough to a tie, and the scale moves with the largest in its group.
    """
    if format.floats is not None:
        return _as_elements(value, x, format, format.floats, to)
    scale, shift = _scale(x, format, to)
    slip = growth(_with_scales(to), 4)

    def in_steps(y: Array, reach: Array, way: int) -> Array:
        """The least or the greatest that y / scale may be."""
        edge = y + way * (reach + slip * np.abs(y))
        return np.where(edge == 0, 0, edge / np.where(way * edge > 0, np.maximum(scale - shift, 0), scale + shift))

    def code(way: int) -> Array:
        first: Array | int = -format.top
        if format.zero_point:
            lowest = -format.top * format.scales(np.minimum(x.value, 0))
            first = np.rint(in_steps(lowest, format.top * shift, way))
        last = first + format.top if format.zero_point else format.top
        return np.asarray(np.rint(np.clip(in_steps(x.value, x.reach, way), first, last) * format.refinement))

    step, step_shift = scale / format.refinement, shift / format.refinement
    own = np.rint(value / np.where(step == 0, 1, step))
    by_codes = np.maximum(code(1) - own, own - code(-1)) * (step + step_shift) + np.abs(own) * step_shift
    ball = Ball.around(value, np.fmin(by_codes, np.abs(value - x.value) + coded(x, format, to).radius))
    if np.isfinite(value).all():
        return ball
    # A group of finite values is NaN if its exact scale overflows f32, which the chip's need not.
    return ball.freed(np.isnan(value) & (format.scales(~np.isfinite(x.value) * 1.0) == 0))


def coded(x: Ball, format: QuantFormat, to: Rounding) -> Ball:
    """The exact x, with a radius that covers whatever the chip reads back from this dense format."""
    if format.cast is not None:
        return stored(x, replace(to, dtype=format.cast))
    if format.floats is not None:
        return _near_elements(x, _scale_range(x, format, format.floats, to), format.floats, to)
    scale, shift = _scale(x, format, to)
    underflow = np.where(shift > 0, largest_code(format) * _with_scales(to).tiny, 0)
    error = half_step(format) * (scale + shift) + growth(_with_scales(to), 4) * format.top * (scale + shift)
    return Ball.around(x.value, x.reach + error + underflow)


def half_step(format: QuantFormat) -> float:
    """The error of the nearest code, in scales. A zero point is one whole code, and clips by up to half of one."""
    return 0.5 if format.zero_point else 0.5 / format.refinement


def _scale(x: Ball, format: QuantFormat, to: Rounding) -> tuple[Array, Array]:
    """Each value's exact scale, and how far the chip's may lie from it."""
    to, scale = _with_scales(to), format.scales(x.value)
    carried = format.scales(x.reaches) * (2 if format.zero_point else 1)
    nonzero = format.scales((x.size > 0).astype(np.float64)) > 0
    return scale, carried + growth(to, 4) * (scale + carried) + nonzero * (2 * format.refinement * to.tiny)


def _with_scales(to: Rounding) -> Rounding:
    """Scales are f32, however wide the arithmetic."""
    return replace(to, dtype=DType.F32) if to.dtype is DType.F64 else to


def weight_error(weights: Array, peak: Array, format: QuantFormat, to: Rounding) -> Array:
    """The error of positive values in a scaled format, in groups whose largest is at most `peak`, but for underflow."""
    if (floats := format.floats) is None:
        return peak * (half_step(format) / format.top + growth(to, 6))
    largest_scale = peak * 2.0**-floats.element.floats.greatest_exponent
    share = max(floats.element.unit_roundoff, floats.clipping) + growth(to, 6)
    return np.asarray(share * weights + floats.least_step * largest_scale / 2)


def _slip(floats: ScaledFloats, to: Rounding) -> float:
    """The relative error of working out a scale, or of applying one. It is done in f32, and a power of two is exact."""
    return 0 if floats.scale is DType.E8M0 else growth(replace(to, dtype=DType.F32), 4)


def _scale_range(x: Ball, format: QuantFormat, floats: ScaledFloats, to: Rounding) -> tuple[Array, Array]:
    """The least and the greatest that the chip's scale of each value may be; NaN if it may be anything."""
    slip = _slip(floats, to)
    low = format.largest(np.asarray(np.abs(x.value) - x.reach)) * (1 - slip)
    high = format.largest(x.size)
    high = np.where(high <= DType.F32.largest, high * (1 + slip), np.nan)
    if floats.scale is not DType.E4M3:
        return floats.scales(low), floats.scales(high)
    if np.isnan(high).any():  # the scale of the tensor may be lost too
        return np.full((), np.nan), np.full((), np.nan)
    least, most = floats.tensor_scale(low) * (1 - slip), floats.tensor_scale(high / (1 + slip)) * (1 + 2 * slip)
    return floats.scales(low, most) * least, floats.scales(high, least) * most


def _near_elements(x: Ball, scales: tuple[Array, Array], floats: ScaledFloats, to: Rounding) -> Ball:
    """The exact x, with a radius that covers half a step between elements, or what saturation takes."""
    (least, most), size = scales, x.size
    clipped = np.minimum(size - floats.element.largest * least, floats.clipping * size)
    rounding = np.maximum(floats.element.unit_roundoff * size, floats.least_step * most / 2)
    error = np.minimum(np.maximum(rounding, clipped), size) + 3 * _slip(floats, to) * size
    return Ball.around(x.value, x.reach + error + np.minimum(size, replace(to, dtype=DType.F32).tiny))


def _as_elements(value: Array, x: Ball, format: QuantFormat, floats: ScaledFloats, to: Rounding) -> Ball:
    """`quantized` for scaled floats. With a scale that is a power of two, an exact x leaves the chip no choice."""
    least, most = scales = _scale_range(x, format, floats, to)
    slip = _slip(floats, to)

    def furthest(way: int) -> Array:
        edge = x.value + way * (x.reach + slip * np.abs(x.value))
        element = floats.nearest(np.asarray(edge / np.where(way * edge > 0, least, most)))
        read = element * np.where(way * element > 0, most, least)
        return np.asarray(way * (read - value) + slip * np.abs(read))

    underflow = np.minimum(x.size, replace(to, dtype=DType.F32).tiny) if slip else 0
    by_elements = np.maximum(furthest(1), furthest(-1)) + underflow
    ball = Ball.around(
        value, np.fmin(by_elements, np.abs(value - x.value) + _near_elements(x, scales, floats, to).radius)
    )
    if np.isfinite(value).all():
        return ball
    return ball.freed(np.isnan(value) & (format.largest((~np.isfinite(x.value) & np.isfinite(x.reach)) * 1.0) == 0))
