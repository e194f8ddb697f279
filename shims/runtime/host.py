"""The host as a device: memory in this process, and launches on its threads."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import cast

import numpy as np

from numerics.dtypes import Bytes
from registry.meaning import RunError
from shims.protocol import Buffer, Launch, LaunchFailed, Region
from shims.runtime.launches import NativeLaunch, PythonLaunch
from shims.runtime.machine import usable_memory

ALIGNMENT = 64
Program = list[tuple[int, Callable[[int], None]]]
"""Runs of launches, each with the index of its first."""


class HostDevice:
    """Runs `KernelLaunch`, `CLaunch` and `PythonLaunch`. Neighbouring native launches replay without the GIL."""

    def __init__(self, threads: int = 1) -> None:
        self.threads = threads
        self._memory: dict[Region, Bytes] = {}

    def capacity(self) -> int | None:
        return usable_memory()

    def allocate(self, region: Region) -> None:
        try:
            block = np.zeros(region.nbytes + ALIGNMENT, np.uint8)
        except MemoryError:
            raise RunError(f"out of memory: cannot allocate {region.nbytes:,} bytes for {region.name}") from None
        self._memory[region] = block[-block.ctypes.data % ALIGNMENT :][: region.nbytes]

    def free(self, region: Region) -> None:
        del self._memory[region]

    def view(self, buffer: Buffer) -> Bytes:
        """The buffer itself, not a copy."""
        return self._memory[buffer.region][buffer.offset : buffer.offset + buffer.nbytes]

    def upload(self, buffer: Buffer, data: Bytes) -> None:
        self.view(buffer)[:] = data

    def download(self, buffer: Buffer) -> Bytes:
        return self.view(buffer).copy()

    def bind(self, launches: Sequence[Launch]) -> object:
        from shims.runtime.table import LaunchTable  # numba is loaded only for chips that have kernels

        for launch in launches:
            if not isinstance(launch, NativeLaunch | PythonLaunch):
                raise RunError(f"the host runs KernelLaunch, CLaunch and PythonLaunch, not {type(launch).__name__}")
        program: Program = []
        for native, group in groupby(enumerate(launches), lambda item: isinstance(item[1], NativeLaunch)):
            run = dict(group)
            if native:
                table = LaunchTable(cast(list[NativeLaunch], list(run.values())), self.view, self.threads)
                program.append((min(run), table.replay))
            else:
                program += [(index, cast(PythonLaunch, launch).bound(self.view)) for index, launch in run.items()]
        return program

    def replay(self, program: object, rows: int) -> None:
        for first, run in cast(Program, program):
            try:
                run(rows)
            except LaunchFailed as failure:
                failure.index += first
                raise

    def synchronize(self) -> None:
        """`replay` returns only when its launches have finished."""

    def close(self) -> None:
        self._memory.clear()
