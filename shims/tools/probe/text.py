"""A probe's report as text."""

import math
from collections.abc import Iterator, Sequence

from registry.ir import printable
from shims.tools.probe.report import FunctionError, ProbeReport
from shims.tools.probe.source import source
from shims.tools.tables import counted, table


def probe_text(report: ProbeReport) -> str:
    calls = f"{counted(report.calls, 'call')} of {counted(report.shapes, 'shape')}"
    lines = [f"{printable(report.target)}, given {report.given} values in {calls}"]
    if report.emulated:
        lines += ["It has no kernel for a matmul, so its emulation was probed: this shows the contract, not a device."]
    sections = _arithmetic(report), _trials(report), _notes(report), _functions(report), _contract(report)
    for section in (*sections, _differences(report)):
        lines += ["", *found] if (found := list(section)) else []
    return "\n".join(lines)


def _percent(share: float) -> str:
    """Rounded down, so that only all is 100%."""
    return f"{math.floor(share * 1000) / 10:g}%"


def _arithmetic(report: ProbeReport) -> Iterator[str]:
    sums, share = f"{sum(each.sums for each in report.trials):,} random sums", _percent(report.share)
    match report.fit:
        case "exact":
            yield f"This arithmetic predicts all {sums} bit for bit:"
        case "bounded":
            yield f"No arithmetic was found that predicts every sum. This one predicts {share} of {sums},"
            yield "and all of them lie within its bounds, which allow any order of summation:"
        case "none" if report.share < 0.01:
            yield f"Nothing that a contract can express was found to fit. The nearest predicts {share} of {sums}."
            return
        case "none":
            yield f"Nothing that a contract can express was found to fit. The nearest predicts {share} of {sums},"
            yield "and some lie outside its bounds:"
    rows = list(_described(report))
    yield from table(rows[0], rows[1:], "<<")


def _described(report: ProbeReport) -> Iterator[tuple[str, str]]:
    """What could not be told is left out."""
    found, untold = report.arithmetic, report.undetermined
    order = "one fused multiply-add at a time, first to last" if report.fit == "exact" else "in an order of its own"
    yield "operands", f"{found.operands}{', as given' if found.operands == report.given else ''}"
    yield "sums", f"in {found.accumulator}, {found.adder or order}"
    yield "result", str(found.result)
    if "rounding" not in untold:
        yield "other rounding" if found.adder else "rounding", found.rounding
    if "flush_to_zero" not in untold:
        yield "subnormals", "flushed to zero" if found.flush_to_zero else "kept"
    if "saturate" not in untold:
        yield "overflow", "saturates" if found.saturate else "does not saturate"


def _trials(report: ProbeReport) -> Iterator[str]:
    if report.share == 1 or (report.fit == "none" and report.share < 0.01):
        return
    shares = {(each.length, each.distribution): _percent(each.predicted / each.sums) for each in report.trials}
    lengths, kinds = (list(dict.fromkeys(axis)) for axis in zip(*shares, strict=True))
    yield "Predicted bit for bit:"
    rows = ([str(length), *(shares[length, kind] for kind in kinds)] for length in lengths)
    yield from table(["terms", *kinds], rows, ">" * (1 + len(kinds)))
    if report.nearest:
        yield f"This comes nearer, with {_percent(report.nearest.share)}:"
        yield "  " + source(report.nearest.arithmetic).replace("\n", "\n  ")


def _notes(report: ProbeReport) -> Iterator[str]:
    if report.undetermined:
        yield "These experiments cannot tell apart:"
        rows = [(name, _values(values)) for name, values in report.undetermined.items()]
        yield from table(rows[0], rows[1:], "<<")
    yield from map(printable, report.notes)


def _values(values: Sequence[object]) -> str:
    numbers = sorted(each for each in values if type(each) is int)
    if numbers[2:] and numbers[-1] - numbers[0] == len(numbers) - 1:
        values = [*(each for each in values if each not in numbers), f"{numbers[0]} to {numbers[-1]}"]
    return ", ".join(map(str, values))


def _functions(report: ProbeReport) -> Iterator[str]:
    def row(each: FunctionError) -> list[str]:
        if each.refused is not None:
            return [each.name, "-", "-", "-", f"refused: {each.refused}"]
        errors = f"{each.relative:.1e}", f"{each.absolute:.1e}", f"{each.ulps:.3g}"
        return [each.name, *errors, "emulated" if each.emulated else "kernel"]

    if report.functions:
        yield "Largest errors of functions:"
        yield from table(["function", "relative", "absolute", "ulps", "run as"], map(row, report.functions), "<>>><")


def _contract(report: ProbeReport) -> Iterator[str]:
    if report.source is not None:
        yield report.source


def _differences(report: ProbeReport) -> Iterator[str]:
    if report.differences:
        yield "The declared contract differs:"
        rows = (
            [each.subject, each.declared, each.found, "yes" * each.contradicts or "no"] for each in report.differences
        )
        yield from table(["", "declared", "found", "contradicts"], rows, "<<<<")
    if report.declared is not None:
        yield f"What was found {'agrees with' if report.ok else 'CONTRADICTS'} the declared contract."
