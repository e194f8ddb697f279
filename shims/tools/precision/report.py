"""What a search for precision found: as Python values, as text and as JSON."""

import os
from collections.abc import Iterator, Sequence

from pydantic import Field

from registry.ir import printable
from shims.calibration import Calibration
from shims.report import Record, Report
from shims.tools.evaluate.metrics import Scores
from shims.tools.precision.costs import Shares
from shims.tools.precision.goal import Target, figure_texts, reached
from shims.tools.tables import counted, percent, table

MOST_ROWS = 12

Grid = tuple[Sequence[str], Sequence[Sequence[str]], str]
"""A table's heading, its rows and their alignment."""


class Ranked(Record):
    """The outputs when one value is rounded as the chip rounds it, and all else is in float."""

    name: str
    weights: bool
    """Whether what is rounded is the weights that make the value."""
    format: str
    scores: Scores

    @property
    def label(self) -> str:
        return f"{self.name} (weights)" if self.weights else self.name


class Trial(Record):
    """A run of the chip's own plan, with these changes to the calibration that was given."""

    widened: tuple[str, ...]
    on_fallback: tuple[str, ...]
    scores: Scores
    multiply_adds: Shares
    meets: bool


class PrecisionReport(Report):
    """Its JSON leaves out `calibration`, which has a file of its own."""

    model: str
    chip: str
    goal: tuple[Target, ...]
    samples: int
    ranking_samples: int
    ranking: tuple[Ranked, ...]
    """The worst first."""
    trials: tuple[Trial, ...]
    """In the order in which they ran. The first changes nothing."""
    best: Trial
    """The one that was chosen; or the nearest, if none meets the goal."""
    calibration: Calibration = Field(exclude=True)
    """With the changes of `best`."""

    @property
    def ok(self) -> bool:
        return self.best.meets

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """One offline page, with plots of the ranking and of each value's range."""
        from shims.tools.html import write_page
        from shims.tools.precision.page import page

        write_page(path, page(self))

    def __str__(self) -> str:
        return "\n".join(_lines(self))


def _lines(report: PrecisionReport) -> Iterator[str]:
    yield printable(f"{report.model} on {report.chip}")
    yield f"\nThe error that each value causes alone, worst first, on {counted(report.ranking_samples, 'sample')}:"
    yield from table(*ranking_grid(report.ranking[:MOST_ROWS]))
    if more := len(report.ranking[MOST_ROWS:]):
        yield f"  and {more} more, which --json and --html list"
    yield f"\nThe chip's own plan, on {counted(report.samples, 'sample')}, with its shares of multiply-adds:"
    yield from table(*trial_grid(report))
    yield f"\n{verdict(report)}"
    if report.ok:
        yield from (f"  widened: {printable(name)}" for name in report.best.widened)
        yield from (f"  on the fallback: {printable(name)}" for name in report.best.on_fallback)


def ranking_grid(ranking: Sequence[Ranked]) -> Grid:
    titles = list(figure_texts(ranking[0].scores)) if ranking else []
    rows = [[row.label, row.format, *figure_texts(row.scores).values()] for row in ranking]
    return ["value", "format", *titles], rows, "<<" + ">" * len(titles)


def trial_grid(report: PrecisionReport) -> Grid:
    def row(trial: Trial) -> list[str]:
        counts = len(trial.widened), len(trial.on_fallback)
        shares = (percent(share) for _, share in trial.multiply_adds)
        outcome = ("chosen" if trial == report.best else "meets") if trial.meets else "falls short"
        return [*map(str, counts), *figure_texts(trial.scores).values(), *shares, outcome if report.goal else ""]

    heading = ["widened", "fell back", *figure_texts(report.best.scores), "8-bit", "wider", "fallback", ""]
    return heading, [row(trial) for trial in report.trials], ">" * (len(heading) - 1) + "<"


def verdict(report: PrecisionReport) -> str:
    best, goal = report.best, " and ".join(map(str, report.goal))
    if not report.goal:
        return "To search for the values to widen, state an accuracy, as with --min-sqnr 30."
    changes = f"{counted(len(best.widened), 'value')} widened and {len(best.on_fallback)} on the fallback"
    if report.ok:
        share = percent(best.multiply_adds.narrow)
        return f"Met: {goal}, with {changes}. {share} of the multiply-adds have 8-bit operands."
    return f"Not met: {goal}. The nearest was {reached(report.goal, best.scores)}, with {changes}."
