"""The device guard's one question, `type_`, which torch asks from C++ that aborts the process at any exception.

Python would raise one there if a backward hook's exception is on its way out, or if Ctrl-C has been pressed. Both are
taken aside while torch looks the method up, and raised from the next op or at the end of the backward pass. A
generator does that, since it resumes inside a `try`, whereas a function can be interrupted as it is entered.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from operator import methodcaller
from typing import Any

import torch

_C: Any = torch._C


def _methods(caught: list[BaseException]) -> Iterator[Callable[[], object]]:
    answer = repeat(_C._autograd.DeviceType.PrivateUse1).__next__
    raise_if_pending = ctypes.pythonapi.Py_IsInitialized  # as ctypes does after any call of Python's own API
    while True:
        try:
            for method in repeat(answer):  # Ctrl-C can escape a `try` that begins with `while True`
                yield method
                raise_if_pending()
        except GeneratorExit:
            return
        except BaseException as error:
            caught.append(error)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.caught: list[BaseException] = []
        self.resume = _methods(self.caught).__next__
        self.resume()


thread = _Thread()
TYPE = property(partial(next, map(methodcaller("resume"), repeat(thread))))
"""`lambda guard: thread.resume()`, with no Python function to enter."""


def raise_caught() -> None:
    if thread.caught:
        error, thread.caught[:] = thread.caught[0], []
        raise error from error.__cause__


class Engine(_C._ImperativeEngine):  # type: ignore[misc]
    """It stays on the calling thread too: torch starts its device threads once, perhaps before this device came."""

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return super().run_backward(*args, **kwargs)
        finally:
            raise_caught()
