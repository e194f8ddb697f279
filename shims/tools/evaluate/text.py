"""An evaluation as tables and sentences, for the terminal and the web page alike."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from registry.ir import printable
from shims.planner.explain import describe
from shims.tools.evaluate.means import Mean
from shims.tools.evaluate.report import DataReport, TextOutcome, TextReport
from shims.tools.tables import counted, table

FEW_WINDOWS = 10
BASELINE = "float baseline"
SCORES = {"top1": "top-1", "top5": "top-5", "metric": "metric"}


class Grid(NamedTuple):
    title: str
    heading: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str


def report_text(report: TextReport | DataReport) -> str:
    heading = [report.model, *(f"{name}: {fact}" for name, fact in facts(report).items())]
    tables = [table(grid.heading, grid.rows, grid.align) for grid in grids(report)]
    paragraphs = [heading, *tables, [*notes(report), *(f"FAILED {each}" for each in failures(report))]]
    return "\n\n".join(filter(None, ("\n".join(map(printable, lines)) for lines in paragraphs)))


def facts(report: TextReport | DataReport) -> dict[str, str]:
    if isinstance(report, TextReport):
        windows = f"{counted(report.windows, 'window')} of up to {report.context}{', each after BOS' * report.bos}"
        found = {"text": f"{report.source}; {report.tokens:,} tokens predicted, in {windows}"}
    else:
        found = {"data": f"{report.source}; {counted(report.samples, 'sample')}"}
    found |= {"weights": f"re-encoded as {report.weights}"} if report.weights else {}
    found |= {"baseline": report.original} if report.original else {}
    first, *others = report.settings
    found |= {} if others else {"chip": first.chip, "numerics": describe(first.contract)}
    return found | ({"fallback": first.fallback} if first.fallback else {})


def grids(report: TextReport | DataReport) -> list[Grid]:
    if isinstance(report, DataReport):
        return [grid for grid in (_fidelity(report), _scores(report)) if grid.rows]
    baseline = BASELINE, plus_minus(report.baseline_perplexity, report.baseline_perplexity_error), "", "", ""
    rows = [(each.label, *text_cells(each).values()) for each in report.settings]
    return [Grid("Predictions against float", ("", *text_cells(report.settings[0])), [baseline, *rows], "<>>>>")]


def text_cells(setting: TextOutcome) -> dict[str, str]:
    cells = {
        "perplexity": plus_minus(setting.perplexity, setting.perplexity_error),
        "change": plus_minus(setting.change, setting.change_error, "+.3%"),
        "KL": plus_minus(setting.kl, setting.kl_error, ".2e"),
        "same top": plus_minus(setting.same_top, setting.same_top_error, ".1%"),
    }
    return dict.fromkeys(cells, "-") if setting.failure and not setting.not_finite else cells


def score_text(name: str, mean: Mean, sign: str = "") -> str:
    return plus_minus(mean.value, mean.error, sign + (".6g" if name == "metric" else ".2%"))


def plus_minus(value: float, error: float | None, spec: str = ".4f") -> str:
    if math.isnan(value):
        return "NaN"
    style = ".2e" if abs(value) >= 1e6 else spec
    error_style = ".2g" if style.endswith("g") else ".1e" if style.endswith("e") else style.lstrip("+")
    return f"{value:{style}}" + ("" if error is None else f" +- {error:{error_style}}")


def notes(report: TextReport | DataReport) -> Iterator[str]:
    if isinstance(report, DataReport):
        outputs = next((each.scores.outputs for each in report.settings if each.scores), {})
        for name, output in outputs.items():
            if output.left_out:
                yield f"{output.left_out:,} values of {name} are NaN or infinite in float too, and are left out."
        if _scores(report).rows:
            yield "+- is one standard error across items."
    elif report.windows == 1:
        yield "One window gives no standard error. A longer text or a shorter context gives more."
    else:
        rough = f", and is rough with only {report.windows}" * (report.windows < FEW_WINDOWS)
        yield f"+- is one standard error across windows{rough}."
    if emulated := [each.label for each in report.settings if each.emulated]:
        yield f"Emulated from the contract, in whole or in part: {', '.join(emulated)}."


def failures(report: TextReport | DataReport) -> list[str]:
    return [f"{each.label}: {each.failure}" for each in report.settings if each.failure]


def _fidelity(report: DataReport) -> Grid:
    rows = []
    for setting in report.settings:
        for name, each in setting.scores.outputs.items() if setting.scores else ():
            cosines = (plus_minus(cosine, None, ".6f") for cosine in (each.cosine, each.least_cosine))
            rows.append((setting.label, name, plus_minus(each.sqnr, None, ".2f"), *cosines))
    return Grid("Outputs against float", ("", "output", "SQNR, dB", "cosine", "least cosine"), rows, "<<>>>")


def _scores(report: DataReport) -> Grid:
    rows = []
    for setting in report.settings:
        for name, title in SCORES.items():
            if score := getattr(setting.scores, name, None):
                means = score_text(name, score.chip), score_text(name, score.baseline)
                rows.append((setting.label, title, *means, score_text(name, score.change, "+")))
    return Grid("Scores", ("", "score", "chip", BASELINE, "change"), rows, "<<>>>")
