"""Finds a cheap set of changes that meets a goal. Every verdict comes from a run of the chip's own plan."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

MOST_REMOVALS = 8


@dataclass(frozen=True)
class Change:
    """More bits for a value, or the fallback. `gain` is the error that it should take from the outputs."""

    name: str
    fallback: bool
    gain: float
    cost: float


def cheapest(changes: Iterable[Change], meets: Callable[[Sequence[Change]], bool]) -> list[Change] | None:
    """The fewest that suffice, in order of gain for their cost, less those that the last of them makes needless.

    Noise from separate roundings adds, so that order is near the best. `None` if all of them are not enough.
    """
    ladder = sorted(changes, key=lambda change: -change.gain / max(change.cost, 1))
    too_few, enough = -1, 0
    while not meets(ladder[:enough]):
        if enough == len(ladder):
            return None
        too_few, enough = enough, min(2 * enough or 1, len(ladder))
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if meets(ladder[:middle]) else (middle, enough)
    chosen = ladder[:enough]
    lesser = [change for change in chosen[:-1] if change.gain < chosen[-1].gain]
    for change in sorted(lesser, key=lambda change: -change.cost)[:MOST_REMOVALS]:
        if meets(rest := [other for other in chosen if other is not change]):
            chosen = rest
    return chosen
