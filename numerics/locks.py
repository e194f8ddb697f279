"""Locks that a forked child can take: the thread that held one at the fork does not exist there."""

import os
import sys
import threading
import weakref
from collections.abc import Iterator
from functools import cached_property

_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()


def fork_safe_lock() -> "threading.RLock":
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _of_cached_properties() -> "Iterator[threading.RLock]":
    """Before Python 3.12 each has one lock for all instances, which it holds while a value is computed."""
    ours = [module for name, module in sys.modules.items() if name.split(".")[0] in ("numerics", "registry", "shims")]
    classes = {each for module in ours if module for each in vars(module).values() if isinstance(each, type)}
    for member in (member for each in classes for member in vars(each).values()):
        if isinstance(member, cached_property) and (lock := getattr(member, "lock", None)):
            yield lock


def _release_all() -> None:
    for lock in *_locks, *_of_cached_properties():
        lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_release_all)
