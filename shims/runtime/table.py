"""Native launches as a table of function addresses and argument blocks."""

import ctypes
import inspect
import struct
import time
from collections.abc import Iterator, Sequence
from functools import cache
from numbers import Integral
from typing import Any, cast

import numpy as np

from numerics.dtypes import DType
from registry.meaning import RunError
from registry.types import Rows
from shims.protocol import LaunchFailed, Placed
from shims.runtime import pool, replay
from shims.runtime.cache import Variant, addresses
from shims.runtime.launches import Argument, CLaunch, Count, KernelLaunch, NativeLaunch, Pointer, View
from shims.target import Static, host
from shims.vector.backend import OUT_OF_RANGE, RAISED, Kind
from shims.vector.frontend import Builtin, Routine

Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
USLEEP = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value or 0
CLOCK_GETTIME = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0
STATUSES = {OUT_OF_RANGE: "an index is out of range", RAISED: "it raised an exception"}


class LaunchTable:
    def __init__(self, launches: Sequence[NativeLaunch], view: View, threads: int) -> None:
        self._launches = tuple(launches)  # and so any ctypes callback among them stays alive
        self._threads = min(threads, max(launch.chunks for launch in launches)) or 1
        blocks = [argument_block(launch, view) for launch in launches]
        walker = Variant(replay.replay, (DType.I64, int, DType.I64, int, int, int), host())
        variants = [variant(launch) if isinstance(launch, KernelLaunch) else None for launch in launches]
        compiled = addresses([walker, *filter(None, variants)])
        self._walk = Entry(compiled[walker])

        self._arguments = np.array([slot for block in blocks for slot in block], np.int64)
        starts = self._arguments.ctypes.data + 8 * np.cumsum([0, *map(len, blocks[:-1])])
        self._table = np.array(
            [
                (compiled[form] if form else _address(cast(CLaunch, launch)), start, launch.chunks)
                for launch, form, start in zip(launches, variants, starts, strict=True)
            ],
            np.int64,
        )
        self._table_address = self._table.ctypes.data
        self._board = ctypes.c_int64 * replay.board_words(len(launches), self._threads)

    def replay(self, rows: int) -> None:
        self._run(self._board(), rows)

    def timed(self, rows: int) -> list[float]:
        """Each launch's seconds, from the end of the launch before to the end of its own last chunk."""
        board, stamps = self._board(), np.zeros((self._threads, len(self._launches), 2), np.int64)
        board[replay.CLOCK], board[replay.STAMPS] = CLOCK_GETTIME, stamps.ctypes.data
        began = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        self._run(board, rows)
        ends = np.maximum.accumulate([began, *(stamps @ (10**9, 1)).max(0)])
        return [int(nanoseconds) / 1e9 for nanoseconds in np.diff(ends)]

    def _run(self, board: "ctypes.Array[ctypes.c_int64]", rows: int) -> None:
        integers = 2 * len(self._launches), ctypes.addressof(board), 2 * self._threads, 2 * rows, 2 * USLEEP
        arguments = (ctypes.c_int64 * 6)(self._table_address, *integers)
        # A late worker still reads the table and the board, so its job holds on to them.
        pool.together(lambda thread: (self._walk(arguments, thread, rows), board), self._threads)
        if failed := board[replay.FAILED]:
            status = board[replay.STATUS]
            known = STATUSES if isinstance(self._launches[failed - 1], KernelLaunch) else {}
            raise LaunchFailed(failed - 1, known.get(status, f"it returned the status {status}"))


def variant(launch: KernelLaunch) -> Variant:
    return Variant(launch.kernel, tuple(map(_kind, _ordered(launch))), launch.target or host())


def argument_block(launch: NativeLaunch, view: View) -> list[int]:
    ours = isinstance(launch, KernelLaunch)

    def slots(argument: Argument) -> Iterator[int]:
        match argument:
            case tuple():
                yield from (slot for item in argument for slot in slots(item))
            case Placed():
                yield from slots(Pointer.to(argument))
            case Pointer(buffer, dtype, offset):
                yield 0 if buffer is None else view(buffer).ctypes.data + offset * dtype.itemsize
            case float() | np.floating():
                yield struct.unpack("q", struct.pack("d", argument))[0]
            case int() | Integral() if -(limit := 1 << 62 if ours else 1 << 63) <= int(argument) < limit:
                yield int(argument) * (2 if ours else 1)
            case Rows() if ours:
                yield 3
            case Count(times, rows) if ours:
                yield 2 * times + rows
            case _ if not (ours and isinstance(argument, Static | Builtin)):
                raise RunError(f"the launch {launch.name} cannot take the argument {argument!r}")

    return list(slots(_ordered(launch) if isinstance(launch, KernelLaunch) else launch.arguments))


@cache
def _parameters(kernel: Routine) -> tuple[str, ...]:
    return tuple(inspect.signature(kernel.function).parameters)[1:]


def _ordered(launch: KernelLaunch) -> tuple[Argument, ...]:
    if not isinstance(launch.kernel, Routine):
        raise RunError(f"a KernelLaunch takes a routine, not {launch.kernel!r}")
    names = _parameters(launch.kernel)
    if launch.arguments.keys() != set(names):
        raise RunError(f"after its chunk, {launch.name} takes {', '.join(names)}; not {', '.join(launch.arguments)}")
    return tuple(launch.arguments[name] for name in names)


def _kind(argument: Argument) -> Kind:
    match argument:
        case tuple():
            return tuple(map(_kind, argument))
        case Placed():
            return Pointer.to(argument).dtype
        case Pointer(_, dtype):
            return dtype
        case Static() | Builtin():
            return argument
    return float if isinstance(argument, float | np.floating) else int


def _address(launch: CLaunch) -> int:
    function: Any = getattr(launch.function, "ctypes", launch.function)
    if not isinstance(function, ctypes._CFuncPtr) or not function:  # type: ignore[attr-defined]
        raise RunError(f"the launch {launch.name} needs a ctypes function or a numba cfunc, not {launch.function!r}")
    return ctypes.cast(function, ctypes.c_void_p).value or 0
