"""A caching allocator over a chip's `Device`. Torch knows each block by an address."""

from bisect import bisect, insort
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from math import lcm
from typing import cast

import numpy as np

from numerics.dtypes import Bytes
from numerics.errors import ShimsError
from shims.planner.arena import aligned
from shims.planner.load import Residence
from shims.protocol import Buffer, Region, Relocating
from shims.runtime.host import ALIGNMENT, HostDevice
from shims.torch.device.errors import DeviceError, OutOfMemory

SPARE = 64 << 20
"""Idle blocks are given back before the reserve would pass this, plus twice the most that was ever in use."""
NUMBERS = 1024
"""How many of the numbers that ops were given lately stay on the device."""


class Lease:
    """A block, for as long as this lives. The collector may end it on any thread, so that takes no lock."""

    __slots__ = "_memory", "_size", "address"

    def __init__(self, memory: "Memory", address: int, size: int) -> None:
        self._memory, self.address, self._size = memory, address, size
        memory.allocated += size

    def __del__(self) -> None:
        self._memory.allocated -= self._size
        self._memory.idle[self._size].append(self.address)


class Memory:
    """A device that has no addresses of its own borrows them from host memory that nothing touches."""

    def __init__(self, residence: Residence) -> None:
        self.allocated = self.peak = self.reserved = self.allocations = 0
        self.alignment = lcm(residence.alignment, 8)
        self.idle: defaultdict[int, list[int]] = defaultdict(list)
        self._residence, self._earlier_peak = residence, 0
        self._regions: dict[int, Region] = {}
        self._starts: list[int] = []
        relocates = getattr(residence.device, "bind_relocatable", None) is not None
        self._stand_in = None if relocates else HostDevice(alignment=self.alignment)
        self._smallest = lcm(self.alignment, ALIGNMENT)
        self._numbers: dict[bytes, int] = {}
        self._table = self._reserve(NUMBERS * self.alignment)
        self.reserved = 0

    def lease(self, nbytes: int) -> Lease:
        """Sizes are rounded up by at most an eighth, so that a tensor that grows can reuse blocks."""
        size = aligned(nbytes or 1, max(self._smallest, 1 << nbytes.bit_length() >> 4))
        try:
            address = self.idle[size].pop()
        except IndexError:
            address = self._fresh(size)
        lease = Lease(self, address, size)
        self.allocations += 1
        if self.allocated > self.peak:
            self.peak = self.allocated
        return lease

    def numbers(self, values: list[bytes]) -> list[int]:
        """Addresses that hold these bytes until the next call. The caller holds the residence's lock."""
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
            raise DeviceError(f"{nbytes:,} bytes at {address:#x} are not memory of {self._residence.chip.name}")
        return Buffer(self._regions[start], address - start, nbytes)

    def upload(self, address: int, data: Bytes) -> None:
        with self._residence.lock, self._residence.using("upload") as device:
            device.upload(self.buffer(address, data.nbytes), data)

    def download(self, address: int, nbytes: int) -> Bytes:
        with self._residence.lock, self._residence.using("download") as device:
            return device.download(self.buffer(address, nbytes))

    def reset_peak(self) -> None:
        self._earlier_peak, self.peak = max(self._earlier_peak, self.peak), self.allocated

    def trim(self) -> None:
        """Give the idle blocks back to the device."""
        with self._residence.lock:
            for size in list(self.idle):
                for address in _drained(self.idle[size]):
                    region = self._regions.pop(address)
                    del self._starts[bisect(self._starts, address) - 1]
                    self._residence.release(region)
                    if self._stand_in:
                        self._stand_in.free(region)
                    self.reserved -= size

    def _fresh(self, size: int) -> int:
        with self._residence.lock:
            if self.reserved + size > SPARE + 2 * max(self.peak, self._earlier_peak):
                self.trim()
            try:
                return self._reserve(size)
            except (ShimsError, MemoryError):
                self.trim()
            capacity, chip = self._residence.capacity, self._residence.chip.name
            if capacity is not None and self._residence.resident_bytes + size > capacity:
                used = f"{self._residence.resident_bytes:,} of its {capacity:,}"
                raise OutOfMemory(f"{chip} is out of memory: {size:,} bytes are wanted, and {used} are in use")
            return self._reserve(size)

    def _reserve(self, size: int) -> int:
        region = Region("a tensor", size)
        with self._residence.using("allocate") as device:
            self._residence.load([region])
            if self._stand_in:
                self._stand_in.allocate(region)
            address = cast(Relocating, self._stand_in or device).address(region)
        self._regions[address] = region
        insort(self._starts, address)
        self.reserved += size
        return address


def _drained(addresses: list[int]) -> Iterator[int]:
    """Other threads may take and return blocks meanwhile."""
    with suppress(IndexError):
        while True:
            yield addresses.pop()
