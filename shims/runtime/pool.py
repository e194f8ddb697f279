"""Worker threads, shared by all plans. They sleep while there is no work."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

Job = Callable[[int], object]

_inboxes: list[SimpleQueue[Job]] = []
_lock = threading.Lock()


def together(job: Job, threads: int) -> None:
    """Call `job(0)` here, and `job(1)`, `job(2)`, ... on workers.

    `job(0)` must finish the work even if no worker turns up, and a worker that turns up after that must find
    nothing to do. Then nobody has to wait for the workers, and it does not matter if they are busy.
    """
    if len(_inboxes) < threads - 1:
        _hire(threads - 1)
    try:
        for inbox in _inboxes[: threads - 1]:
            inbox.put(job)
        job(0)
    except BaseException:  # Ctrl-C: no worker may still be at work when the caller sees it
        job(0)
        raise


def _hire(count: int) -> None:
    with _lock:
        while len(_inboxes) < count:
            inbox: SimpleQueue[Job] = SimpleQueue()
            number = len(_inboxes) + 1
            try:
                threading.Thread(target=_work, args=(inbox, number), name=f"shims-{number}", daemon=True).start()
            except RuntimeError:  # the system has no more threads; the work gets done by fewer
                return
            _inboxes.append(inbox)


def _work(inbox: SimpleQueue[Job], number: int) -> None:
    while True:
        inbox.get()(number)


def _forget_workers() -> None:
    global _lock
    _inboxes.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_workers)
