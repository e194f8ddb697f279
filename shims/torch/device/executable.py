"""One op on one signature of arguments, planned for the chip; and the cache of such plans."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Generic, TypeVar

from numerics import ShimsError
from shims.planner.procedure import Procedure
from shims.planner.run.execute import named_failure
from shims.planner.run.load import DeviceContext
from shims.protocol import LaunchFailed
from shims.torch.device.errors import DeviceError
from shims.torch.device.memory import Memory
from shims.torch.device.traced import TracedGraph, result_of

T = TypeVar("T")
MOST_PLANS = 4096


class CachedExecutable:
    """The caller holds the device context's lock."""

    def __init__(self, traced: TracedGraph, context: DeviceContext, memory: Memory) -> None:
        graph, self.results, self.workspace = traced.graph, traced.results, 0
        self._procedure = None
        if any(x.type.size for x in (*graph.outputs.values(), *graph.updates)):
            self._procedure = procedure = Procedure(graph, context)
            graph, self.workspace = procedure.schedule.graph, procedure.workspace
            keys = map(int, (*(x.key for x in graph.inputs), *(x.key for x in graph.states), *graph.outputs))
            self._order = [*((key, traced.leads.get(key, 0)) for key in keys), (-1, 0)]
            self._replay = procedure.replay_at or partial(_bound_anew, procedure, memory)

    def run(self, addresses: Sequence[int]) -> None:
        """The addresses are in the traced graph's order, and then comes the workspace's."""
        if self._procedure:
            try:
                self._replay([addresses[at] - lead for at, lead in self._order])
            except LaunchFailed as failure:
                raise DeviceError(str(named_failure(failure, self._procedure.schedule.steps))) from None
            except ShimsError as error:
                raise DeviceError(str(error)) from error


def _bound_anew(procedure: Procedure, memory: Memory, addresses: Sequence[int]) -> None:
    sizes = [*(result_of(port.type).nbytes for port in procedure.ports), procedure.workspace]
    procedure.run([memory.buffer(address, size) for address, size in zip(addresses, sizes, strict=True)])


class Recent(Generic[T]):
    """A cache of two generations, so that a hit costs one look-up. What a whole generation never asks for goes."""

    def __init__(self, most: int = MOST_PLANS) -> None:
        self._most = most
        self._young: dict[Hashable, T] = {}
        self._old: dict[Hashable, T] = {}

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def get(self, key: Hashable) -> T | None:
        found = self._young.get(key)
        if found is None and (found := self._old.pop(key, None)) is not None:
            self.put(key, found)
        return found

    def put(self, key: Hashable, value: T) -> T:
        if 2 * len(self._young) >= self._most:
            self._old, self._young = self._young, {}
        self._young[key] = value
        return value

    def clear(self) -> None:
        self._old, self._young = {}, {}
