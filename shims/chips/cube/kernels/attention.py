"""Attention, a tile of slots at a time. Tiles are read where they lie in the cache, which is plain."""

import math

from shims.chips.cube.kernels.lines import clear
from shims.chips.cube.tiles import KEY_TILE
from shims.vector import (
    F32,
    LANES,
    Number,
    Ptr,
    Routine,
    Vec,
    exp,
    fma,
    lane_numbers,
    load,
    load_some,
    routine,
    spread,
    stack,
    store,
    store_some,
    total,
    where,
    zeros,
)


@routine
def score(query: Ptr, key: Ptr, width: int, rounded: Routine) -> Number:
    sums = zeros(F32)
    for at in range(0, width, LANES):
        sums = fma(rounded(load_some(query + at, width - at)), rounded(load_some(key + at, width - at)), sums)
    return total(sums)


@routine
def weigh(scores: Ptr, count: int, top: Vec, rounded: Routine) -> Number:
    """Turns scores into rounded weights, and gives their sum from before the rounding."""
    sums = zeros(F32)
    for at in range(0, count, LANES):
        weights = where(lane_numbers() < count - at, exp(load(scores + at) - top), 0)
        store(scores + at, rounded(weights))
        sums += weights
    return total(sums)


@routine
def mix(mixed: Ptr, kept: Vec, weights: Ptr, count: int, values: Ptr, pitch: int, width: int, rounded: Routine) -> None:
    """mixed = mixed * kept + weights @ values"""
    for at in range(0, width, LANES):
        sums = load_some(mixed + at, width - at) * kept
        for slot in range(count):
            sums = fma(spread(weights + slot), rounded(load_some(values + slot * pitch + at, width - at)), sums)
        store_some(mixed + at, sums, width - at)


@routine
def attend(
    chunk: int,
    rows: int,
    sizes: tuple[int, int, int, int, int],
    queries: Ptr,
    keys: Ptr,
    values: Ptr,
    start: Ptr,
    stop: Ptr,
    scale: float,
    rounded: Routine,
    buffers: Ptr,
    out: Ptr,
) -> None:
    """A chunk is one head. Every operand of its two matmuls is `rounded` first."""
    heads, slots, groups, key_width, width = sizes
    group, mixed, scores = chunk // (heads // groups), buffers + chunk * width, stack(F32, KEY_TILE)
    for row in range(rows):
        head, first, last = row * heads + chunk, max(start[row], 0), min(stop[row], slots)
        top, weight, slot = zeros(F32) - math.inf, zeros(F32), first
        clear(mixed, width)
        while slot < last:
            count, before = min(KEY_TILE - slot % KEY_TILE, last - slot), top
            for each in range(count):
                key = keys + ((slot + each) * groups + group) * key_width
                scores[each] = score(queries + head * key_width, key, key_width, rounded) * scale
                top = where(spread(scores + each) > top, spread(scores + each), top)
            shift = where(top == -math.inf, 0, top)
            kept = exp(before - shift)
            weight = weight * kept + weigh(scores, count, shift, rounded)
            mix(mixed, kept, scores, count, values + (slot * groups + group) * width, groups * width, width, rounded)
            slot += count
        for at in range(0, width, LANES):
            sums = load_some(mixed + at, width - at)
            store_some(out + head * width + at, sums / weight if first < last else sums, width - at)
