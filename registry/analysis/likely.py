"""A result's errors, looked at as a whole. Honest ones are a bias that is bounded, and a random error."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from numerics import Array
from numerics.bounds import DEVIATIONS, independent

LikelyTest: TypeAlias = Literal["bias", "outlier", "scatter"]
"""The errors lean one way; one of them is too large; or they are too large on average."""


class Lean(NamedTuple):
    """A weighted least-squares fit of the errors to a multiple of one direction."""

    found: float
    allowed: float
    explains: bool
    """Whether most of the errors lie in that direction."""


@dataclass(frozen=True)
class LikelyErrors:
    """Each field but the first has an entry for each element that is `examined`."""

    examined: Array
    value: Array
    errors: Array
    bias: Array
    """The most that an error may be but for its random part."""
    reach: Array
    """And with it."""

    def failures(self) -> Iterator[tuple[LikelyTest, str]]:
        """Any large error leans a little, so a lean comes first only if it accounts for the errors."""
        yield from self._leans(explaining=True)
        sizes = np.abs(self.errors)
        if sizes[at := np.argmax(sizes / self.reach)] > self.reach[at]:
            index = np.argwhere(self.examined)[at].tolist()
            yield "outlier", f"at {index} it is off by {sizes[at]:.3g}, and rounding explains {self.reach[at]:.3g}"
        if count := int((random := self._deviation > 0).sum()):
            scatter = math.sqrt(np.square(np.maximum(sizes - self.bias, 0)[random] / self._deviation[random]).mean())
            if scatter > (most := 1 + (DEVIATIONS - 1) / math.sqrt(min(self._independent, count))):
                yield "scatter", f"its errors are {scatter:.3g} deviations on average, and rounding explains {most:.3g}"
        yield from self._leans(explaining=False)

    @cached_property
    def gain(self) -> Lean:
        return self._lean(self.value)

    def _leans(self, explaining: bool) -> Iterator[tuple[LikelyTest, str]]:
        for (found, allowed, explains), scale in (self.gain, "of itself"), (self._offset, "on average"):
            if abs(found) > allowed and explains == explaining:
                yield "bias", f"it is off by {found:+.3g} {scale}, and rounding explains {allowed:.3g}"

    @cached_property
    def _offset(self) -> Lean:
        return self._lean(np.ones(self.value.shape))

    @cached_property
    def _deviation(self) -> Array:
        return np.asarray((self.reach - self.bias) / DEVIATIONS)

    @cached_property
    def _independent(self) -> int:
        return independent(self.value)

    def _lean(self, direction: Array) -> Lean:
        """Each element is measured in units of its own reach."""
        along, errors = direction / self.reach, self.errors / self.reach
        length, weights = along @ along, np.abs(along)
        bias, spread = weights @ (self.bias / self.reach), weights * (self._deviation / self.reach)
        random = DEVIATIONS * max(spread.sum() / math.sqrt(self._independent), math.sqrt(spread @ spread))
        found = float(along @ errors / length)
        explains = bool(found * found * length > errors @ errors / 2)
        return Lean(found, float((bias + random) / length), explains)
