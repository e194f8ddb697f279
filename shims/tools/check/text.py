"""A check and a sweep as text."""

from collections.abc import Iterator, Sequence
from functools import reduce

from registry.bounds.verdict import UNDECLARED
from registry.text import printable, without_layer
from shims.planner.explain import describe
from shims.tools.check.report import Agreement, CheckReport, LaunchCheck, PlanCheck, SweepReport


def check_text(report: CheckReport) -> str:
    heading = f"{report.model} on {printable(report.chip)}\nnumerics: {printable(describe(report.contract))}"
    sections = [heading, *("\n".join(_plan(plan)) for plan in report.plans), "\n".join(_outcome(report))]
    return "\n\n".join([*sections, report.baseline.text()] if report.baseline else sections)


def sweep_text(report: SweepReport) -> str:
    rows: list[tuple[str, ...]] = []
    notes = []
    for setting in report.settings:
        label = printable(setting.label)
        for plan, end in setting.ends.items():
            seconds = setting.seconds[plan]
            speed = f"{seconds * 1e3:.3g} ms a run" if end.kl is None else f"{1 / seconds:.1f} tokens/s"
            same = "-" if end.same_top is None else f"{end.same_top:.1%}"
            rows.append((label, plan, str(end.rows), _figure(end.drift), _figure(end.kl), same, speed))
        if setting.error is not None:
            notes.append(f"{label} did not run: {printable(setting.error)}")
        elif setting.emulated:
            notes.append(f"{label}: {setting.emulated} launches are emulated, so the speed is not the chip's")
    table = _table(("setting", "plan", "rows", "drift", "KL", "same top", "speed"), rows, words=2)
    return "\n".join([report.model, *table, *notes])


def _plan(plan: PlanCheck) -> Iterator[str]:
    """Launches that differ only in their layer share a line, with the worst of their figures."""
    alike: dict[tuple[str, bool, bool], list[LaunchCheck]] = {}
    for launch in plan.launches:
        alike.setdefault((without_layer(launch.name), launch.emulated, launch.within), []).append(launch)
    rows = []
    for (folded, emulated, within), group in alike.items():
        worst = reduce(LaunchCheck.worse, group)
        name = printable(f"{folded} x{len(group)}" if len(group) > 1 else worst.name)
        figures = map(_figure, (worst.error, worst.bound, worst.ratio, worst.drift))
        rows.append((name, "emulated" if emulated else "kernel", *figures, "" if within else "BROKEN"))
    yield f"{plan.name} plan, {plan.rows} row{'s' * (plan.rows != 1)}"
    yield from _table(("launch", "run as", "error", "bound", "ratio", "drift", ""), rows, words=2)
    if plan.end is not None:
        yield f"  end to end: {_end(plan.end)}"


def _end(end: Agreement) -> str:
    if end.same_top is None:
        return f"the outputs drift by {_figure(end.drift)}"
    return f"mean KL {_figure(end.kl)}, same top token {end.same_top:.1%}, over {end.rows} tokens"


def _outcome(report: CheckReport) -> Iterator[str]:
    launches = [launch for plan in report.plans for launch in plan.launches]
    for emulated, label in (False, "kernel"), (True, "emulated"):
        group = [launch for launch in launches if launch.emulated is emulated]
        broken = sum(not launch.within for launch in group)
        unbounded = sum(launch.within and (launch.bound is None or not report.contract) for launch in group)
        counts = {"within the contract": len(group) - broken - unbounded, "unbounded": unbounded, "broken": broken}
        yield f"{label} launches: {', '.join(f'{n} {what}' for what, n in counts.items() if n) or 'none'}"
    if report.contract is None:
        yield f"Errors were measured, but {UNDECLARED}."
    if key := report.first_broken:
        yield f"first to break the contract: {printable(key)}\n  {printable(report.broken[key].reason)}"


def _figure(number: float | None) -> str:
    if number is None:
        return "-"
    return f"{number:.2f}" if 0.1 <= number < 1000 else f"{number:.1e}" if number else "0"


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]], words: int) -> Iterator[str]:
    """The first `words` columns are set to the left, and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    for row in heading, *rows:
        cells = (cell.ljust(widths[at]) if at < words else cell.rjust(widths[at]) for at, cell in enumerate(row))
        yield f"  {'  '.join(cells)}".rstrip()
