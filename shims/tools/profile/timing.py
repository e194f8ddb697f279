"""Whole runs of a plan with every launch timed, so that each meets the caches as it would in use."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median
from time import perf_counter

from numerics import Array
from shims.planner.compile import Step
from shims.planner.plan import Plan

ENOUGH_SECONDS, MOST_RUNS = 2.0, 200


@dataclass(frozen=True)
class Times:
    """Medians, in seconds."""

    rows: int
    runs: int
    whole: float
    """Of an ordinary run, of which one follows each timed run."""
    steps: Mapping[Step, list[float]]
    """Of each of a step's launches, or of its emulation."""


def timed(plan: Plan, inputs: Mapping[str, Array], runs: int | None = None, enough: float = ENOUGH_SECONDS) -> Times:
    """Of `runs` runs, or of as many as take `enough` seconds. The plan should have run once already."""
    wholes: list[float] = []
    each: list[dict[Step, list[float]]] = []
    while len(each) < (runs or MOST_RUNS) and (runs or 2 * sum(wholes) < enough):
        with plan.stepping(inputs) as (executor, rows):
            each.append(executor.timed(rows))
        began = perf_counter()
        plan.run(inputs)
        wholes.append(perf_counter() - began)
    steps = {step: list(map(median, zip(*(run[step] for run in each), strict=True))) for step in each[0]}
    return Times(rows, len(each), median(wholes), steps)
