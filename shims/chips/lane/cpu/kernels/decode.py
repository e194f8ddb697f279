"""Attention a row at a time, in f32: each split of the cache gives a partial result, and then they are merged.

Queries are [rows, heads, width], and keys and values [slots, groups, width]. A partial result is, for one row,
split and head: the weighted sum of values, then the largest score, then the sum of the weights.
"""

import numpy as np

from shims.chips.lane.cpu.kernels.rows import scores_at
from shims.chips.lane.cpu.kernels.strided import share
from shims.chips.lane.cpu.kernels.words import BLOCK
from shims.chips.lane.forms import KEY_TILE
from shims.vector import (
    F32,
    LANES,
    Number,
    Ptr,
    Routine,
    exp,
    fma,
    gather,
    lane_numbers,
    largest,
    load,
    load_rows,
    load_some,
    maximum,
    prefetch,
    routine,
    spread,
    stack,
    store,
    store_rows,
    tanh,
    total,
    totals,
    where,
    zeros,
)

MOST_HEADS = 4
SCORES = MOST_HEADS * KEY_TILE
MOST_SPLITS = 8
SHORTEST_SPLIT = 32
LOWEST = float(np.finfo(np.float32).min)
"""The largest score before there is any. Unlike -inf, it can be taken from a score of -inf."""


@routine
def span(start: Ptr, stop: Ptr, row: int, slots: int) -> tuple[int, int]:
    """The slots that a row sees."""
    first = min(max(start[row] + 0, 0), slots)
    return first, max(first, min(stop[row] + 0, slots))


@routine
def split_length(length: int, splits: int) -> int:
    """It depends on the row's span alone, and so the result does too."""
    return max(SHORTEST_SPLIT, -(-length // splits))


@routine
def soft_cap(scores: Ptr, count: int, cap: float) -> None:
    """In place, up to the end of the last vector. A cap of 0 stands for none."""
    if cap > 0:
        for at in range(0, count, LANES):
            store(scores + at, tanh(load(scores + at) / cap) * cap)


@routine
def weigh(scores: Ptr, count: int, running: Ptr) -> Number:
    """Turn scores into weights, and update running = (largest score, sum). Gives what older sums shrink by."""
    most = spread(running)
    for at in range(0, count, LANES):
        most = maximum(most, scores_at(scores + at, count - at))
    top, weight = largest(most), zeros(F32)
    for at in range(0, count, LANES):
        weights = exp(scores_at(scores + at, count - at) - top)
        store(scores + at, weights)
        weight += weights
    shrink = largest(exp(spread(running) - top))
    running[0], running[1] = top, running[1] * shrink + total(weight)
    return shrink


@routine
def attend_split(
    chunk: int,
    rows: int,
    heads: int,
    groups: int,
    slots: int,
    key_width: int,
    value_width: int,
    value_pitch: int,
    queries: Ptr,
    keys: Ptr,
    values: Ptr,
    start: Ptr,
    stop: Ptr,
    scale: float,
    cap: float,
    partial: Ptr,
    splits: int,
    together: int,
) -> None:
    """A chunk is one split of one row, for `together` heads that share their keys and values.

    Values lie `value_pitch` apart, since those of latent attention are the front of its keys.
    """
    split, head, row = chunk % splits, chunk // splits * together % heads, chunk // splits * together // heads
    if row >= rows:
        return
    first, last = span(start, stop, row, slots)
    length = split_length(last - first, splits)
    first, last = first + split * length, min(last, first + (split + 1) * length)
    if first >= last:
        return
    group, pitch = head * groups // heads, value_width + 2
    query, out = queries + (row * heads + head) * key_width, partial + ((row * splits + split) * heads + head) * pitch
    scores, shrink = stack(F32, SCORES), stack(F32, MOST_HEADS)
    for h in range(together):
        out[h * pitch + value_width], out[h * pitch + value_width + 1] = LOWEST, 0
    for tile in range(first, last, KEY_TILE):
        count = min(KEY_TILE, last - tile)
        for j in range(count):
            key, dots = keys + ((tile + j) * groups + group) * key_width, zeros(F32, together)
            prefetch_row(values + ((tile + j) * groups + group) * value_pitch, value_width)
            prefetch_row(key + 8 * groups * key_width, key_width)
            for at in range(0, key_width, LANES):
                left = key_width - at
                dots = fma(load_rows(query + at, key_width, left, together), load_some(key + at, left), dots)
            sums = totals(dots)
            for h in range(together):
                scores[h * KEY_TILE + j] = sums[h] * scale
        for h in range(together):
            soft_cap(scores + h * KEY_TILE, count, cap)
            shrink[h] = weigh(scores + h * KEY_TILE, count, out + h * pitch + value_width)
        for at in range(0, value_width, LANES):
            left, value = value_width - at, values + (tile * groups + group) * value_pitch + at
            mixed = load_rows(out + at, pitch, left if tile > first else 0, together) * spread(shrink, 1, together)
            for j in range(count):
                weights = spread(scores + j, KEY_TILE, together)
                mixed = fma(weights, load_some(value + j * groups * value_pitch, left), mixed)
            store_rows(out + at, pitch, mixed, left)


@routine
def prefetch_row(p: Ptr, width: int) -> None:
    for at in range(0, width, BLOCK):
        prefetch(p + at)


@routine
def merge_splits(
    chunk: int,
    chunks: int,
    rows: int,
    heads: int,
    slots: int,
    width: int,
    start: Ptr,
    stop: Ptr,
    partial: Ptr,
    splits: int,
    out: Ptr,
    put: Routine,
) -> None:
    """A row that sees nothing has no splits, and gives zeros."""
    pitch, shares = width + 2, stack(F32, LANES)
    begin, end = share(chunk, chunks, rows * heads)
    for index in range(begin, end):
        first, last = span(start, stop, index // heads, slots)
        used = -(-(last - first) // split_length(last - first, splits))
        head = partial + (index // heads * splits * heads + index % heads) * pitch
        tops = where(lane_numbers() < used, gather(head + width, heads * pitch, used), LOWEST)
        shrink = exp(tops - largest(tops))
        store(shares, shrink / total(shrink * gather(head + width + 1, heads * pitch, used)))
        for at in range(0, width, BLOCK):
            a, b = zeros(F32), zeros(F32)
            for split in range(used):
                sums = head + split * heads * pitch + at
                a = fma(spread(shares + split), load_some(sums, width - at), a)
                b = fma(spread(shares + split), load_some(sums + LANES, width - at - LANES), b)
            put(out, index * width + at, a, b, width - at)
