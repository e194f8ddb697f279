"""The accuracy that a search must reach."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Literal, TypeAlias

from numerics import ShimsError
from shims.report import Record
from shims.tools.evaluate.metrics import Scores

Figure: TypeAlias = Literal["sqnr", "cosine", "top1_drop", "metric"]

TITLES: dict[Figure, str] = {"sqnr": "SQNR, dB", "cosine": "cosine", "top1_drop": "top-1 drop", "metric": "metric"}
_PHRASES: dict[Figure, str] = {
    "sqnr": "an SQNR of {} dB",
    "cosine": "a cosine of {}",
    "top1_drop": "a drop in top-1 of {} points",
    "metric": "a metric of {}",
}
_DIGITS: dict[Figure, str] = {"sqnr": ".2f", "cosine": ".5f", "top1_drop": ".2f", "metric": ".5g"}
_LIMITS: dict[Figure, tuple[float, float]] = {"cosine": (-1, 1), "top1_drop": (0, 100)}


class Target(Record):
    """A bound on one figure. The drop in top-1 is from float, in percentage points."""

    figure: Figure
    bound: float
    at_least: bool

    def shortfall(self, scores: Scores) -> float:
        """Zero if it is met."""
        found = figures(scores).get(self.figure)
        if found is None:
            raise ShimsError("a target for top-1 needs labels: give each sample an array called labels")
        return math.inf if math.isnan(found) else max(self.bound - found if self.at_least else found - self.bound, 0)

    def __str__(self) -> str:
        return _PHRASES[self.figure].format(f"at {'least' if self.at_least else 'most'} {self.bound:g}")


def targets(**bounds: float | None) -> tuple[Target, ...]:
    """Each keyword is `min_` or `max_`, and a figure."""
    found: list[Target] = []
    for keyword, bound in bounds.items():
        side, _, figure = keyword.partition("_")
        if bound is None:
            continue
        if isinstance(bound, bool) or not isinstance(bound, Real) or not math.isfinite(bound):
            raise ShimsError(f"{keyword} is a finite number, not {bound!r}")
        target = Target.model_validate({"figure": figure, "bound": float(bound), "at_least": side == "min"})
        least, most = _LIMITS.get(target.figure, (-math.inf, math.inf))
        if not least <= target.bound <= most:
            raise ShimsError(f"{keyword} is from {least} to {most}, not {bound}")
        found.append(target)
    return tuple(found)


def shortfalls(goal: Sequence[Target], scores: Scores) -> tuple[float, ...]:
    return tuple(target.shortfall(scores) for target in goal)


def figures(scores: Scores) -> dict[Figure, float]:
    """Those that the samples allow. SQNR and cosine are those of the worst output."""
    found: dict[Figure, float] = {"sqnr": scores.sqnr, "cosine": scores.cosine}
    if scores.top1:
        found["top1_drop"] = round(-100 * scores.top1.change.value, 9) + 0.0  # so that 7 in 100 is not over 7
    if scores.metric:
        found["metric"] = scores.metric.chip.value
    return found


def reached(goal: Sequence[Target], scores: Scores) -> str:
    found = figures(scores)
    kinds = dict.fromkeys(target.figure for target in goal)
    return " and ".join(_PHRASES[kind].format(format(found[kind], _DIGITS[kind])) for kind in kinds)


def figure_texts(scores: Scores) -> dict[str, str]:
    return {TITLES[figure]: format(value, _DIGITS[figure]) for figure, value in figures(scores).items()}
