"""A profile as text."""

from collections.abc import Iterator, Sequence

from registry.text import printable
from shims.tools.profile.report import LaunchProfile, Limits, PlanProfile, ProfileReport
from shims.tools.tables import by_layer, counted, duration, figure, percent, table

HEADING = ("launch", "each", "in all", "share", "GB/s", "GOP/s", "at best", "of limit", "limit", "kernels")
ALIGN = "<>>>>>>><<"


def profile_text(report: ProfileReport) -> str:
    heading = f"{report.model} on {printable(report.chip)}\nlimits: {limits_text(report.limits)}"
    return "\n\n".join([heading, *("\n".join(_plan(plan)) for plan in report.plans), *notes(report)])


def limits_text(limits: Limits | None) -> str:
    if limits is None:
        return "none declared, and none measured"
    rates = limits.rates
    known = {
        "GB/s from memory": rates.memory_bytes,
        "GOP/s in floats": rates.float_ops,
        "GOP/s in int8": rates.int8_ops,
    }
    figures = ", ".join(f"{figure(rate / 1e9)} {unit}" for unit, rate in known.items() if rate)
    return f"{figures or 'none'} ({limits.source})"


def notes(report: ProfileReport) -> Iterator[str]:
    launches = [launch for plan in report.plans for launch in plan.launches]
    if emulated := sum(launch.emulated for launch in launches):
        yield f"Emulated launches: {emulated}. Their times are the emulator's, and say nothing of the chip."
    if report.clock == "host" and emulated < len(launches):
        yield "The device has no clock, so each launch's time includes a round trip from Python."


def run_text(plan: PlanProfile) -> str:
    """`1 row after 128 tokens: 5.10 ms a run, 196 tokens/s`"""
    after = f" after {counted(plan.position, 'token')}" if plan.position else ""
    real = plan.position is not None and not any(launch.emulated for launch in plan.launches)
    speed = f", {figure(plan.rows / plan.seconds)} tokens/s" if real else ""
    return f"{counted(plan.rows, 'row')}{after}: {duration(plan.seconds)} a run{speed} (median of {plan.runs})"


def slowest(plan: PlanProfile) -> list[tuple[str, list[LaunchProfile]]]:
    """Launches that differ only in their layer, together. Those that take longest come first."""
    groups = by_layer(plan.launches, lambda each: each.name, lambda each: tuple(kernel.name for kernel in each.kernels))
    return sorted(groups, key=lambda item: -sum(launch.seconds for launch in item[1]))


def rows(plan: PlanProfile) -> list[tuple[str, ...]]:
    whole = sum(launch.seconds for launch in plan.launches)
    return [
        *((label, *_figures(group, whole, len(group)), _kernels(group)) for label, group in slowest(plan)),
        ("all", *_figures(plan.launches, whole, None), ""),
    ]


def _plan(plan: PlanProfile) -> Iterator[str]:
    yield f"{plan.name} plan, {run_text(plan)}"
    yield from table(HEADING, rows(plan), ALIGN)


def _kernels(group: Sequence[LaunchProfile]) -> str:
    """With each one's share of the time, where an op has several."""
    seconds: dict[str, float] = {}
    for kernel in (kernel for launch in group for kernel in launch.kernels):
        seconds[kernel.name] = seconds.get(kernel.name, 0) + kernel.seconds
    whole = sum(seconds.values()) if len(seconds) > 1 else 0
    names = [f"{name} {each / whole:.0%}" if whole else name for name, each in seconds.items()]
    return ", ".join([*names, *["emulated"] * any(launch.emulated for launch in group)])


def _figures(group: Sequence[LaunchProfile], whole: float, count: int | None) -> tuple[str, ...]:
    seconds = sum(launch.seconds for launch in group)
    timed = seconds > 0 and not any(launch.emulated for launch in group)
    floors = [launch.least_seconds for launch in group if launch.least_seconds is not None]
    limits = {launch.limited_by for launch in group if launch.limited_by}
    return (
        duration(seconds / count) if count else "",
        duration(seconds),
        percent(seconds / whole if whole else None),
        figure(sum(launch.nbytes for launch in group) / seconds / 1e9 if timed else None),
        figure(sum(launch.operations for launch in group) / seconds / 1e9 if timed else None),
        duration(sum(floors) if floors else None),
        percent(sum(floors) / seconds if timed and floors else None),
        limits.pop() if len(limits) == 1 else "",
    )
