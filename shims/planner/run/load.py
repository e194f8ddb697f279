"""Stage 5: weights and state on the device. Plans that share a residence share both."""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TypeAlias

from numerics.contract import EXACT
from numerics.errors import ShimsError, whole
from numerics.tensor import Tensor
from registry.analysis.emulation import Emulator
from registry.ir.errors import RunError
from registry.ir.node import Constant, State
from registry.ir.site import Buffer, Layout, Packing, Placed, Region
from registry.ir.types import TensorType
from shims import progress
from shims.planner.chip import Chip
from shims.planner.compile.arena import aligned
from shims.planner.record import PlanError
from shims.protocol import Device
from shims.runtime import packed
from shims.runtime.machine import usable_cores

MOST_PACKERS = 8
FEW_BYTES = 1 << 16
"""Constants this small are packed sooner than a thread starts."""

Stored: TypeAlias = tuple[Tensor, TensorType, Packing]


class DeviceContext:
    """Places are handed out at plan time; memory is allocated and filled when a plan first needs it."""

    def __init__(self, chip: Chip, closed_at_exit: bool = True) -> None:
        self.chip, self._closed_at_exit = chip, closed_at_exit
        self.fallback = None if chip.fallback is None else DeviceContext(chip.fallback)
        self.alignment = whole(f"{chip.name}: alignment()", chip.ask(chip.link.alignment), least=1)
        self.lock = threading.RLock()
        self.emulator = Emulator(chip.contract or EXACT)
        self.states: dict[str, Placed] = {}
        self._constants: dict[Stored, Placed] = {}
        self._contents: dict[Region, dict[Stored, Buffer]] = {}
        self._resident: set[Region] = set()
        self.resident_bytes = 0
        self._readers: Counter[Region] = Counter()
        self._released: list[Region] = []
        self._left: list[Region] = []
        _residences.add(self)

    @property
    def sides(self) -> tuple["DeviceContext", ...]:
        """This one and the fallback's, so that `place.fallback` indexes them."""
        return (self,) if self.fallback is None else (self, self.fallback)

    @cached_property
    def device(self) -> Device:
        device = self.chip.having("device", self.chip.ask(self.chip.link.device), Device)
        weakref.finalize(self, _close, device, self._resident, os.getpid()).atexit = self._closed_at_exit
        return device

    @cached_property
    def capacity(self) -> int | None:
        return self.device.capacity()

    def using(self, purpose: str) -> "Using":
        return Using(self, purpose)

    def place_state(self, state: State, layout: Layout) -> Placed:
        buffer = Buffer(Region(state.key, layout.nbytes), 0, layout.nbytes)
        placed = self.states.setdefault(state.key, Placed(state.type, buffer, layout))
        if placed.type != state.type:
            raise PlanError(f"the state {state.key!r} is {state.type} here, but {placed.type} in the plan it shares")
        return placed

    def place_constants(self, wanted: Sequence[tuple[Constant, Packing]]) -> list[Placed]:
        """Those not yet placed go side by side in one new region, in the order in which they are read."""
        keys = [(constant.tensor, constant.type, packing) for constant, packing in wanted]
        offsets, size = {}, 0
        for key in dict.fromkeys(keys):
            if key not in self._constants:
                offsets[key] = size
                size += aligned(key[2].nbytes, self.alignment)
        region = Region("weights", size)
        for (tensor, type, packing), offset in offsets.items():
            buffer = Buffer(region, offset, packing.nbytes)
            self._constants[tensor, type, packing] = Placed(type, buffer, packing)
            self._contents.setdefault(region, {})[tensor, type, packing] = buffer
        return [self._constants[key] for key in keys]

    def keep_for(self, reader: object, regions: Iterable[Region]) -> None:
        """The constants among these regions stay for as long as any of their readers lives."""
        held = [region for region in dict.fromkeys(regions) if region in self._contents]
        if held:
            self._readers.update(held)
            weakref.finalize(reader, self._left.extend, held).atexit = False

    def load(self, regions: Iterable[Region]) -> None:
        self._forget_unread()
        self._free_released()
        missing = [region for region in dict.fromkeys(regions) if region not in self._resident]
        needed, capacity = self.resident_bytes + sum(region.nbytes for region in missing), self.capacity
        if capacity is not None and needed > capacity:
            raise RunError(f"the plan needs {needed:,} bytes of memory, but {self.chip.name} has {capacity:,}")
        for region in missing:
            self.device.allocate(region)
            try:
                self._fill(self._contents.get(region, {}))
            except BaseException:
                self.device.free(region)
                raise
            self._resident.add(region)
            self.resident_bytes += region.nbytes

    def release(self, region: Region) -> None:
        """The collector may call this on any thread, so it never waits. What it cannot free, the next load does."""
        self._released.append(region)
        if self.lock.acquire(blocking=False):
            try:
                self._free_released()
            finally:
                self.lock.release()

    def _forget_unread(self) -> None:
        while self._left:
            region = self._left.pop()
            self._readers[region] -= 1
            if not self._readers[region]:
                del self._readers[region]
                for key in self._contents.pop(region):
                    del self._constants[key]
                self._released.append(region)

    def _free_released(self) -> None:
        while self._released:
            if (region := self._released.pop()) in self._resident:
                self._resident.remove(region)
                self.resident_bytes -= region.nbytes
                self.device.free(region)

    def _fill(self, contents: Mapping[Stored, Buffer]) -> None:
        uploading, total = threading.Lock(), sum(buffer.nbytes for buffer in contents.values())
        jobs = [(tensor, packing, buffer) for (tensor, _, packing), buffer in contents.items()]

        def pack(tensor: Tensor, packing: Packing, buffer: Buffer) -> None:
            offset = 0
            for piece in packed.pieces(packing, tensor):
                with uploading:
                    self.device.upload(buffer.part(offset, piece.nbytes), piece)
                    advance(piece.nbytes)
                offset += piece.nbytes

        with progress.task("packing weights", total) as advance:
            if total <= FEW_BYTES:
                for job in jobs:
                    pack(*job)
                return
            packers = ThreadPoolExecutor(min(usable_cores(), MOST_PACKERS))
            try:
                for done in [packers.submit(pack, *job) for job in jobs]:
                    done.result()
            finally:
                packers.shutdown(cancel_futures=True)


class Using:
    """The device, so that a fault in its code is reported as the chip's."""

    def __init__(self, residence: DeviceContext, purpose: str) -> None:
        self._residence, self._purpose = residence, purpose

    def __enter__(self) -> Device:
        return self._residence.device

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, ShimsError | MemoryError):
            chip = self._residence.chip.name
            raise RunError(f"{chip}: {self._purpose} failed: {type(error).__name__}: {error}") from error


def _close(device: Device, resident: set[Region], owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not close its parent's connection
        while resident:
            device.free(resident.pop())
        device.close()


def _renew_locks() -> None:
    """A thread that held a lock at a fork does not exist in the child."""
    for residence in _residences:
        residence.lock = threading.RLock()


_residences: weakref.WeakSet[DeviceContext] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_locks)
