"""A plan run one step at a time, each held to its bound, with the unrounded run alongside."""

import math
from collections.abc import Container, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from numerics import Array
from registry.analysis.bounds import Verdict, judge
from registry.ir import Constant, Node, RunError, Value
from registry.ops import Reshape, is_view
from shims import progress
from shims.planner.compile import Step
from shims.planner.plan import Plan
from shims.planner.run.execute import Executor
from shims.tools.check.report import LaunchCheck
from shims.tools.check.unrounded import drift, unrounded
from shims.tools.placement import fused_parts, placement


class Inspector:
    """Follows runs of plans that share their state. A launch that runs more than once keeps its worst figures."""

    def __init__(self, only: Container[str] | None) -> None:
        self.found: dict[str, dict[str, LaunchCheck]] = {}
        self.rows: dict[str, int] = {}
        self._only = only
        self._states: dict[str, Array] = {}
        """As the unrounded run has left them."""

    def follow(self, name: str, plan: Plan, inputs: Mapping[str, ArrayLike]) -> bool:
        """Whether the run came to its end."""
        found = self.found.setdefault(name, {})
        with plan.stepping(inputs) as (executor, rows):
            self.rows[name] = self.rows.get(name, 0) + rows
            steps, shadow = executor.schedule.steps, _Shadow(executor, rows, self._states)
            with progress.task(f"checking the {name} plan", len(steps)) as advance:
                for step in steps:
                    wanted = self._only is None or step.name in self._only
                    try:
                        checked = _perform(step, executor, shadow, plan, judged=wanted)
                    except RunError as error:
                        failure = Verdict(False, str(error), error=math.inf, ratio=math.inf)
                        found[step.name] = _record(plan, step, failure, math.inf)
                        return False
                    if checked is not None:
                        found[step.name] = checked.worse(found.get(step.name, checked))
                    advance(1)
            self._states |= {state.key: shadow[value] for state, value in plan.graph.updates.items()}
        return True


class _Shadow:
    """The unrounded values of a plan's graph. Each is let go after the last step that reads it."""

    def __init__(self, executor: Executor, rows: int, states: Mapping[str, Array]) -> None:
        graph, self.rows = executor.schedule.graph, rows
        self._values: dict[Node, Array] = {x: executor.value(x, rows) for x in graph.inputs}
        for state in graph.states:
            self._values[state] = states.get(state.key, np.zeros(state.type.capacity, state.type.dtype.numpy))
        self._last = {_viewed(x): step for step in executor.schedule.steps for x in step.op.operands}
        self._lasting = {_viewed(value) for value in graph.updates.values()}

    def __getitem__(self, value: Value) -> Array:
        return self._values[_viewed(value)].reshape(value.type.at(self.rows))

    def perform(self, step: Step, constants: Mapping[Value, Array]) -> Sequence[Array]:
        operands = [constants[x] if x in constants else self[x] for x in step.op.operands]
        results = unrounded(step.op, operands, self.rows)
        self._values.update(zip(step.op.results, results, strict=True))
        for value in map(_viewed, step.op.operands):
            if self._last[value] is step and value not in self._lasting:
                self._values.pop(value, None)
        return results


def _viewed(value: Value) -> Value:
    while isinstance(value, Reshape) and is_view(value):
        value = value.x
    return value


def _perform(step: Step, executor: Executor, shadow: _Shadow, plan: Plan, judged: bool) -> LaunchCheck | None:
    op, rows = step.op, shadow.rows
    constants: dict[Value, Array] = {x: x.tensor.values() for x in op.operands if isinstance(x, Constant)}
    wanted = shadow.perform(step, constants)
    if not judged:
        executor.perform((step,), rows)
        return None
    # Read first: the step may overwrite an operand, and the arena may reuse its memory.
    operands = [constants[x] if x in constants and not x.type.quant else executor.value(x, rows) for x in op.operands]
    executor.perform((step,), rows)
    results = [executor.value(result, rows) for result in op.results]
    verdict = judge(op, operands, results, rows, plan.contract_of(step))
    return _record(plan, step, verdict, max(map(drift, results, wanted)))


def _record(plan: Plan, step: Step, verdict: Verdict, drifted: float) -> LaunchCheck:
    bounded = math.isfinite(verdict.bound)
    return LaunchCheck(
        **dict(placement(plan, step)),
        kernels=() if step.crosses else tuple(launch.name for launch in step.launches),
        parts=fused_parts(step.op),
        within=verdict.within,
        error=verdict.error,
        bound=verdict.bound if bounded else None,
        ratio=verdict.ratio if bounded else None,
        drift=drifted,
        reason=verdict.reason,
    )
