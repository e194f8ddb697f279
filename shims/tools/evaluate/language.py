"""Perplexity, KL divergence and top-token agreement of a language model on a text."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from numerics import Array, ShimsError
from shims.decoding import Text, text_name
from shims.models.decoder import Decoder
from shims.models.logits import chunked_logits, divergence, log_probabilities
from shims.models.model import Model
from shims.models.text import text_windows
from shims.progress import Advance, task
from shims.tools.evaluate.means import Mean, RunningMean
from shims.tools.evaluate.report import TextOutcome, TextReport, TextScores
from shims.tools.evaluate.settings import Setting, float_chip, groups

STRETCHES = 32


class TextScorer:
    """Takes the logits of a window a chunk at a time, and keeps only sums."""

    def __init__(self, context: int) -> None:
        self._means = {name: RunningMean() for name in ("loss", "change", "kl", "same_top")}
        self._window: list[tuple[float, float, float, float]] = []
        self._kl_at, self._count_at = np.zeros(context), np.zeros(context)
        self._not_finite = 0

    def add(self, got: Array, wanted: Array, following: Array) -> None:
        """Rows of the chip's logits and of the baseline's, and the token that follows each."""
        for ours, theirs, token in zip(got, wanted, following, strict=True):
            if not np.isfinite(ours).all():
                self._not_finite += 1
                continue
            log_q, log_p = log_probabilities(ours), log_probabilities(theirs)
            same = float(ours.argmax() == theirs.argmax())
            self._window.append((-log_q[token], log_p[token] - log_q[token], max(divergence(log_p, log_q), 0), same))

    def end_window(self) -> None:
        columns = dict(zip(self._means, np.reshape(self._window, (-1, len(self._means))).T, strict=True))
        for name, column in columns.items():
            self._means[name].add(float(column.sum()), len(column))
        self._kl_at[: len(self._window)] += columns["kl"]
        self._count_at[: len(self._window)] += 1
        self._window.clear()

    def scores(self) -> TextScores:
        if self._not_finite or not self._count_at.any():
            return TextScores(not_finite=self._not_finite)
        loss, change, kl, same_top = (each.mean() for each in self._means.values())
        perplexity, ratio = exponential(loss), exponential(change)
        positions = np.flatnonzero(self._count_at)
        stretches = np.array_split(positions, min(STRETCHES, len(positions)))
        return TextScores(
            perplexity=perplexity.value,
            perplexity_error=perplexity.error,
            change=ratio.value - 1,
            change_error=ratio.error,
            kl=kl.value,
            kl_error=kl.error,
            same_top=same_top.value,
            same_top_error=same_top.error,
            kl_by_position=tuple((at.mean(), self._kl_at[at].sum() / self._count_at[at].sum()) for at in stretches),
        )


def exponential(mean: Mean) -> Mean:
    """Of a mean of logarithms, with its error carried to first order."""
    with np.errstate(over="ignore"):
        value = float(np.exp(mean.value))
    return Mean(value=value, error=None if mean.error is None or math.isinf(value) else value * mean.error)


class Windows:
    """A text's windows in a temporary file, so that it is read once, and a bad byte is found before any run."""

    def __init__(self, file: IO[bytes], windows: Iterable[Array], context: int) -> None:
        self._file, self._context = file, context
        self.count = self.predicted = 0
        with task("tokenizing", None) as advance:
            for window in windows:
                if len(window) > 1:
                    file.write(window.tobytes())
                    self.count += 1
                    self.predicted += len(window) - 1
                    advance(len(window))

    def __iter__(self) -> Iterator[Array]:
        self._file.seek(0)
        while data := self._file.read(4 * self._context):
            yield np.frombuffer(data, np.int32)


class TextRun:
    """One setting's decoder, and its scores so far."""

    def __init__(self, setting: Setting, model: Model, context: int, held: tuple[str, ...]) -> None:
        self.setting, self.scorer = setting, TextScorer(context)
        with setting.trying():
            self.decoder = model.decoder(setting.shim, context, held)

    def outcome(self, predicted: int) -> TextOutcome:
        if self.setting.failure:
            return TextOutcome(**dict(self.setting.outcome()))
        scores = self.scorer.scores()
        lost = f"at {scores.not_finite:,} of {predicted:,} tokens" if scores.not_finite else None
        return TextOutcome(**dict(self.setting.outcome(self.decoder.plans["wide"], lost)), **dict(scores))


def evaluate_text(
    model: Model,
    original: Model,
    settings: list[Setting],
    text: Text,
    context: int,
    tokens: int | None,
    most_windows: int | None,
    held: tuple[str, ...],
    name: str,
) -> TextReport:
    if context < 2:
        raise ShimsError("a context of 1 predicts no token: a window needs at least 2")
    if original.config.vocab_size != model.config.vocab_size:
        sizes = f"{original.config.vocab_size} tokens, and {model.name} has {model.config.vocab_size}"
        raise ShimsError(f"the original must have the same vocabulary, but {original.name} has {sizes}")
    baseline = original.decoder(float_chip(), context)
    with TemporaryFile() as file:
        windows = Windows(file, islice(text_windows(model, text, context, tokens), most_windows), context)
        bos = bool(model.tokenizer and model.tokenizer.encode(""))
        if windows.predicted < 1 + bos:
            raise ShimsError(f"{text_name(text)} is too short: a perplexity needs at least 2 tokens")
        grouped, outcomes = groups(settings, model.graph(1, context)), []
        with task("evaluating", windows.predicted * len(grouped)) as advance:
            for group in grouped:
                runs = [TextRun(setting, model, context, held) for setting in group]
                perplexity = _side_by_side(baseline, runs, windows, advance)
                outcomes += [run.outcome(windows.predicted) for run in runs]
    return TextReport(
        model=name,
        source=text_name(text),
        settings=outcomes,
        context=context,
        windows=windows.count,
        tokens=windows.predicted,
        bos=bos,
        baseline_perplexity=perplexity.value,
        baseline_perplexity_error=perplexity.error,
    )


def _side_by_side(baseline: Decoder, runs: list[TextRun], windows: Windows, advance: Advance) -> Mean:
    """Feed each chunk to the baseline and then to every chip. Gives the baseline's perplexity."""
    loss = RunningMean()
    for number, window in enumerate(windows, 1):
        feeds = {run: _afresh(run.decoder, window) for run in runs if not run.setting.failure}
        total = 0.0
        for wanted, following in _afresh(baseline, window):
            if not np.isfinite(wanted).all():
                raise ShimsError(
                    f"{baseline.model.name} gives NaN or infinite logits even in float, in window {number}"
                )
            total -= sum(log_probabilities(row)[token] for row, token in zip(wanted, following, strict=True))
            for run, feed in feeds.items():
                with run.setting.trying():
                    for got, _ in islice(feed, 1):  # nothing, once it has failed
                        run.scorer.add(got, wanted, following)
            advance(len(following))
        loss.add(total, len(window) - 1)
        for run in runs:
            run.scorer.end_window()
    return exponential(loss.mean())


def _afresh(decoder: Decoder, window: Array) -> Iterator[tuple[Array, Array]]:
    decoder.reset()
    yield from chunked_logits(decoder, window)
