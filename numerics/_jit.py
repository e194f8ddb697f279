"""How the emulation's loops are compiled. numba's cache notices edits only to the file that holds the loop."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba
from numba import types

F = TypeVar("F", bound=Callable[..., object])

_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}  # nothing is allocated, so no view need be counted


def step(function: F) -> F:
    """A part of a loop, which is inlined there."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def entry(*arguments: object, cache: bool = True) -> Callable[[F], F]:
    """A loop that Python calls. It is compiled at once for these types, or loaded from numba's cache.

    A closure must not be cached: two processes that store different ones at once may leave one under the other's key.
    """

    def compiled(function: F) -> F:
        try:
            return cast(F, numba.njit([arguments], cache=cache, **_OPTIONS)(function))
        except Exception:  # no folder can be written, or an entry is damaged in any way at all
            return cast(F, numba.njit([arguments], **_OPTIONS)(function))

    return compiled


def read(dtype: object, rank: int) -> object:
    """The type of a contiguous array that may be read-only."""
    return types.Array(dtype, rank, "C", readonly=True)
