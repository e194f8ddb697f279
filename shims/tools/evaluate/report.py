"""What an evaluation finds, as Python values and as JSON."""

import math
import os
from collections.abc import Sequence
from typing import cast

from pydantic import computed_field

from numerics import Contract
from shims.report import Record, Report
from shims.tools.evaluate.metrics import Scores


class Outcome(Record):
    """One chip, or one setting of its knobs."""

    label: str
    chip: str
    contract: Contract | None = None
    fallback: str | None = None
    emulated: int = 0
    """How many launches of one run are emulated."""
    failure: str | None = None
    """What went wrong: it did not run, or it gave NaN or infinity."""


class TextScores(Record):
    """Each `_error` is a standard error across windows, and `None` for a single window."""

    perplexity: float = math.nan
    perplexity_error: float | None = None
    change: float = math.nan
    """The perplexity over the baseline's, less 1. Its error is that of a paired test."""
    change_error: float | None = None
    kl: float = math.nan
    """The mean of KL(baseline || chip), in nats a token."""
    kl_error: float | None = None
    same_top: float = math.nan
    """The share of tokens at which the likeliest is the baseline's."""
    same_top_error: float | None = None
    kl_by_position: tuple[tuple[float, float], ...] = ()
    """For up to 32 stretches of a window, the middle position and the mean KL."""
    not_finite: int = 0
    """At how many tokens the logits held NaN or infinity. If any did, the figures are NaN."""


class TextOutcome(TextScores, Outcome):
    """A chip's figures on a text."""


class DataOutcome(Outcome):
    """A chip's figures on samples."""

    scores: Scores | None = None
    """`None` if it did not run."""


class EvalReport(Report):
    """A `TextReport` or a `DataReport`. Figures at the top level are those of the first of its `settings`."""

    model: str
    source: str
    """The name of the text or the data."""
    weights: str | None = None
    """As the command was given `--weights`."""
    original: str | None = None
    """As it was given `--original`."""
    settings: Sequence[Outcome]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        """Every setting ran, and gave finite outputs."""
        return all(setting.failure is None for setting in self.settings)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Its tables and plots, as one offline page."""
        from shims.tools.evaluate.page import page
        from shims.tools.html import write_page

        write_page(path, page(cast("TextReport | DataReport", self)))

    def __str__(self) -> str:
        from shims.tools.evaluate.text import report_text

        return report_text(cast("TextReport | DataReport", self))


class TextReport(EvalReport):
    settings: Sequence[TextOutcome]
    context: int
    windows: int
    tokens: int
    """How many were predicted: all but the first of each window."""
    bos: bool
    """Whether each window starts with a BOS token."""
    baseline_perplexity: float
    baseline_perplexity_error: float | None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def perplexity(self) -> float:
        return self.settings[0].perplexity

    @computed_field  # type: ignore[prop-decorator]
    @property
    def kl(self) -> float:
        return self.settings[0].kl

    @computed_field  # type: ignore[prop-decorator]
    @property
    def same_top(self) -> float:
        return self.settings[0].same_top


class DataReport(EvalReport):
    settings: Sequence[DataOutcome]
    samples: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def sqnr(self) -> float:
        """In dB, of the worst output."""
        return scores.sqnr if (scores := self.settings[0].scores) else math.nan

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cosine(self) -> float:
        """Of the worst output."""
        return scores.cosine if (scores := self.settings[0].scores) else math.nan

    @computed_field  # type: ignore[prop-decorator]
    @property
    def top1(self) -> float | None:
        return scores.top1.chip.value if (scores := self.settings[0].scores) and scores.top1 else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def top5(self) -> float | None:
        return scores.top5.chip.value if (scores := self.settings[0].scores) and scores.top5 else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def metric(self) -> float | None:
        return scores.metric.chip.value if (scores := self.settings[0].scores) and scores.metric else None
