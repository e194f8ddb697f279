"""Progress of slow work. Silent unless a caller is listening, as the command is."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeAlias

Advance: TypeAlias = Callable[[int], None]
Listener: TypeAlias = Callable[[str, int | None], AbstractContextManager[Advance]]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Hand every task begun inside to `listener`, or to no one."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def task(label: str, total: int | None) -> AbstractContextManager[Advance]:
    """`with task("packing weights", total) as advance: ...; advance(done)`. A total of `None` is not known."""
    listener = _listener.get()
    return listener(label, total) if listener and total != 0 else nullcontext(lambda _: None)
