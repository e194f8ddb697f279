"""The geometry of the page's two kinds of plot. The template draws them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

SIDE = 1000
"""Coordinates run from 0 to this, with y upward."""
MOST_BARS = 14
MOST_TICKS = 7


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str
    kind: str
    """`kernel`, `emulated` or `transfer`"""
    mark: float | None = None
    """A second value to show on the bar."""


@dataclass(frozen=True)
class Bars:
    title: str
    note: str
    bars: Sequence[Bar]
    longest: float


def bars(title: str, note: str, found: Iterable[Bar]) -> Bars:
    """The longest first."""
    ranked = sorted(found, key=lambda bar: -bar.value)
    shown = ranked[:MOST_BARS]
    more = f" The top {MOST_BARS} of {len(ranked)}." if ranked[MOST_BARS:] else ""
    return Bars(title, note + more, shown, max((max(bar.value, bar.mark or 0) for bar in shown), default=0) or 1)


@dataclass(frozen=True)
class Reading:
    name: str
    error: float
    bound: float | None
    kind: str
    """`kernel`, `emulated`, `transfer` or `broken`"""


@dataclass(frozen=True)
class Scatter:
    """Error against bound, on one logarithmic scale, so that the contract is the diagonal."""

    dots: Sequence[tuple[float, float, Reading]]
    ticks: Sequence[tuple[float, str]]
    exact: int
    unbounded: int
    """How many readings of these two kinds have no dot."""


def scatter(readings: Sequence[Reading]) -> Scatter:
    """A broken launch always has a dot: zeros, infinities and missing bounds lie on the frame."""
    drawn = [each for each in readings if each.kind == "broken" or (each.error and each.bound is not None)]
    numbers = [math.log10(x) for each in drawn for x in (each.error, each.bound) if x and math.isfinite(x)]
    low, high = math.floor(min(numbers, default=-8)), math.floor(max(numbers, default=0)) + 1

    def place(number: float | None) -> float:
        if not number:
            return 0
        return SIDE * (math.log10(number) - low) / (high - low) if math.isfinite(number) else SIDE

    powers = range(low, high + 1, math.ceil((high - low + 1) / MOST_TICKS))
    exact = sum(not each.error and each.kind != "broken" for each in readings)
    return Scatter(
        dots=[(place(each.bound), place(each.error), each) for each in sorted(drawn, key=lambda e: e.kind == "broken")],
        ticks=[(SIDE * (power - low) / (high - low), f"1e{power}") for power in powers],
        exact=exact,
        unbounded=len(readings) - len(drawn) - exact,
    )
