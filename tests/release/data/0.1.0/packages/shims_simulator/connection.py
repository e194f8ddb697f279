"""Requests to the simulator's process, and all that can go wrong on the way."""

import os
import signal
import socket
import subprocess
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from shims import LaunchFailed, RunError
from shims_simulator.wire import GREETING, REPLY, REQUEST, VERSION, Status, Verb


class _Errand(NamedTuple):
    message: tuple[bytes, ...]
    outcome: SimpleQueue[bytearray | Exception]


class Connection:
    """One thread, the courier, does all the talking.

    Python raises KeyboardInterrupt only in the main thread. So Ctrl-C stops a caller's waiting, but never the
    courier halfway through a message, and each reply still goes to the request that it answers.
    """

    def __init__(self, command: Sequence[str], timeout: float) -> None:
        self._timeout, self._owner = timeout, os.getpid()
        self._lost: str | None = None
        """Why the simulator can no longer be reached."""
        self._errands: SimpleQueue[_Errand | None] = SimpleQueue()
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                self._process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=theirs.fileno())
            except OSError as error:
                self._socket.close()
                raise RunError(f"the simulator cannot be started: {error}") from None
        self.pid = self._process.pid
        _connections.add(self)
        threading.Thread(target=self._deliver, name="simulator courier", daemon=True).start()

    def post(self, verb: Verb, region: int, offset: int = 0, amount: int = 0, data: bytes = b"") -> _Errand:
        """Queue a request. This neither waits nor fails, so the garbage collector may call it on any thread."""
        errand = _Errand((REQUEST.pack(verb, region, offset, amount), data), SimpleQueue())
        if self._lost is None:
            self._errands.put(errand)
        else:
            errand.outcome.put(RunError(self._lost))
        return errand

    def ask(self, verb: Verb, region: int, offset: int = 0, amount: int = 0, data: bytes = b"") -> bytearray:
        try:
            outcome = self.post(verb, region, offset, amount, data).outcome.get(timeout=self._timeout)
        except Empty:
            outcome = self._end(f"the simulator gave no answer in {self._timeout:g} seconds, and was ended")
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        """It holds nothing worth saving, so it is not asked to finish what it is doing."""
        if os.getpid() == self._owner:
            self._end("the simulator has been closed")
            self._errands.put(None)

    def disown(self) -> None:
        """In a forked child, whose requests would mingle with its parent's."""
        self._lost = f"the simulator belongs to process {self._owner}: after a fork, make a new plan"
        self._socket.close()

    def _end(self, why: str) -> RunError:
        """The first reason stands, for this request and every later one."""
        self._lost = self._lost or f"{why}. Its weights and state are lost: make a new plan to start another."
        self._process.kill()
        self._process.wait()
        return RunError(self._lost)

    def _deliver(self) -> None:
        with self._socket:
            with suppress(EOFError, OSError):  # the first errand will meet the same fault
                if (version := GREETING.unpack(self._receive(GREETING.size))[0]) != VERSION:
                    self._end(f"the simulator speaks version {version} of the protocol, not {VERSION}")
            while errand := self._errands.get():
                try:
                    errand.outcome.put(self._exchange(errand.message))
                except (EOFError, OSError):
                    errand.outcome.put(self._end(f"the simulator (process {self.pid}) {self._fate()}"))

    def _exchange(self, message: Sequence[bytes]) -> bytearray | Exception:
        for part in filter(len, message):
            self._socket.sendall(part)
        status, command, length = REPLY.unpack(self._receive(REPLY.size))
        payload = self._receive(length)
        if status == Status.DONE:
            return payload
        why = payload.decode(errors="replace")
        return LaunchFailed(command, why) if status == Status.FAULTED else RunError(f"the simulator refused: {why}")

    def _receive(self, length: int) -> bytearray:
        data = bytearray(length)
        missing = memoryview(data)
        while missing:
            if not (count := self._socket.recv_into(missing)):
                raise EOFError
            missing = missing[count:]
        return data

    def _fate(self) -> str:
        try:
            code = self._process.wait(timeout=1)
        except subprocess.TimeoutExpired:
            return "hung up"
        return f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with the status {code}"


def _disown_all() -> None:
    for connection in _connections:
        connection.disown()


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
