"""The host as a device: memory in this process, and launches on its threads."""

import mmap
import sys
from collections.abc import Callable, Sequence
from itertools import groupby
from math import lcm
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from numerics import Bytes, whole
from registry.ir import Buffer, Launch, Region, RunError
from shims.protocol import LaunchFailed, Relocatable
from shims.runtime.launches import NativeLaunch, PythonLaunch
from shims.runtime.machine import usable_memory

if TYPE_CHECKING:
    from shims.runtime.cache import Variant
    from shims.runtime.table import LaunchTable

ALIGNMENT = 64

NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
"""MAP_NORESERVE, which Python names only from 3.13."""


class Stretch(NamedTuple):
    """Launches that one call runs. A program is a list of these."""

    first: int
    run: Callable[[int], None]
    timed: Callable[[int], list[float]]

    @staticmethod
    def alone(index: int, run: Callable[[int], None]) -> "Stretch":
        def timed(rows: int) -> list[float]:
            began = perf_counter()
            run(rows)
            return [perf_counter() - began]

        return Stretch(index, run, timed)


def _zeros(nbytes: int) -> Bytes:
    """Past the machine's memory, addresses alone: `why` can bind launches to them, and loading has refused by then."""
    try:
        return np.zeros(nbytes, np.uint8)
    except MemoryError:
        return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | NO_RESERVE), np.uint8)


class HostDevice:
    """Runs `KernelLaunch`, `CLaunch` and `PythonLaunch`. Neighbouring native launches replay without the GIL."""

    def __init__(self, threads: int = 1, alignment: int = ALIGNMENT) -> None:
        self.threads, self._alignment = whole("threads", threads, least=1), lcm(alignment, ALIGNMENT)
        self._memory: dict[Region, Bytes] = {}
        self._entries: dict[Variant, int] = {}

    def __init_subclass__(cls) -> None:
        """A subclass that replays in its own way does not inherit the host's clock, nor its way to relocate."""
        if "replay" in vars(cls) and "replay_timed" not in vars(cls):
            cls.replay_timed = None  # type: ignore[assignment, method-assign]
        if vars(cls).keys() & {"bind", "replay", "synchronize"} and "bind_relocatable" not in vars(cls):
            cls.bind_relocatable = None  # type: ignore[assignment, method-assign]

    def capacity(self) -> int | None:
        return usable_memory()

    def allocate(self, region: Region) -> None:
        try:
            block = _zeros(region.nbytes + self._alignment)
        except (OSError, OverflowError):
            raise RunError(f"out of memory: cannot allocate {region.nbytes:,} bytes for {region.name}") from None
        self._memory[region] = block[-block.ctypes.data % self._alignment :][: region.nbytes]

    def free(self, region: Region) -> None:
        del self._memory[region]

    def view(self, buffer: Buffer) -> Bytes:
        """The buffer itself, not a copy."""
        return self._memory[buffer.region][buffer.offset : buffer.offset + buffer.nbytes]

    def address(self, region: Region) -> int:
        return self._memory[region].ctypes.data

    def upload(self, buffer: Buffer, data: Bytes) -> None:
        self.view(buffer)[:] = data

    def download(self, buffer: Buffer) -> Bytes:
        return self.view(buffer).copy()

    def bind(self, launches: Sequence[Launch]) -> object:
        for launch in launches:
            if not isinstance(launch, NativeLaunch | PythonLaunch):
                raise RunError(f"the host runs KernelLaunch, CLaunch and PythonLaunch, not {type(launch).__name__}")
        program: list[Stretch] = []
        for native, group in groupby(enumerate(launches), lambda item: isinstance(item[1], NativeLaunch)):
            run = dict(group)
            if native:
                table = self._table(cast(list[NativeLaunch], list(run.values())))
                program.append(Stretch(min(run), table.replay, table.timed))
            else:
                program += [Stretch.alone(at, cast(PythonLaunch, each).bound(self.view)) for at, each in run.items()]
        return program

    def bind_relocatable(self, launches: Sequence[Launch], movable: Sequence[Region]) -> Relocatable | None:
        native = [launch for launch in launches if isinstance(launch, NativeLaunch)]
        return self._table(native, movable).replay_at if 0 < len(native) == len(launches) else None

    def replay(self, program: object, rows: int) -> None:
        for first, run, _ in cast(list[Stretch], program):
            try:
                run(rows)
            except LaunchFailed as failure:
                failure.index += first
                raise

    def replay_timed(self, program: object, rows: int) -> Sequence[float]:
        seconds: list[float] = []
        for first, _, timed in cast(list[Stretch], program):
            try:
                seconds += timed(rows)
            except LaunchFailed as failure:
                failure.index += first
                raise
        return seconds

    def synchronize(self) -> None:
        """`replay` returns only when its launches have finished."""

    def close(self) -> None:
        self._memory.clear()

    def _table(self, launches: Sequence[NativeLaunch], movable: Sequence[Region] = ()) -> "LaunchTable":
        from shims.runtime.table import LaunchTable  # numba is loaded only for chips that have kernels

        return LaunchTable(launches, self.view, self.threads, self._entries, movable)
