"""Slow work, shown on stderr: as bars that vanish on a terminal, and as a few plain lines in a log."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from time import monotonic
from typing import TYPE_CHECKING

from registry.ir import printable
from shims.progress import Advance, listening

if TYPE_CHECKING:
    from rich.progress import Progress

SECONDS_BETWEEN_LINES = 5


def on_stderr() -> AbstractContextManager[None]:
    return listening(Bars().task if sys.stderr and sys.stderr.isatty() else lines)


@contextmanager
def lines(label: str, total: int | None) -> Iterator[Advance]:
    done, shown = 0, monotonic()

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        if monotonic() - shown >= SECONDS_BETWEEN_LINES:
            shown = monotonic()
            progress = f"{done / total:.0%}" if total else f"{done:,} so far"
            print(f"{printable(label)}: {progress}", file=sys.stderr, flush=True)

    print(f"{printable(label)}...", file=sys.stderr, flush=True)
    yield advance


class Bars:
    """One display for all the tasks that are under way."""

    def __init__(self) -> None:
        self._display: Progress | None = None

    @contextmanager
    def task(self, label: str, total: int | None) -> Iterator[Advance]:
        display = self._display = self._display or _display()
        task = display.add_task(printable(label), total=total)
        try:
            display.start()
            yield lambda amount: display.advance(task, amount)
        finally:
            display.remove_task(task)
            if not display.tasks:
                self._display = None
                display.stop()


def _display() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
