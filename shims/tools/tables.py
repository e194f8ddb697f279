"""Figures and columns, for reports in text."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from registry.ir import printable, without_layer

T = TypeVar("T")


def table(heading: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> Iterator[str]:
    """`align` has a `<` or a `>` for each column."""
    lines = [heading, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(line, align, widths, strict=True))
        yield f"  {'  '.join(cells)}".rstrip()


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{figure(seconds / scale)} {unit}"


def figure(number: float | None) -> str:
    """To three digits, but to no more than two decimals."""
    if number is None:
        return "-"
    return f"{number:.{0 if number >= 100 else 1 if number >= 10 else 2}f}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}" if abs(share) >= 0.1 else f"{share:.1%}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def by_layer(items: Iterable[T], name: Callable[[T], str], kind: Callable[[T], Hashable]) -> list[tuple[str, list[T]]]:
    """Items of one kind whose names differ only in their layer, under a label such as `layers.*.mlp x30`."""
    alike: dict[tuple[str, Hashable], list[T]] = {}
    for item in items:
        alike.setdefault((without_layer(name(item)), kind(item)), []).append(item)
    return [(f"{key} x{len(group)}" if group[1:] else name(group[0]), group) for (key, _), group in alike.items()]
