"""The `Device`: each of its methods is a request to the simulator."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import cast

import numpy as np

from shims import Buffer, Bytes, Launch, Region, RunError
from shims_simulator.build import executable
from shims_simulator.connection import Connection
from shims_simulator.knobs import SimulatorKnobs
from shims_simulator.wire import Command, Verb

HERTZ = 1e9


@dataclass
class Counters:
    uploads: int = 0
    bytes_uploaded: int = 0
    downloads: int = 0
    bytes_downloaded: int = 0
    binds: int = 0
    replays: int = 0


@dataclass(frozen=True, eq=False)
class Program:
    """Commands that lie in device memory for as long as this handle lives."""

    number: int


class SimulatorDevice:
    def __init__(self, knobs: SimulatorKnobs) -> None:
        self.counters = Counters()
        self._capacity = knobs.capacity
        self._numbers: dict[Region, int] = {}
        self._unused = count()
        with executable() as path:
            self._connection = Connection([str(path), str(knobs.capacity)], knobs.timeout)
        self.pid = self._connection.pid
        weakref.finalize(self, self._connection.close)  # at exit too, if nobody closes it

    def capacity(self) -> int:
        return self._capacity

    def allocate(self, region: Region) -> None:
        number = self._numbers.setdefault(region, next(self._unused))
        self._connection.ask(Verb.ALLOCATE, number, amount=region.nbytes)

    def free(self, region: Region) -> None:
        """This is called while cleaning up, perhaps after the simulator has died, so it waits for no answer."""
        self._connection.post(Verb.FREE, self._numbers.pop(region))

    def upload(self, buffer: Buffer, data: Bytes) -> None:
        if data.nbytes != buffer.nbytes:
            raise RunError(f"{data.nbytes} bytes cannot fill a buffer of {buffer.nbytes}")
        self._connection.ask(Verb.UPLOAD, self._numbers[buffer.region], buffer.offset, buffer.nbytes, data.tobytes())
        self.counters.uploads += 1
        self.counters.bytes_uploaded += buffer.nbytes

    def download(self, buffer: Buffer) -> Bytes:
        data = self._connection.ask(Verb.DOWNLOAD, self._numbers[buffer.region], buffer.offset, buffer.nbytes)
        self.counters.downloads += 1
        self.counters.bytes_downloaded += buffer.nbytes
        return np.frombuffer(data, np.uint8)

    def bind(self, launches: Sequence[Launch]) -> Program:
        stream = b"".join(cast(Command, launch).encoded(self._numbers) for launch in launches)
        program = Program(next(self._unused))
        weakref.finalize(program, self._connection.post, Verb.FREE, program.number)
        self._connection.ask(Verb.ALLOCATE, program.number, amount=len(stream))
        self._connection.ask(Verb.UPLOAD, program.number, amount=len(stream), data=stream)
        self.counters.binds += 1
        return program

    def replay(self, program: object, rows: int) -> None:
        self._cycles(program, rows)

    def replay_timed(self, program: object, rows: int) -> Sequence[float]:
        return [cycles / HERTZ for cycles in self._cycles(program, rows)]

    def synchronize(self) -> None:
        """`replay` has waited already. A device that only queues work waits here, and raises `LaunchFailed` here."""

    def close(self) -> None:
        self._connection.close()

    def _cycles(self, program: object, rows: int) -> Sequence[int]:
        reply = self._connection.ask(Verb.REPLAY, cast(Program, program).number, amount=rows)
        self.counters.replays += 1
        return memoryview(reply).cast("q")
