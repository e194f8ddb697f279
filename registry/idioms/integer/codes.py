"""Integer codes, the reals that they stand for, and the rescale from one grid to another."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from numerics import Array, DType, FixedPoint, Tensor
from numerics.fixed_point import SHIFTS, code_range, multiplier_and_shift
from registry.idioms.constants import evaluated, expression_key
from registry.ir import Constant, GraphError, Node, Value
from registry.ops import Rescale
from registry.ops.fixed_point import centred, clamped, integers, reach

Reals: TypeAlias = Value | Array | float
"""Numbers that are known before a run. A constant expression is not read until the plan is loaded."""


@dataclass(frozen=True)
class Grid:
    """A code stands for scale * (code - zero). Codes that are made on it are clamped to `low` and `high`, if given."""

    scale: float
    zero: int = 0
    dtype: DType = DType.I8
    low: int | None = None
    high: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.scale < math.inf:
            raise GraphError(f"a scale must be positive and finite, not {self.scale}")

    @property
    def limits(self) -> tuple[int, int]:
        least, most = code_range(self.dtype)
        return least if self.low is None else self.low, most if self.high is None else self.high

    @property
    def reach(self) -> int:
        """How far a code can lie from the zero point."""
        return reach(self.dtype, self.zero)

    def clamped(self, low: float, high: float) -> "Grid":
        """The same grid between two reals, as for a ReLU."""
        first, last = self.encode([low, high]).tolist()
        return replace(self, low=first, high=last)

    def encode(self, reals: ArrayLike) -> Array:
        """The nearest codes. NaN becomes the zero point."""
        with np.errstate(over="ignore"):
            steps = np.nan_to_num(np.asarray(reals, np.float64) / self.scale)
        return np.asarray(np.clip(np.rint(steps) + self.zero, *self.limits), self.dtype.numpy)

    def decode(self, codes: ArrayLike) -> Array:
        return np.asarray((np.asarray(codes, np.float64) - self.zero) * self.scale)


@dataclass(frozen=True)
class Codes:
    value: Value
    grid: Grid

    def __post_init__(self) -> None:
        if self.value.type.dtype is not self.grid.dtype:
            raise GraphError(f"{self.value.type} does not hold the codes of a grid of {self.grid.dtype}")

    def steps(self) -> Value:
        """code - zero, in i32."""
        return centred(self.value, self.grid.zero, DType.I32)


def constant(reals: ArrayLike, dtype: DType = DType.I16) -> Codes:
    """On a grid about zero that just holds the finite ones."""
    values = np.asarray(reals, np.float64)
    largest = float(np.abs(values).max(initial=0, where=np.isfinite(values)))
    grid = Grid(largest / code_range(dtype)[1] or 1, 0, dtype)
    return Codes(integers(grid.encode(values), dtype), grid)


def requantize(x: Codes, to: Grid, unit: FixedPoint) -> Codes:
    """The same reals on another grid."""
    (low, high), (least, most) = x.grid.limits, to.limits
    if replace(x.grid, low=to.low, high=to.high) == to and least <= low and high <= most:
        return Codes(x.value, to)
    return rescaled(x.value, x.grid.scale, to, unit, x.grid.zero)


def rescaled(x: Value, scale: float, to: Grid, unit: FixedPoint, zero: int = 0) -> Codes:
    """scale * (x - zero) on the grid.

    A ratio may be more than a multiplier can give, or take some codes past 2^29, where TOSA's result is undefined.
    Then the codes that would saturate are clamped first, and a power of two is split off.
    """
    span, bits = _span(to), multiplier_bits(x, unit)
    ratio, most = min(scale / to.scale, span), 2 ** (bits - 2 - SHIFTS[0])
    if ratio > most or (ratio > 1 and ratio * reach(x.type.dtype, zero) >= 2**29 > span):
        edge, power = math.ceil(span / ratio), 2 ** max(0, math.ceil(math.log2(ratio / most)))
        x = clamped(centred(x, zero, DType.I64 if x.type.dtype is DType.I64 else DType.I32), -edge, edge)
        x, ratio, zero = x * power if power > 1 else x, ratio / power, 0
    multiplier, shift = (integers(each, DType.of(each.dtype)) for each in multiplier_and_shift([ratio], bits))
    return _rescale(x, multiplier, shift, zero, to, unit)


def rescaled_by_channel(x: Value, scales: Reals, factor: float, to: Grid, unit: FixedPoint) -> Codes:
    """factor * |scales| * x on the grid, with a scale for each place on the last axis or one for all."""
    bits, shape = multiplier_bits(x, unit), (scales.type.size if isinstance(scales, Node) else np.size(scales),)
    sources = scales, factor / to.scale, _span(to), bits
    multiplier = derived(_multipliers, shape, DType.of(f"i{bits}"), *sources)
    return _rescale(x, multiplier, derived(_shifts, shape, DType.I8, *sources), 0, to, unit)


def multiplier_bits(x: Value, unit: FixedPoint) -> int:
    return 16 if x.type.dtype is DType.I64 else unit.multiplier_bits


def derived(compute: Callable[..., Array], shape: tuple[int, ...], dtype: DType, *sources: Reals) -> Value:
    """The constant that `compute` makes from the values of the sources, when it is first read."""

    def values() -> Array:
        return np.reshape(compute(*map(values_of, sources)), shape)

    def key(source: Reals) -> Hashable:
        return expression_key(source) if isinstance(source, Node) else (np.shape(source), values_of(source).tobytes())

    identity = compute.__module__, compute.__name__, *map(key, sources)
    return Constant(replace(Tensor.computed(shape, dtype, values), identity=identity))


def values_of(source: Reals) -> Array:
    return evaluated([source], {})[0] if isinstance(source, Node) else np.asarray(source, np.float64)


def _span(to: Grid) -> int:
    """At this ratio every step but 0 saturates, so a greater one gives the same codes."""
    low, high = to.limits
    return max(high - to.zero, to.zero - low, 1)


def _multipliers(scales: Array, factor: Array, span: Array, bits: Array) -> Array:
    return multiplier_and_shift(np.minimum(np.abs(scales) * factor, span), int(bits))[0]


def _shifts(scales: Array, factor: Array, span: Array, bits: Array) -> Array:
    return multiplier_and_shift(np.minimum(np.abs(scales) * factor, span), int(bits))[1]


def _rescale(x: Value, multiplier: Value, shift: Value, zero: int, to: Grid, unit: FixedPoint) -> Codes:
    rounding = unit.rounding if multiplier.type.dtype is DType.I32 else "single"
    return Codes(Rescale(x, multiplier, shift, to.dtype, zero, to.zero, rounding, to.low, to.high), to)
