"""Does each launch keep the chip's contract, and how far do the numbers drift in the end?"""

from collections.abc import Iterable, Mapping

from numpy.typing import ArrayLike

from numerics import ShimsError, unknown
from registry.ir import TensorGraph, printable, without_layer
from shims.models.model import Model
from shims.planner.chip import as_names
from shims.protocol import Shim
from shims.tools.check.launches import Inspector
from shims.tools.check.report import CheckReport, PlanCheck, Setting, SweepReport
from shims.tools.check.trial import trial_of

__all__ = ["CheckReport", "SweepReport", "check", "sweep"]


def check(
    subject: Model | TensorGraph,
    shim: Shim,
    *,
    inputs: Mapping[str, ArrayLike] | None = None,
    tokens: int | None = None,
    context: int | None = None,
    seed: int = 0,
    held: Iterable[str] = (),
    launch: str | None = None,
    name: str | None = None,
) -> CheckReport:
    """Hold each launch of the unchanged plan to its bound, on the operands that it really meets.

    A graph runs once, on `inputs` or on random ones. A model takes `tokens` of sample text through its prefill
    plan, and the next few through its decode plan. `launch` checks only the launches of that name, in which
    `*` may stand for a layer's number.
    """
    trial = trial_of(subject, inputs, tokens, context, seed)
    run = trial.on(shim, held)
    names = dict.fromkeys(each.name for plan in run.plans.values() for each in plan.launches)
    chosen = {each for each in names if launch is None or launch in (each, without_layer(each))}
    if launch is not None and not chosen:
        raise ShimsError(unknown("launch", launch, dict.fromkeys(map(without_layer, names))))

    inspector = Inspector(None if launch is None else chosen)
    finished = all(inspector.follow(plan, run.plans[plan], feed) for plan, feed in run.feeds())
    agreements = run.agreements() if finished and launch is None else {}
    first = next(iter(run.plans.values()))
    return CheckReport(
        model=printable(name or trial.name),
        chip=first.chip,
        contract=first.contract,
        fallback=first.fallback,
        fallback_contract=first.fallback_contract,
        held=first.held,
        plans=tuple(
            PlanCheck(name=plan, rows=inspector.rows[plan], launches=tuple(found.values()), end=agreements.get(plan))
            for plan, found in inspector.found.items()
            if found or launch is None
        ),
    )


def sweep(
    subject: Model | TensorGraph,
    shims: Mapping[str, Shim],
    *,
    inputs: Mapping[str, ArrayLike] | None = None,
    tokens: int | None = None,
    context: int | None = None,
    seed: int = 0,
    held: Iterable[str] = (),
    name: str | None = None,
) -> SweepReport:
    """End-to-end accuracy beside speed, for each of some chips or settings of one. `shims` gives each a label."""
    trial, held = trial_of(subject, inputs, tokens, context, seed), as_names(held)

    def measured(label: str, shim: Shim) -> Setting:
        try:
            run = trial.on(shim, held)
            ends, seconds = run.agreements(), run.seconds()
        except ShimsError as error:
            return Setting(label=label, error=str(error))
        emulated = sum(each.emulated for plan in run.plans.values() for each in plan.launches)
        return Setting(label=label, ends=ends, seconds=seconds, emulated=emulated)

    settings = tuple(measured(label, shim) for label, shim in shims.items())
    return SweepReport(model=printable(name or trial.name), settings=settings)
