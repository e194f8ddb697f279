"""Stage 6: check the inputs, replay the launches, and read the outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from time import perf_counter
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from numerics.contract import EXACT
from numerics.dtypes import Array, DType
from numerics.errors import unknown
from registry.graph import TensorGraph
from registry.meaning import RunError, check_indices, constant_values
from registry.node import Constant, Input, Value
from registry.ops import Reshape
from registry.text import printable
from registry.types import Rows, show
from shims.planner.compile import Schedule, Step
from shims.planner.load import Residence
from shims.protocol import LaunchFailed, Layout, Placed, Region, Timing


@dataclass(frozen=True)
class Feed:
    """Inputs that have been checked."""

    arrays: Mapping[Input, Array]
    rows: int


class InputChecker:
    """Finds all that is wrong with inputs before any kernel runs."""

    def __init__(self, graph: TensorGraph) -> None:
        self._inputs = {x.key: x for x in graph.inputs}
        self._limits: dict[Input, int] = {}
        for op in graph.ops:
            for index, size in op.indices().items():
                while isinstance(index, Reshape):
                    index = index.x
                if isinstance(index, Input):
                    self._limits[index] = min(size, self._limits.get(index, size))

    def __call__(self, inputs: Mapping[str, ArrayLike]) -> Feed:
        if not isinstance(inputs, Mapping):
            raise RunError(f"the inputs are a mapping from name to array; the names are {', '.join(self._inputs)}")
        for name in inputs.keys() - self._inputs.keys():
            raise RunError(unknown("input", name, self._inputs))
        arrays, rows = {}, None
        for name, x in self._inputs.items():
            if name not in inputs:
                raise RunError(f"the input {name!r}, {x.type}, is missing")
            array = arrays[x] = converted(f"input {name!r}", inputs[name], x.type.dtype)
            for dim, size in zip(x.type.shape, array.shape, strict=False):
                if isinstance(dim, Rows) and rows is None:
                    rows = size
                    if not dim.least <= size <= dim.most:
                        raise RunError(f"input {name!r} has {size} rows; this plan takes {dim.least} to {dim.most}")
            if array.shape != x.type.at(rows or 1):
                wanted = x.type.shape if rows is None else x.type.at(rows)
                raise RunError(f"input {name!r} has the shape {show(array.shape)}, not {show(wanted)}")
            if x in self._limits:
                check_indices(f"input {name!r}", array, self._limits[x])
        return Feed(arrays, rows or 1)


def converted(what: str, given: ArrayLike, dtype: DType) -> Array:
    """Any real numbers may become floats. Integers and bools must keep their values."""
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise RunError(f"{what} is not an array: {error}") from None
    if array.dtype == dtype.numpy:
        return array
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise RunError(f"{what} holds {array.dtype}, not {dtype}")
    with np.errstate(all="ignore"):
        result = array.astype(dtype.numpy)
    if not dtype.is_float and (changed := array[result != array]).size:
        raise RunError(f"{what} holds {changed[0]}, which is not a value of {dtype}")
    return result


class Executor:
    """A loaded schedule. The caller holds the residence's lock."""

    def __init__(self, schedule: Schedule, residence: Residence) -> None:
        self.schedule, self._residence = schedule, residence
        self._contract = residence.chip.contract or EXACT
        residence.load(regions(schedule))
        self._device = residence.device
        self._programs: dict[tuple[Step, ...], object] = {}
        self._singles: dict[tuple[Step, ...], list[object]] = {}
        self._segments = [tuple(steps) for _, steps in groupby(schedule.steps, lambda step: step.emulated)]
        for segment in self._segments:
            if not segment[0].emulated:
                self._program(segment)

    def run(self, feed: Feed) -> dict[str, Array]:
        self.begin(feed)
        for segment in self._segments:
            self.perform(segment, feed.rows)
        return self.outputs(feed.rows)

    def begin(self, feed: Feed) -> None:
        for x, array in feed.arrays.items():
            self.write(self.schedule.places[x], array)

    def perform(self, steps: tuple[Step, ...], rows: int) -> None:
        """Run neighbouring steps, of which all or none are emulated."""
        if steps[0].emulated:
            for step in steps:
                self._emulate(step, rows)
            return
        try:
            self._device.replay(self._program(steps), rows)
            self._device.synchronize()
        except LaunchFailed as failure:
            raise _named(failure, steps) from failure

    def timed(self, rows: int) -> dict[Step, list[float]]:
        """Run every step in order, and give the seconds of each of its launches, or of its emulation."""
        seconds: dict[Step, list[float]] = {}
        for segment in self._segments:
            if segment[0].emulated:
                for step in segment:
                    began = perf_counter()
                    self._emulate(step, rows)
                    seconds[step] = [perf_counter() - began]
            else:
                times = iter(self._launch_times(segment, rows))
                seconds.update((step, [next(times) for _ in step.launches]) for step in segment)
        return seconds

    def outputs(self, rows: int) -> dict[str, Array]:
        """Floats have their declared type, unless the chip computes in float64."""
        exact = self._contract.default.result is DType.F64
        results = {}
        for name, value in self.schedule.graph.outputs.items():
            dtype = DType.F64 if exact and value.type.dtype.is_float else value.type.dtype
            array = self.value(value, rows).astype(dtype.numpy, order="C", copy=isinstance(value, Constant))
            results[name] = array if array.flags.writeable else array.copy()
        return results

    def value(self, value: Value, rows: int) -> Array:
        """What a value holds now. It is meaningful from the step that computes it to the last that reads it."""
        if isinstance(value, Constant):
            return constant_values(value)
        return self.read(self.schedule.places[value], rows)

    def read(self, placed: Placed, rows: int) -> Array:
        layout = cast(Layout, placed.layout)
        return layout.unpack(self._device.download(placed.buffer.part(0, layout.extent(rows))), rows)

    def write(self, placed: Placed, values: Array) -> None:
        data = cast(Layout, placed.layout).pack(values)
        self._device.upload(placed.buffer.part(0, data.nbytes), data)

    def _emulate(self, step: Step, rows: int) -> None:
        results = self._residence.emulator(step.op, lambda x: self.value(x, rows), rows)
        for result, values in zip(step.op.results, results, strict=True):
            self.write(self.schedule.places[result], values)

    def _launch_times(self, steps: tuple[Step, ...], rows: int) -> Sequence[float]:
        launches = [launch for step in steps for launch in step.launches]
        seconds: list[float] = []
        try:
            if isinstance(self._device, Timing):
                seconds += self._device.replay_timed(self._program(steps), rows)
            else:
                if steps not in self._singles:
                    self._singles[steps] = [self._device.bind([launch]) for launch in launches]
                for program in self._singles[steps]:
                    began = perf_counter()
                    self._device.replay(program, rows)
                    self._device.synchronize()
                    seconds.append(perf_counter() - began)
        except LaunchFailed as failure:
            failure.index += len(seconds)
            raise _named(failure, steps) from failure
        if len(seconds) != len(launches):
            raise RunError(f"replay_timed() gave {len(seconds)} times for {len(launches)} launches")
        return seconds

    def _program(self, steps: Sequence[Step]) -> object:
        key = tuple(steps)
        if key not in self._programs:
            self._programs[key] = self._device.bind([launch for step in steps for launch in step.launches])
        return self._programs[key]


def _named(failure: LaunchFailed, steps: Sequence[Step]) -> RunError:
    step, launch = [(step, launch) for step in steps for launch in step.launches][failure.index]
    return RunError(f"{printable(step.name)}: the launch {launch.name} failed: {failure}")


def regions(schedule: Schedule) -> Iterator[Region]:
    """All the memory that a schedule uses, with repeats."""
    yield schedule.arena
    yield from (schedule.places[state].buffer.region for state in schedule.graph.states)
    yield from (placed.buffer.region for step in schedule.steps if step.site for placed in step.site.operands)
