"""Stage 5: weights and state on the device. Plans that share a residence share both."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property

from numerics.contract import EXACT
from numerics.errors import ShimsError, whole
from numerics.tensor import Tensor
from registry.emulation import Emulator
from registry.meaning import RunError
from registry.node import Constant, State
from registry.types import TensorType
from shims import progress
from shims.planner.arena import aligned
from shims.planner.chip import Chip
from shims.planner.record import PlanError
from shims.protocol import Buffer, Device, Layout, Packing, Placed, Region
from shims.runtime.machine import usable_cores

MOST_PACKERS = 8


class Residence:
    """Places are handed out at plan time; memory is allocated and filled when a plan first needs it."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.fallback = None if chip.fallback is None else Residence(chip.fallback)
        self.alignment = whole(f"{chip.name}: alignment()", chip.ask(chip.link.alignment), least=1)
        self.lock = threading.RLock()
        self.emulator = Emulator(chip.contract or EXACT)
        self.states: dict[str, Placed] = {}
        self._constants: dict[tuple[Tensor, TensorType, Packing], Placed] = {}
        self._contents: dict[Region, list[tuple[Tensor, Packing, Buffer]]] = {}
        self._resident: set[Region] = set()
        self._released: list[Region] = []
        _residences.add(self)

    @property
    def sides(self) -> tuple["Residence", ...]:
        """This one and the fallback's, so that `place.fallback` indexes them."""
        return (self,) if self.fallback is None else (self, self.fallback)

    @cached_property
    def device(self) -> Device:
        device = self.chip.having("device", self.chip.ask(self.chip.link.device), Device)
        weakref.finalize(self, _close, device, self._resident, os.getpid())
        return device

    @contextmanager
    def using(self, purpose: str) -> Iterator[Device]:
        """The device, so that a fault in its code is reported as the chip's."""
        try:
            yield self.device
        except (ShimsError, MemoryError):
            raise
        except Exception as error:
            raise RunError(f"{self.chip.name}: {purpose} failed: {type(error).__name__}: {error}") from error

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
            self._contents.setdefault(region, []).append((tensor, packing, buffer))
        return [self._constants[key] for key in keys]

    def load(self, regions: Iterable[Region]) -> None:
        self._free_released()
        missing = [region for region in dict.fromkeys(regions) if region not in self._resident]
        needed, capacity = sum(region.nbytes for region in (*missing, *self._resident)), self.device.capacity()
        if capacity is not None and needed > capacity:
            raise RunError(f"the plan needs {needed:,} bytes of memory, but {self.chip.name} has {capacity:,}")
        for region in missing:
            self.device.allocate(region)
            try:
                self._fill(self._contents.get(region, []))
            except BaseException:
                self.device.free(region)
                raise
            self._resident.add(region)

    def release(self, region: Region) -> None:
        """The collector may call this on any thread, so it never waits. What it cannot free, the next load does."""
        self._released.append(region)
        if self.lock.acquire(blocking=False):
            try:
                self._free_released()
            finally:
                self.lock.release()

    def _free_released(self) -> None:
        while self._released:
            if (region := self._released.pop()) in self._resident:
                self._resident.remove(region)
                self.device.free(region)

    def _fill(self, contents: Sequence[tuple[Tensor, Packing, Buffer]]) -> None:
        uploading = threading.Lock()

        def pack(tensor: Tensor, packing: Packing, buffer: Buffer) -> None:
            offset = 0
            for piece in packing.pieces(tensor):
                with uploading:
                    self.device.upload(buffer.part(offset, piece.nbytes), piece)
                    advance(piece.nbytes)
                offset += piece.nbytes

        with progress.task("packing weights", sum(buffer.nbytes for _, _, buffer in contents)) as advance:
            packers = ThreadPoolExecutor(min(usable_cores(), MOST_PACKERS))
            try:
                for job in [packers.submit(pack, *content) for content in contents]:
                    job.result()
            finally:
                packers.shutdown(cancel_futures=True)


def _close(device: Device, resident: set[Region], owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not close its parent's connection
        while resident:
            device.free(resident.pop())
        device.close()


def _renew_locks() -> None:
    """A thread that held a lock at a fork does not exist in the child."""
    for residence in _residences:
        residence.lock = threading.RLock()


_residences: weakref.WeakSet[Residence] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_locks)
