"""A check and a sweep as text."""

from collections.abc import Iterator
from functools import reduce

from registry.bounds.verdict import UNDECLARED
from registry.text import printable
from shims.planner.explain import describe
from shims.tools.check.report import Agreement, CheckReport, LaunchCheck, PlanCheck, SweepReport
from shims.tools.tables import by_layer, counted, table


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
    heading = "setting", "plan", "rows", "drift", "KL", "same top", "speed"
    return "\n".join([report.model, *table(heading, rows, "<<>>>>>"), *notes])


def _plan(plan: PlanCheck) -> Iterator[str]:
    """Launches that differ only in their layer share a line, with the worst of their figures."""
    rows = []
    for name, group in by_layer(plan.launches, lambda each: each.name, lambda each: (each.emulated, each.within)):
        worst = reduce(LaunchCheck.worse, group)
        figures = map(_figure, (worst.error, worst.bound, worst.ratio, worst.drift))
        rows.append((name, "emulated" if worst.emulated else "kernel", *figures, "" if worst.within else "BROKEN"))
    yield f"{plan.name} plan, {counted(plan.rows, 'row')}"
    yield from table(("launch", "run as", "error", "bound", "ratio", "drift", ""), rows, "<<>>>><")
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
