"""Attention a row at a time, in f32: each split of the cache gives a partial result, and then they are merged.

Queries are [rows, heads, width], and keys and values [slots, groups, width]. A partial result is, for one row,
split and head: the weighted sum of values, then the largest score, then the sum of the weights.
"""

from typing import TypeAlias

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
    sized,
    spread,
    stack,
    store,
    store_rows,
    store_some,
    tanh,
    total,
    totals_by_lane,
    where,
    zeros,
)

Rows: TypeAlias = tuple[Ptr, int]
"""The first, and how far apart they lie."""

MOST_HEADS = 4
SCORES = MOST_HEADS * KEY_TILE
WIDE = 4 * LANES
SQUARE = LANES * LANES
SQUARES = MOST_HEADS * SQUARE
MOST_SPLITS = 8
SHORTEST_SPLIT = KEY_TILE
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
    return max(SHORTEST_SPLIT, -(-length // (splits * LANES)) * LANES)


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
def add_products(
    queries: Ptr, width: int, keys: Rows, ahead: Rows, count: int, at: int, left: int, sums: Ptr, together: int
) -> None:
    """sums[head, key, lane] += queries * keys, over `WIDE` columns from `at`, of which `left` exist."""
    (key, stride), (later, step) = keys, ahead
    q0, q1 = load_rows(queries + at, width, left, together), load_rows(queries + at + 16, width, left - 16, together)
    q2, q3 = (
        load_rows(queries + at + 32, width, left - 32, together),
        load_rows(queries + at + 48, width, left - 48, together),
    )
    for j in range(count):
        prefetch_row(later + j * step + at, WIDE)
        k, dots = (
            key + j * stride + at,
            load_rows(sums + j * LANES, SQUARE, LANES, together) if at else zeros(F32, together),
        )
        dots = fma(q1, load_some(k + 16, left - 16), fma(q0, load_some(k, left), dots))
        dots = fma(q3, load_some(k + 48, left - 48), fma(q2, load_some(k + 32, left - 32), dots))
        store_rows(sums + j * LANES, SQUARE, dots, LANES)


@routine
def score(
    queries: Ptr, width: int, keys: Rows, ahead: Rows, count: int, scale: float, scores: Ptr, together: int
) -> None:
    """scores[head, key], with junk up to the end of the last vector. Meanwhile the rows `ahead` are fetched."""
    sums, whole = stack(F32, SQUARES), width - width % WIDE
    for top in range(0, count, LANES):
        some, later, taken = skipping(keys, top), skipping(ahead, top), min(LANES, count - top)
        for at in range(0, whole, WIDE):
            add_products(queries, width, some, later, taken, at, WIDE, sums, together)
        if whole < width or not width:
            add_products(queries, width, some, later, taken, whole, width - whole, sums, together)
        for h in range(together):
            store(
                scores + h * KEY_TILE + top, totals_by_lane(load_rows(sums + h * SQUARE, LANES, LANES, LANES)) * scale
            )


@routine
def skipping(rows: Rows, count: int) -> Rows:
    return rows[0] + count * rows[1], rows[1]


@routine
def mix(
    weights: Ptr, values: Rows, ahead: Rows, count: int, at: int, left: int, shrink: Ptr, out: Rows, together: int
) -> None:
    """out = out * shrink + weights by values, for each head, over a few registers of columns from `at`."""
    (value, stride), (later, step), lanes = values, ahead, sized(LANES, WIDE)
    mixed = load_rows(out[0] + at, out[1], left, together, lanes) * spread(shrink, 1, together, lanes)
    for j in range(count):
        prefetch_row(later + j * step + at, lanes)
        mixed = fma(
            spread(weights + j, KEY_TILE, together, lanes), load_some(value + j * stride + at, left, lanes), mixed
        )
    store_rows(out[0] + at, out[1], mixed, left)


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
    bundle: int,
    together: int,
) -> None:
    """A chunk is one split of one row, for a `bundle` of heads. They go `together` with others of their group.

    Values lie `value_pitch` apart, since those of latent attention are the front of its keys.
    """
    split, lowest, row = chunk % splits, chunk // splits * bundle % heads, chunk // splits * bundle // heads
    if row >= rows:
        return
    first, last = span(start, stop, row, slots)
    length = split_length(last - first, splits)
    first, last = first + split * length, min(last, first + (split + 1) * length)
    if first >= last:
        return
    pitch, key_stride, value_stride, sharing = (
        value_width + 2,
        groups * key_width,
        groups * value_pitch,
        heads // groups,
    )
    results, scores, shrink = (
        partial + (row * splits + split) * heads * pitch,
        stack(F32, SCORES),
        stack(F32, MOST_HEADS),
    )
    spanned = (lowest + bundle - 1) // sharing - lowest // sharing + 1
    for slot in range(first, min(first + KEY_TILE, last)):
        prefetch_row(keys + (slot * groups + lowest // sharing) * key_width, spanned * key_width)
        prefetch_row(values + (slot * groups + lowest // sharing) * value_pitch, spanned * value_width)
    for head in range(lowest, lowest + bundle):
        for at in range(0, value_width, LANES):
            store_some(results + head * pitch + at, zeros(F32), value_width - at)
        results[head * pitch + value_width], results[head * pitch + value_width + 1] = LOWEST, 0
    for tile in range(first, last, KEY_TILE):
        count = min(KEY_TILE, last - tile)
        for head in range(lowest, lowest + bundle, together):
            kept, out = tile * groups + head // sharing, results + head * pitch
            key, value = (keys + kept * key_width, key_stride), (values + kept * value_pitch, value_stride)
            score(
                queries + (row * heads + head) * key_width,
                key_width,
                key,
                skipping(key, count),
                count,
                scale,
                scores,
                together,
            )
            for h in range(together):
                soft_cap(scores + h * KEY_TILE, count, cap)
                shrink[h] = weigh(scores + h * KEY_TILE, count, out + h * pitch + value_width)
            lanes = sized(LANES, WIDE)
            whole = value_width - value_width % lanes
            for at in range(0, whole, lanes):
                mix(scores, value, skipping(value, count), count, at, lanes, shrink, (out, pitch), together)
            if whole < value_width:
                mix(
                    scores,
                    value,
                    skipping(value, count),
                    count,
                    whole,
                    value_width - whole,
                    shrink,
                    (out, pitch),
                    together,
                )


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
