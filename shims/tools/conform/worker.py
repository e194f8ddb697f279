"""Cases run in a child process, so that a crash or a hang is one case's failure.

The child is forked, so the chip may be any object. Only the child opens the chip's device.
"""

import faulthandler
import gc
import os
import resource
import signal
import sys
import traceback
import warnings
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn, Self, cast

from shims import progress
from shims.protocol import NoDevice
from shims.tools.conform.case import Case
from shims.tools.conform.case_runner import CaseRunner, Outcome
from shims.tools.conform.casefile import decode, encode

SECONDS_TO_CLOSE = 5


class Worker:
    def __init__(self, runner: CaseRunner, timeout: float) -> None:
        self._runner, self._timeout = runner, timeout
        self._child: tuple[int, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stop(patience=0 if kind else SECONDS_TO_CLOSE)

    def __call__(self, case: Case) -> Outcome:
        _, pipe = self._child = self._child or self._start()
        arrays = encode(case)
        try:
            pipe.send(arrays)
            if not pipe.poll(self._timeout):
                self._stop(patience=0)
                return Outcome("failed", f"it did not finish in {self._timeout:g} seconds", "timeout")
            outcome, culprit = pipe.recv()
        except (EOFError, OSError):
            return Outcome("failed", _ending(self._stop(SECONDS_TO_CLOSE)), "crash")
        if isinstance(outcome, NoDevice):
            raise outcome
        if isinstance(outcome, str):
            raise RuntimeError(f"the harness failed on {case.name}:\n{outcome}")
        if outcome.fault == "stray write":  # it may have written further than the guards reach
            self._stop(SECONDS_TO_CLOSE)
        return replace(cast(Outcome, outcome), culprit=culprit and decode(culprit))

    def _start(self) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # our own threads survive a fork
            pid = os.fork()
        if pid == 0:
            ours.close()
            _serve(self._runner, theirs)
        theirs.close()
        with suppress(OSError):
            os.setpgid(pid, pid)  # so that a simulator which the device started ends with it
        return pid, ours

    def _stop(self, patience: float) -> int:
        """Ask the child to close its device, and then end it. Returns its exit code."""
        if self._child is None:
            return 0
        (pid, pipe), self._child = self._child, None
        with pipe, suppress(OSError):
            if patience:
                pipe.send(None)
                pipe.poll(patience)
        for kill in os.killpg, os.kill:
            with suppress(OSError):
                kill(pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(runner: CaseRunner, pipe: Connection) -> NoReturn:
    status = 0
    try:
        gc.freeze()  # or collecting would touch, and so copy, all the parent's pages
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(2, 1)  # what a kernel prints must not land in a report
        sys.stdout = sys.stderr
        with progress.listening(None):
            while (arrays := pipe.recv()) is not None:
                try:
                    outcome = runner(decode(arrays))
                    pipe.send((replace(outcome, culprit=None), outcome.culprit and encode(outcome.culprit)))
                except NoDevice as absent:
                    pipe.send((absent, None))
                except Exception:
                    pipe.send((traceback.format_exc(), None))
        runner.close()
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else 1
    finally:
        os._exit(status)


def _ending(code: int) -> str:
    if code < 0:
        return f"the process was killed by {signal.Signals(-code).name} ({signal.strsignal(-code)})"
    return f"the process exited with the status {code}"
