"""Where does the time go, and how near does each launch come to the device's limits?"""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from math import inf
from numbers import Real
from typing import Literal

from numpy.typing import ArrayLike

from numerics.dtypes import Array
from numerics.errors import ShimsError
from registry.graph import TensorGraph
from registry.text import printable
from shims import progress
from shims.models.arguments import whole
from shims.models.model import Model
from shims.planner.chip import Chip
from shims.planner.compile import Step
from shims.planner.plan import Plan
from shims.planner.work import Meter, Work
from shims.protocol import Rated, Rates, Shim, Timing
from shims.runtime.host import HostDevice
from shims.tools.check.trial import trial_of
from shims.tools.profile.report import KernelTime, LaunchProfile, Limits, PlanProfile, ProfileReport
from shims.tools.profile.timing import timed

__all__ = ["ProfileReport", "profile"]


def profile(
    subject: Model | TensorGraph,
    shim: Shim,
    *,
    inputs: Mapping[str, ArrayLike] | None = None,
    tokens: int | None = None,
    context: int | None = None,
    runs: int | None = None,
    seed: int = 0,
    held: Iterable[str] = (),
    name: str | None = None,
) -> ProfileReport:
    """Time each launch within whole runs: `runs` of them, or about two seconds' worth for each plan.

    A graph runs on `inputs`, or on random ones. A model takes a prompt of `tokens`; the wide plan is timed on
    its last full chunk, and the narrow one on the token that follows.
    """
    runs = None if runs is None else whole("runs", runs, least=1)
    trial = trial_of(subject, inputs, tokens, context, seed)
    run = trial.on(shim, held)
    first, feeds = next(iter(run.plans.values())), list(run.feeds())
    limits = _limits(shim, first)
    for plan, feed in feeds:
        run.plans[plan].run(feed)

    profiles = []
    with progress.task("timing", len(run.plans)) as advance:
        for plan in run.plans:
            feed = max((feed for each, feed in reversed(feeds) if each == plan), key=_elements)
            times = timed(run.plans[plan], feed, runs)
            meter = Meter(feed, times.rows)
            launches = tuple(_launch(step, each, meter.step(step), limits) for step, each in times.steps.items())
            position = int(feed["positions"][0]) if isinstance(subject, Model) else None
            profiles.append(
                PlanProfile(
                    name=plan,
                    rows=times.rows,
                    position=position,
                    runs=times.runs,
                    seconds=times.whole,
                    launches=launches,
                )
            )
            advance(1)
    return ProfileReport(
        model=printable(name or trial.name),
        chip=first.chip,
        limits=limits,
        clock="device" if isinstance(first.device, Timing) else "host",
        plans=tuple(profiles),
    )


def _elements(feed: Mapping[str, Array]) -> int:
    return sum(array.size for array in feed.values())


def _limits(shim: Shim, plan: Plan) -> Limits | None:
    """As the chip declares them; or the host's, if its kernels run there."""
    if isinstance(shim, Rated):
        rates = Chip(shim).ask(shim.rates)
        if not isinstance(rates, Rates):
            raise ShimsError(f"{plan.chip}: rates() answered {rates!r}, not Rates(...)")
        for field, rate in asdict(rates).items():
            if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) < inf):
                raise ShimsError(f"{plan.chip}: rates() gave {field}={rate!r}; a rate is a positive number, or None")
        return Limits(source="declared", rates=rates)
    device, has_kernels = plan.device, not all(launch.emulated for launch in plan.launches)
    if has_kernels and isinstance(device, HostDevice) and isinstance(device, Timing):
        from shims.tools.profile.peaks import host_rates  # this loads numba

        return Limits(source="measured", rates=host_rates(device.threads))
    return None


def _launch(step: Step, seconds: list[float], work: Work, limits: Limits | None) -> LaunchProfile:
    rates = limits.rates if limits else Rates()
    floors: dict[Literal["memory", "arithmetic"], float] = {}
    if rates.memory_bytes:
        floors["memory"] = work.nbytes / rates.memory_bytes
    if arithmetic := rates.int8_ops if work.words else rates.float_ops:
        floors["arithmetic"] = work.operations * max(1, work.words) / arithmetic
    kernels = zip(step.launches, seconds, strict=False)
    return LaunchProfile(
        name=step.name,
        cls=step.op.cls,
        emulated=step.emulated,
        kernels=tuple(KernelTime(name=launch.name, seconds=each) for launch, each in kernels),
        seconds=sum(seconds),
        nbytes=work.nbytes,
        operations=work.operations,
        least_seconds=max(floors.values(), default=None),
        limited_by=max(floors, key=floors.__getitem__, default=None),
    )
