"""A caching allocator over a chip's `Device`. Torch knows each block by an address."""

from bisect import bisect, insort
from itertools import chain
from math import lcm
from typing import cast
from weakref import ref

import numpy as np

from numerics import Bytes, ShimsError
from registry.ir import Buffer, Region
from shims.planner.compile.arena import aligned
from shims.planner.run.load import DeviceContext
from shims.protocol import Relocating, implements
from shims.runtime.host import ALIGNMENT, HostDevice
from shims.torch.device.errors import DeviceError, OutOfMemory

SPARE = 64 << 20
"""Idle blocks are given back before the reserve would pass this, plus twice the most that was ever in use."""
NUMBERS = 1024
"""How many of the numbers that ops were given lately stay on the device."""


class Lease:
    """A block, for as long as this lives. Its end runs no Python, which could be on any thread or be interrupted."""

    __slots__ = "__weakref__", "address"
    address: int


class Memory:
    """A device that has no addresses of its own borrows them from host memory that nothing touches."""

    def __init__(self, context: DeviceContext) -> None:
        self._allocated = self.peak = self.reserved = self.allocations = 0
        self.alignment = lcm(context.alignment, 8)
        self._idle: dict[int, list[int]] = {}
        self._leased: dict[ref[Lease], tuple[int, int]] = {}
        self._ended: list[ref[Lease]] = []
        self.context, self._earlier_peak = context, 0
        self._regions: dict[int, Region] = {}
        self._starts: list[int] = []
        relocates = implements(context.device, Relocating)
        self._stand_in = None if relocates else HostDevice(alignment=self.alignment)
        self._smallest = lcm(self.alignment, ALIGNMENT)
        self._numbers: dict[bytes, int] = {}
        self._table = self._reserve(NUMBERS * self.alignment)
        self.reserved = 0

    def lease(self, nbytes: int) -> Lease:
        """Sizes are rounded up by at most an eighth, so that a tensor that grows can reuse blocks."""
        size = aligned(nbytes or 1, max(self._smallest, 1 << nbytes.bit_length() >> 4))
        lease = Lease()
        with self.context.lock:
            if self._ended:
                self._collect()
            idle = self._idle.get(size)
            lease.address = address = idle.pop() if idle else self._fresh(size)
            self._leased[ref(lease, self._ended.append)] = address, size
            self.allocations += 1
            self._allocated += size
            if self._allocated > self.peak:
                self.peak = self._allocated
        return lease

    @property
    def allocated(self) -> int:
        with self.context.lock:
            self._collect()
            return self._allocated

    def numbers(self, values: list[bytes]) -> list[int]:
        """Addresses that hold these bytes until the next call. The caller holds the device context's lock."""
        known = self._numbers
        if len(known) + len(values) > NUMBERS:
            known.clear()
        for value in values:
            if value not in known:
                address = self._table + len(known) * self.alignment
                self.upload(address, np.frombuffer(value, np.uint8))
                known[value] = address
        return [known[value] for value in values]

    def buffer(self, address: int, nbytes: int) -> Buffer:
        if not nbytes:
            return Buffer(self._regions[self._table], 0, 0)
        start = self._starts[bisect(self._starts, address) - 1]
        if not start <= address <= start + self._regions[start].nbytes - nbytes:
            raise DeviceError(f"{nbytes:,} bytes at {address:#x} are not memory of {self.context.chip.name}")
        return Buffer(self._regions[start], address - start, nbytes)

    def upload(self, address: int, data: Bytes) -> None:
        with self.context.lock, self.context.using("upload") as device:
            device.upload(self.buffer(address, data.nbytes), data)

    def download(self, address: int, nbytes: int) -> Bytes:
        with self.context.lock, self.context.using("download") as device:
            return device.download(self.buffer(address, nbytes))

    def reset_peak(self) -> None:
        self._earlier_peak, self.peak = max(self._earlier_peak, self.peak), self.allocated

    def trim(self) -> None:
        """Give the idle blocks back to the device."""
        with self.context.lock:
            self._collect()
            idle, self._idle = self._idle, {}
            for address in chain(*idle.values()):
                region = self._regions.pop(address)
                del self._starts[bisect(self._starts, address) - 1]
                self.reserved -= region.nbytes
                self.context.release(region)
                if self._stand_in:
                    self._stand_in.free(region)

    def _collect(self) -> None:
        while self._ended:
            address, size = self._leased.pop(self._ended.pop())
            self._allocated -= size
            self._idle.setdefault(size, []).append(address)

    def _fresh(self, size: int) -> int:
        if self.reserved + size > SPARE + 2 * max(self.peak, self._earlier_peak):
            self.trim()
        try:
            return self._reserve(size)
        except (ShimsError, MemoryError):
            self.trim()
        capacity, chip = self.context.capacity, self.context.chip.name
        if capacity is not None and self.context.resident_bytes + size > capacity:
            used = f"{self.context.resident_bytes:,} of its {capacity:,}"
            raise OutOfMemory(f"{chip} is out of memory: {size:,} bytes are wanted, and {used} are in use")
        return self._reserve(size)

    def _reserve(self, size: int) -> int:
        region = Region("a tensor", size)
        with self.context.using("allocate") as device:
            self.context.load([region])
            if self._stand_in:
                self._stand_in.allocate(region)
            address = cast(Relocating, self._stand_in or device).address(region)
        self._regions[address] = region
        insort(self._starts, address)
        self.reserved += size
        return address
