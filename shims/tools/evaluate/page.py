"""What an evaluation puts on a web page."""

from collections.abc import Iterator

from shims.tools.evaluate.report import DataReport, TextReport
from shims.tools.evaluate.text import SCORES, facts, failures, grids, notes, plus_minus, score_text, text_cells
from shims.tools.html.charts import Curves, Figure, Whiskers, curves, whiskers
from shims.tools.html.contents import Page, Section, Table

ERRORS = "Lines span one standard error each way."


def page(report: TextReport | DataReport) -> Page:
    charts = _text_charts(report) if isinstance(report, TextReport) else _data_charts(report)
    sections = {
        "figures": Section("Figures", list(notes(report)), tables=[Table(*grid) for grid in grids(report)]),
        "plots": Section("Plots", charts=list(charts)),
    }
    return Page("eval", report.model, facts(report), sections, " ".join(failures(report)), report.ok)


def _text_charts(report: TextReport) -> Iterator[Whiskers | Curves]:
    changes, divergences = [], []
    for hue, each in enumerate(report.settings):
        cells, error = text_cells(each), each.change_error and 100 * each.change_error
        changes.append(Figure(each.label, 100 * each.change, error, cells["change"], hue))
        divergences.append(Figure(each.label, each.kl, each.kl_error, cells["KL"], hue))
    yield whiskers("Change in perplexity from float", ERRORS, changes, unit="%")
    yield whiskers("Mean KL divergence from float, in nats a token", ERRORS, divergences, log=True)
    yield curves("Mean KL by position in the window", {each.label: each.kl_by_position for each in report.settings})


def _data_charts(report: DataReport) -> Iterator[Whiskers]:
    ran = [(hue, each.label, each.scores) for hue, each in enumerate(report.settings) if each.scores]
    ratios = [
        Figure(f"{label}: {name}", output.sqnr, None, plus_minus(output.sqnr, None, ".2f"), hue)
        for hue, label, scores in ran
        for name, output in scores.outputs.items()
    ]
    yield whiskers("SQNR against float, in dB", "More is better.", ratios)
    for name, title in SCORES.items():
        scale, unit = (1, "") if name == "metric" else (100, "%")
        changes = [
            Figure(label, scale * mean.value, mean.error and scale * mean.error, score_text(name, mean, "+"), hue)
            for hue, label, scores in ran
            if (score := getattr(scores, name))
            for mean in [score.change]
        ]
        if changes:
            yield whiskers(f"Change in {title} from float", ERRORS, changes, unit=unit)
