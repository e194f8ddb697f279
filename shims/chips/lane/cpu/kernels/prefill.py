"""Attention in tiles: a query to a lane, so that softmax needs no sum across lanes.

A first launch rounds the keys and values that any row sees, into scratch [groups, slots, width + 1]: each row is
its codes as f32, then the step that they count in. The second multiplies those in f32, which on a CPU is as
quick as taking every product of their words.
"""

import math

from shims.chips.lane.cpu.kernels.decode import LOWEST, soft_cap, span
from shims.chips.lane.cpu.kernels.indexing import copy
from shims.chips.lane.cpu.kernels.strided import share
from shims.chips.lane.cpu.kernels.words import in_steps, magnitude_bits, word_scale
from shims.chips.lane.forms import KEY_TILE
from shims.chips.lane.limits import WIDEST_TILED_HEAD
from shims.target import Static
from shims.vector import (
    F16,
    F32,
    I32,
    LANES,
    Ptr,
    Routine,
    Vec,
    convert,
    exp,
    filled,
    fma,
    largest,
    load,
    load_rows,
    load_some,
    maximum,
    nearest,
    routine,
    spread,
    stack,
    store,
    store_rows,
    store_some,
    where,
    zeros,
)

FOUR = Static(4)
ROW = WIDEST_TILED_HEAD + 1
TRANSPOSED = WIDEST_TILED_HEAD * LANES
SCORES = KEY_TILE * LANES
THREE_WORDS = 127 * 128 * 128


@routine
def exact_row(x: Ptr, out: Ptr, width: int) -> None:
    copy(x, out, width)
    out[width] = 1


@routine
def half_row(x: Ptr, out: Ptr, width: int) -> None:
    for at in range(0, width, LANES):
        store_some(out + at, convert(load_some(x + at, width - at), F16), width - at)
    out[width] = 1


@routine
def two_word_row(x: Ptr, out: Ptr, width: int) -> None:
    most = zeros(I32)
    for at in range(0, width, LANES):
        most = maximum(most, magnitude_bits(load_some(x + at, width - at)))
    scale = word_scale(most)
    for at in range(0, width, LANES):
        store_some(out + at, nearest(in_steps(load_some(x + at, width - at), scale) * 128), width - at)
    out[width] = largest(scale / 128)


@routine
def exact_weights(weights: Vec, most: Vec) -> Vec:
    return weights


@routine
def half_weights(weights: Vec, most: Vec) -> Vec:
    return convert(weights, F16)


@routine
def three_word_weights(weights: Vec, most: Vec) -> Vec:
    return nearest(weights / where(most > 0, most, 1) * THREE_WORDS) * (most / THREE_WORDS)


@routine
def seen_by_any(start: Ptr, stop: Ptr, rows: int, slots: int) -> tuple[int, int]:
    lowest, highest = slots, 0
    for row in range(rows):
        first, last = span(start, stop, row, slots)
        if first < last:
            lowest, highest = min(lowest, first), max(highest, last)
    return lowest, highest


@routine
def round_cache(
    chunk: int,
    chunks: int,
    rows: int,
    groups: int,
    slots: int,
    key_width: int,
    value_width: int,
    keys: Ptr,
    values: Ptr,
    start: Ptr,
    stop: Ptr,
    key_codes: Ptr,
    value_codes: Ptr,
    round_row: Routine,
) -> None:
    lowest, highest = seen_by_any(start, stop, rows, slots)
    begin, end = share(chunk, chunks, max(highest - lowest, 0))
    for slot in range(lowest + begin, lowest + end):
        for group in range(groups):
            kept, rounded = slot * groups + group, group * slots + slot
            round_row(keys + kept * key_width, key_codes + rounded * (key_width + 1), key_width)
            round_row(values + kept * value_width, value_codes + rounded * (value_width + 1), value_width)


@routine
def score(queries: Ptr, steps: Vec, keys: Ptr, width: int, count: int, scores: Ptr) -> None:
    """scores[key, lane], four keys at a time. Up to three past `count` are junk."""
    for j in range(0, count, 4):
        key, dots = keys + j * (width + 1), zeros(F32, FOUR)
        for at in range(width):
            dots = fma(spread(key + at, width + 1, FOUR), load(queries + at * LANES), dots)
        store_rows(scores + j * LANES, LANES, dots * spread(key + width, width + 1, FOUR) * steps, LANES)


@routine
def sees(first: Vec, last: Vec, slot: int) -> Vec:
    return (first <= slot) & (last > slot)


@routine
def attend_tiles(
    chunk: int,
    rows: int,
    bands: int,
    heads: int,
    groups: int,
    slots: int,
    key_width: int,
    value_width: int,
    queries: Ptr,
    key_codes: Ptr,
    value_codes: Ptr,
    start: Ptr,
    stop: Ptr,
    scale: float,
    cap: float,
    out: Ptr,
    round_row: Routine,
    round_weights: Routine,
) -> None:
    """A chunk is one head of `LANES` rows. Key tiles start at multiples of `KEY_TILE`."""
    head, top = chunk // bands, (bands - 1 - chunk % bands) * LANES
    count, base, pitch = min(LANES, rows - top), head * groups // heads * slots, value_width + 1
    if count <= 0:
        return
    row, turned, mixed = stack(F32, ROW), stack(F32, TRANSPOSED), stack(F32, TRANSPOSED)
    scores, edges = stack(F32, SCORES), stack(I32, 32)

    # Some lane sees each slot in [lowest, highest); every lane sees those in [common_first, common_last).
    lowest, highest, common_first, common_last = slots, 0, 0, slots
    for lane in range(LANES):
        at = top + min(lane, count - 1)
        begin, end = span(start, stop, at, slots)
        edges[lane], edges[LANES + lane] = begin, end
        common_first, common_last = max(common_first, begin), min(common_last, end)
        if begin < end:
            lowest, highest = min(lowest, begin), max(highest, end)
        round_row(queries + (at * heads + head) * key_width, row, key_width)
        scores[lane] = row[key_width]
        for at in range(key_width):
            turned[at * LANES + lane] = row[at]
    first, last, steps = load(edges), load(edges + LANES), load(scores) * scale

    best, weight = filled(LOWEST), zeros(F32)
    for at in range(value_width + 3 & ~3):
        store(mixed + at * LANES, zeros(F32))
    for tile in range(lowest - lowest % KEY_TILE, highest, KEY_TILE):
        begin = max(tile, lowest)
        keys, values = min(tile + KEY_TILE, highest) - begin, value_codes + (base + begin) * pitch
        score(turned, steps, key_codes + (base + begin) * (key_width + 1), key_width, keys, scores)
        soft_cap(scores, keys * LANES, cap)
        before, most = best, zeros(F32)
        for j in range(keys):
            seen = where(sees(first, last, begin + j), load(scores + j * LANES), -math.inf)
            store(scores + j * LANES, seen)
            best = where(seen > best, seen, best)
        shrink = exp(before - best)
        weight *= shrink
        for j in range(keys):
            weights = exp(load(scores + j * LANES) - best)
            weight += weights
            weights = where(sees(first, last, begin + j), weights * values[j * pitch + value_width], 0)
            store(scores + j * LANES, weights)
            most = where(weights > most, weights, most)
        for j in range(keys):
            store(scores + j * LANES, round_weights(load(scores + j * LANES), most))
        for at in range(0, value_width, 4):
            sums = load_rows(mixed + at * LANES, LANES, LANES, FOUR) * shrink
            if common_first <= begin and begin + keys <= common_last:
                for j in range(keys):
                    sums = fma(spread(values + j * pitch + at, 1, FOUR), load(scores + j * LANES), sums)
            else:  # a zero weight would not keep a NaN out of the lanes that do not see it
                for j in range(keys):
                    more = fma(spread(values + j * pitch + at, 1, FOUR), load(scores + j * LANES), sums)
                    sums = where(sees(first, last, begin + j), more, sums)
            store_rows(mixed + at * LANES, LANES, sums, LANES)

    for at in range(value_width):
        store(mixed + at * LANES, where(first < last, load(mixed + at * LANES) / weight, 0))
    for lane in range(count):
        for at in range(value_width):
            out[((top + lane) * heads + head) * value_width + at] = mixed[at * LANES + lane]
