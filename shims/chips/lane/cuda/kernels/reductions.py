"""Reductions in a thread, over the lanes of a warp, or over a block. All who take part get the same result."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import TypeAlias, TypeVar

from shims.chips.lane.cuda.simt import WARP, Ptr, Val, barrier, butterfly, lane, threads, warp, when

Combine: TypeAlias = Callable[[Val, Val], Val]

Term = TypeVar("Term")
Sum = TypeVar("Sum")

SPARE = 32
"""Words of shared memory that `block_reduce` takes."""


def chained(multiply_add: Callable[[Term, Term, Sum], Sum], xs: Iterable[Term], ys: Iterable[Term], total: Sum) -> Sum:
    """`total` plus each x by its y, within one thread."""
    for x, y in zip(xs, ys, strict=True):
        total = multiply_add(x, y, total)
    return total


def warp_reduce(x: Val, combine: Combine, lanes: int = WARP) -> Val:
    """Combines x over each run of `lanes` lanes, by butterfly shuffles."""
    while lanes := lanes // 2:
        x = combine(x, butterfly(x, lanes))
    return x


def block_reduce(values: Sequence[Val], combine: Combine, spare: Ptr) -> list[Val]:
    warps, spare = threads() // WARP, spare.view(values[0].dtype)
    by_warp = [warp_reduce(x, combine) for x in values]
    with when(lane().equals(0)):
        for number, x in enumerate(by_warp):
            (spare + number * warps)[warp()] = x
    barrier()
    results = [reduce(combine, (spare + number * warps).load(warps)) for number in range(len(values))]
    barrier()
    return results
