"""How the emulation's compiled loops are loaded, and how their work is shared among threads."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_TERMS_A_THREAD, _MOST_THREADS = 1 << 22, 16

compiling = threading.RLock()
"""Hold it to import a module of loops, or to compile one. Do so only when it is needed: numba is slow to import.

A fork waits for it, since a child could never take the locks that numba holds meanwhile.
"""

# A fork takes the locks of `logging` too, which numba needs. It takes ours first, because `logging` is imported above.
os.register_at_fork(
    before=compiling.acquire,
    after_in_parent=compiling.release,
    after_in_child=compiling._at_fork_reinit,  # type: ignore[attr-defined]
)


def in_threads(work: Callable[[int, int], None], parts: int, terms: int) -> None:
    """Calls `work(first, last)` on ranges that cover the parts, in as many threads as so many `terms` are worth."""
    threads = min(terms // _TERMS_A_THREAD, _MOST_THREADS, _cores(), parts)
    if threads < 2:
        work(0, parts)
        return
    pieces = min(parts, 4 * threads)  # more than threads, in case a core is busy
    edges = [parts * piece // pieces for piece in range(pieces + 1)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, edges[:-1], edges[1:]))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
