"""`plan(graph, shim)`, and the plan that it returns."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from numerics.contract import Contract
from numerics.dtypes import Array
from numerics.errors import unknown
from registry.classes import ClassId
from registry.graph import TensorGraph
from registry.meaning import RunError
from registry.types import show
from shims.planner import explain
from shims.planner.chip import Chip
from shims.planner.compile import Schedule, compile_graph
from shims.planner.execute import Executor, InputChecker, converted
from shims.planner.load import Residence
from shims.planner.optimize import optimize
from shims.planner.partition import partition
from shims.planner.prepare import prepare
from shims.planner.record import Decision, PlanError
from shims.planner.usage import Memory, memory
from shims.protocol import Device, Placed, Shim


@dataclass(frozen=True)
class PlannedLaunch:
    name: str
    """The name of its step. An op with several launches gives them all its name."""
    cls: ClassId
    kernel: str | None
    """`None` when the op is emulated."""

    @property
    def emulated(self) -> bool:
        return self.kernel is None


def plan(graph: TensorGraph, shim: Shim, *, held: Iterable[str] = (), share: "Plan | None" = None) -> "Plan":
    """Plan a graph for a chip. This compiles no kernel and reads no weight: the first run does.

    `held` names rules that must not fire. With `share`, both plans use one copy of each weight, and
    states of the same name are one state.
    """
    if not isinstance(graph, TensorGraph):
        raise PlanError(f"plan() takes a TensorGraph, not {type(graph).__name__}")
    chip = Chip(shim, held)
    if share is not None and share.chip != chip.name:
        raise PlanError(f"a plan for {chip.name} cannot share memory with one for {share.chip}")
    if share is not None and share.contract != chip.contract:
        raise PlanError(f"two plans for {chip.name} cannot share memory: the contracts differ")
    return staged(graph, chip, Residence(chip) if share is None else share._residence)


def staged(graph: TensorGraph, chip: Chip, residence: Residence) -> "Plan":
    record: list[Decision] = []
    prepared = prepare(graph, chip.contract)
    partitioned = partition(prepared, chip, record)
    optimized = optimize(partitioned, chip, record)
    with residence.lock:
        schedule = compile_graph(optimized, chip, residence, record)
    graphs = {"prepare": prepared, "partition": partitioned, "optimize": optimized}
    return Plan(chip, graphs, schedule, tuple(record), residence)


class Plan:
    """A graph lowered for one chip. Any thread may run it; runs of plans that share memory take turns."""

    def __init__(
        self,
        chip: Chip,
        graphs: Mapping[str, TensorGraph],
        schedule: Schedule,
        decisions: tuple[Decision, ...],
        residence: Residence,
    ) -> None:
        self.chip: str = chip.name
        self.contract: Contract | None = chip.contract
        self.held: tuple[str, ...] = chip.held
        self.decisions = decisions
        self.graph: TensorGraph = schedule.graph
        """The graph that runs: decomposed, fused and quantized."""
        self.stages: Mapping[str, explain.Stage] = explain.stages(graphs, schedule)
        self._schedule, self._residence = schedule, residence
        self._check = InputChecker(graphs["prepare"])
        self._executor: Executor | None = None
        weakref.finalize(self, residence.release, schedule.arena).atexit = False

    @property
    def schedule(self) -> Schedule:
        """For tools: the steps, and where their values lie."""
        return self._schedule

    @property
    def device(self) -> Device:
        """For tools: the connection on which it runs."""
        return self._residence.device

    @cached_property
    def launches(self) -> tuple[PlannedLaunch, ...]:
        return tuple(
            PlannedLaunch(step.name, step.op.cls, kernel)
            for step in self._schedule.steps
            for kernel in ([None] if step.emulated else [launch.name for launch in step.launches])
        )

    @cached_property
    def memory(self) -> Memory:
        return memory(self._schedule)

    def summary(self) -> str:
        """A few lines: the chip, its numerics, and counts of launches, bytes and decisions."""
        return explain.summary(self)

    def explain(self) -> str:
        """The summary, every decision and every launch, with repeated layers folded together."""
        return explain.account(self)

    def load(self) -> None:
        """Pack the weights and compile the kernels now, instead of in the first run."""
        with self._loaded():
            pass

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """The outputs, in new arrays. Inputs are checked before any kernel runs."""
        feed = self._check(inputs)
        with self._loaded() as executor:
            return executor.run(feed)

    @contextmanager
    def stepping(self, inputs: Mapping[str, ArrayLike]) -> Iterator[tuple[Executor, int]]:
        """For tools: a run that has its inputs, and its row count. The caller performs the steps, in order."""
        feed = self._check(inputs)
        with self._loaded() as executor:
            executor.begin(feed)
            yield executor, feed.rows

    def state(self, name: str) -> Array:
        """A copy of what a state holds now."""
        with self._loaded() as executor:
            return np.array(executor.read(self._state(name), 1))

    def set_state(self, name: str, values: ArrayLike) -> None:
        placed = self._state(name)
        array = converted(f"state {name!r}", values, placed.type.dtype)
        if array.shape != placed.type.shape:
            raise RunError(f"state {name!r} has the shape {show(placed.type.shape)}, not {show(array.shape)}")
        with self._loaded() as executor:
            executor.write(placed, array)

    def reset(self) -> None:
        """Set every state to zeros."""
        with self._loaded():
            for state in self.graph.states:
                self.set_state(state.key, np.zeros(state.type.capacity, state.type.dtype.numpy))

    def _state(self, name: str) -> Placed:
        states = {state.key: state for state in self.graph.states}
        if name not in states:
            raise RunError(unknown("state", name, states))
        return self._schedule.places[states[name]]

    @contextmanager
    def _loaded(self) -> Iterator[Executor]:
        with self._residence.lock:
            if self._executor is None:
                self._executor = Executor(self._schedule, self._residence)
            yield self._executor
