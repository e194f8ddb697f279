"""Offsets in one arena, for blocks that live for known times."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Lifetime:
    nbytes: int
    first: int
    last: int


def aligned(nbytes: int, alignment: int) -> int:
    return -(-nbytes // alignment) * alignment


def lay_out(blocks: Sequence[Lifetime], alignment: int) -> tuple[list[int], int]:
    """Each block's offset, and the arena's size. Blocks that are alive at the same time never overlap."""
    births = [(block.first, False, number) for number, block in enumerate(blocks) if block.nbytes]
    deaths = [(blocks[number].last, True, number) for _, _, number in births]
    offsets = [0] * len(blocks)
    holes: list[tuple[int, int]] = []
    top = peak = 0
    for _, dies, number in sorted(births + deaths):
        size = aligned(blocks[number].nbytes, alignment)
        if dies:
            start, stop = offsets[number], offsets[number] + size
            at = bisect(holes, (start, stop))
            if at < len(holes) and holes[at][0] == stop:
                stop = holes.pop(at)[1]
            if at and holes[at - 1][1] == start:
                at -= 1
                start = holes.pop(at)[0]
            if stop == top:
                top = start
            else:
                holes.insert(at, (start, stop))
        elif fitting := [(stop - start, at) for at, (start, stop) in enumerate(holes) if stop - start >= size]:
            room, at = min(fitting)
            start, stop = holes[at]
            holes[at : at + 1] = [(start + size, stop)] if room > size else []
            offsets[number] = start
        else:
            offsets[number], top = top, top + size
            peak = max(peak, top)
    return offsets, peak
