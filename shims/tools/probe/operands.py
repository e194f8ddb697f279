"""The type in which a target really reads its operands. Nothing here depends on how it adds."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from numerics import Array, DType, Rounding
from shims.tools.probe.sums import COLUMNS, ROWS, SHORT, same
from shims.tools.probe.targets import Target

Mode: TypeAlias = Literal["nearest_even", "toward_zero"]
MODES: tuple[Mode, ...] = "nearest_even", "toward_zero"

FLOATS = sorted(
    (dtype for dtype in DType if dtype.is_float and dtype.floats.signed),
    key=lambda dtype: (dtype.floats.fraction_bits, dtype.largest),
)
"""From the coarsest to the finest."""


@dataclass(frozen=True)
class Operands:
    """The values that a target is `given` and that come through its own type unchanged."""

    given: DType
    dtype: DType
    modes: tuple[Mode, ...] = MODES
    """How it may be rounding to that type."""

    @property
    def bits(self) -> int:
        return min(each.floats.fraction_bits for each in (self.given, self.dtype))

    @property
    def top(self) -> int:
        """The exponent of the largest value. This and the next two stay within f32's."""
        return min(each.floats.greatest_exponent for each in (self.given, self.dtype, DType.F32))

    @property
    def normal(self) -> int:
        return max(each.floats.least_exponent for each in (self.given, self.dtype, DType.F32))

    @property
    def bottom(self) -> int:
        return max(least_step(each) for each in (self.given, self.dtype, DType.F32))

    def round(self, values: Array) -> Array:
        largest = min(self.given.largest, self.dtype.largest)
        cut = Rounding(self.dtype, toward_zero=True)(self.given.round(np.clip(values, -largest, largest)))
        return np.asarray(Rounding(self.given, toward_zero=True)(cut), np.float64)

    def factors(self, exponent: int) -> tuple[float, float]:
        """Two operands whose product is 2 ** exponent: normal if they can be, and the second one of very few."""
        if exponent > self.top:
            second = self.top
        elif exponent >= self.normal:
            second = 0
        else:
            second = self.normal if exponent - self.normal >= self.bottom else self.bottom
        return 2.0 ** (exponent - second), 2.0**second


def least_step(dtype: DType) -> int:
    """The exponent of its smallest subnormal."""
    return dtype.floats.least_exponent - dtype.floats.fraction_bits


def near(got: Array, wanted: Array | float) -> Array:
    """Whether a term came through, perhaps by way of an f32 scale. One that has saturated did not."""
    return np.asarray(np.abs(got - wanted) <= np.abs(wanted) * 2**-16)


def find_operands(target: Target, repeatable: bool, rng: np.random.Generator) -> Operands:
    """A target reads a narrower type if it has that type's range, and rounding to it beforehand changes nothing."""
    given = target.given
    for dtype in _with_its_range(target):
        if dtype.floats.fraction_bits < given.floats.fraction_bits:
            if modes := _invariant_modes(target, dtype, SHORT if repeatable else 1, rng):
                return Operands(given, dtype, modes)
        elif dtype.floats.greatest_exponent < given.floats.greatest_exponent:
            return Operands(given, dtype)
    return Operands(given, given)


def _with_its_range(target: Target) -> list[DType]:
    """The types whose largest power of two the target reads, but not thrice that, nor half of their smallest."""
    given, trials = target.given, []
    for dtype in FLOATS:
        both, top = Operands(given, dtype), dtype.floats.greatest_exponent
        trials += [(dtype, 2.0**both.top, 2.0**both.normal, True)]
        if top < given.floats.greatest_exponent:
            trials += [(dtype, 3 * 2.0**top, 2.0**both.normal, False)]
        if least_step(dtype) > least_step(given):
            trials += [(dtype, 2.0 ** (least_step(dtype) - 1), 2.0**both.top, False)]
    a, b = np.zeros((2, len(trials), SHORT))
    a[:, 0], b[:, 0] = np.array([trial[1:3] for trial in trials]).T
    came = near(target.pairs("range of operands", a, b).got, a[:, 0] * b[:, 0])
    excluded = {dtype for (dtype, _, _, should), did in zip(trials, came, strict=True) if did != should}
    return [dtype for dtype in FLOATS if dtype not in excluded]


def _invariant_modes(target: Target, dtype: DType, terms: int, rng: np.random.Generator) -> tuple[Mode, ...]:
    """The values lie between 1 and 2, and their last bit is set, which keeps them off ties where that can be."""
    bits = target.given.floats.fraction_bits
    values = np.zeros((ROWS + COLUMNS, SHORT))
    odd = 2 * rng.integers(0, 1 << bits - 1, (len(values), terms)) + 1
    values[:, :terms] = (1 + odd / 2**bits) * rng.choice([-1, 1], odd.shape)

    def results(x: Array) -> Array:
        return target.table("rounding of operands", x[:ROWS], x[ROWS:]).got

    plain = results(values)
    return tuple(mode for mode in MODES if same(plain, results(Rounding(dtype, mode == "toward_zero")(values))).all())
