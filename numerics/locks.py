"""Locks that a forked child can take: the thread that held one at the fork does not exist there."""

import os
import threading
import weakref

_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()


def fork_safe_lock() -> "threading.RLock":
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _release_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_release_all)
