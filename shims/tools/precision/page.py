"""What a search for precision puts on a web page."""

import math

from shims.calibration import Calibrated
from shims.tools.html.charts import Axis, SignedLogAxis, Span, Spans
from shims.tools.html.contents import Page, Section, Table
from shims.tools.precision.report import PrecisionReport, ranking_grid, trial_grid, verdict
from shims.tools.tables import counted

KEYS = ("as the chip asks", "widened", "on the fallback", "weights")
"""In the order of their hues."""
WEIGHTS = KEYS.index("weights")
DEPTH = 40
"""In dB below the worst error. The axis need not reach any that is smaller still."""


def page(report: PrecisionReport) -> Page:
    facts = {"chip": report.chip, "calibration": str(report.calibration)}
    on = f"The chip's own plan, on {counted(report.samples, 'sample')}, with its shares of multiply-adds"
    sections = {
        "values": Section("Values", charts=[_ranking(report), _ranges(report)]),
        "search": Section("Search", tables=[Table(on, *trial_grid(report))]),
        "figures": Section("Figures", tables=[Table("The error of each value alone", *ranking_grid(report.ranking))]),
    }
    return Page("precision", report.model, facts, sections, verdict(report), report.ok if report.goal else None)


def _ranking(report: PrecisionReport) -> Spans:
    errors = [-row.scores.sqnr for row in report.ranking if math.isfinite(row.scores.sqnr)]
    floor = max(errors, default=0) - DEPTH
    axis = Axis(max(error, floor) for error in errors)
    rows = []
    for row in report.ranking:
        entry, sqnr = report.calibration.values[row.name], row.scores.sqnr
        hue = WEIGHTS if row.weights and not entry.fallback else _hue(entry)
        rows.append(Span(row.label, f"{-sqnr:.1f}", hue, (0, 1 if math.isnan(sqnr) else max(axis.place(-sqnr), 0))))
    note = f"In dB of the outputs' power, on {counted(report.ranking_samples, 'sample')}. Longer is worse."
    return Spans("The error that each value causes alone", note, KEYS, rows, axis.ticks)


def _ranges(report: PrecisionReport) -> Spans:
    """Of the values that the chip rounds."""
    rounded = {row.name for row in report.ranking if not row.weights}
    entries = {name: entry for name, entry in report.calibration.values.items() if name in rounded}
    axis = SignedLogAxis(end for entry in entries.values() for end in (entry.low, entry.high, *(entry.seen or ())))
    rows = [
        Span(
            name,
            f"{entry.low:.3g} to {entry.high:.3g}",
            _hue(entry),
            (axis.place(entry.low), axis.place(entry.high)),
            entry.seen and (axis.place(entry.seen[0]), axis.place(entry.seen[1])),
        )
        for name, entry in entries.items()
    ]
    return Spans("The range of each value", "A line spans what the samples held.", KEYS[:WEIGHTS], rows, axis.ticks)


def _hue(entry: Calibrated) -> int:
    return KEYS.index("on the fallback" if entry.fallback else "widened" if entry.bits else "as the chip asks")
