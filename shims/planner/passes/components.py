"""Connected components."""

from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def components(items: Iterable[T], edges: Iterable[tuple[T, T]]) -> Iterator[list[T]]:
    """In the order of their first items."""
    neighbours: dict[T, dict[T, None]] = {item: {} for item in items}
    for a, b in edges:
        neighbours[a][b] = neighbours[b][a] = None
    seen: set[T] = set()
    for first in (item for item in neighbours if item not in seen):
        component = [first]
        seen.add(first)
        for item in component:
            fresh = [other for other in neighbours[item] if other not in seen]
            seen.update(fresh)
            component += fresh
        yield component
