"""Kernels that work along each row: norms, quantizing, softmax and RoPE."""

import math

from shims.chips.lane.cpu.kernels.indexing import all_below, copy
from shims.chips.lane.cpu.kernels.reductions import RUN_ALONG
from shims.chips.lane.cpu.kernels.strided import share
from shims.chips.lane.cpu.layouts import BLOCK
from shims.vector import (
    F32,
    LANES,
    OUT_OF_RANGE,
    Number,
    Ptr,
    Routine,
    Vec,
    add_compensated,
    exp,
    filled,
    fma,
    is_null,
    lane_numbers,
    largest,
    load,
    load_some,
    maximum,
    routine,
    sqrt,
    store_some,
    total,
    where,
    zeros,
)


@routine
def quantize(chunk: int, chunks: int, x: Ptr, out: Ptr, blocks: int, put: Routine) -> None:
    first, stop = share(chunk, chunks, blocks)
    for at in range(first * BLOCK, stop * BLOCK, BLOCK):
        put(out, at, load(x + at), load(x + at + LANES), BLOCK)


@routine
def summed(x: Ptr, residual: Ptr, at: int, count: int) -> Vec:
    values = load_some(x + at, count)
    return values if is_null(residual) else values + load_some(residual + at, count)


@routine
def short_sum(add: Routine, row: tuple[object, ...], start: int, width: int) -> Number:
    """The sum of a term for each element of a row. `add` adds a vector of them, given `row`, a place and a count."""
    sums = zeros(F32)
    for at in range(0, width, LANES):
        sums = add(sums, row, start + at, width - at)
    return total(sums)


@routine
def long_sum(add: Routine, row: tuple[object, ...], start: int, width: int) -> Number:
    sums = lost = zeros(F32)
    for at in range(0, width, RUN_ALONG):
        run = short_sum(add, row, start + at, min(RUN_ALONG, width - at))
        sums, lost = add_compensated(sums, lost, filled(run))
    return largest(sums)  # every lane has it


@routine
def add_squares(sums: Vec, row: tuple[Ptr, Ptr, Ptr], at: int, count: int) -> Vec:
    """Given a residual, it also stores what it squares."""
    x, residual, both = row
    values = summed(x, residual, at, count)
    if not is_null(residual):
        store_some(both + at, values, count)
    return fma(values, values, sums)


@routine
def add_values(sums: Vec, row: tuple[Ptr], at: int, count: int) -> Vec:
    return sums + load_some(row[0] + at, count)


@routine
def add_centred_squares(sums: Vec, row: tuple[Ptr, Vec], at: int, count: int) -> Vec:
    x, mean = row
    centred = where(lane_numbers() < min(count, LANES), load_some(x + at, count) - mean, 0)
    return fma(centred, centred, sums)


@routine
def rms_norm(
    chunk: int,
    chunks: int,
    rows: int,
    width: int,
    x: Ptr,
    residual: Ptr,
    gain: Ptr,
    eps: float,
    both: Ptr,
    out: Ptr,
    put: Routine,
    row_sum: Routine,
) -> None:
    """The norm of x or, given a residual, of both = x + residual."""
    first, stop = share(chunk, chunks, rows)
    for row in range(first, stop):
        start = row * width
        inverse = 1 / sqrt(filled(row_sum(add_squares, (x, residual, both), start, width)) / width + eps)
        for at in range(0, width, BLOCK):
            left, more = width - at, at + LANES
            a = summed(x, residual, start + at, left) * inverse * load_some(gain + at, left)
            b = summed(x, residual, start + more, left - LANES) * inverse * load_some(gain + more, left - LANES)
            put(out, start + at, a, b, left)


@routine
def layer_norm(
    chunk: int, chunks: int, rows: int, width: int, x: Ptr, gain: Ptr, bias: Ptr, eps: float, out: Ptr, row_sum: Routine
) -> None:
    """The mean is taken out before squaring, so a large one costs the variance no digits."""
    first, stop = share(chunk, chunks, rows)
    for row in range(first, stop):
        start = row * width
        mean = filled(row_sum(add_values, (x,), start, width)) / width
        inverse = 1 / sqrt(filled(row_sum(add_centred_squares, (x, mean), start, width)) / width + eps)
        for at in range(0, width, LANES):
            left = width - at
            unit = (load_some(x + start + at, left) - mean) * inverse
            store_some(out + start + at, fma(unit, load_some(gain + at, left), load_some(bias + at, left)), left)


@routine
def scores_at(p: Ptr, count: int) -> Vec:
    """Lanes past the end weigh nothing."""
    return where(lane_numbers() < min(count, LANES), load_some(p, count), -math.inf)


@routine
def add_weights(sums: Vec, row: tuple[Ptr, Number], at: int, count: int) -> Vec:
    x, top = row
    return sums + exp(scores_at(x + at, count) - top)


@routine
def softmax(chunk: int, chunks: int, rows: int, width: int, pitch: int, x: Ptr, out: Ptr, row_sum: Routine) -> None:
    first, stop = share(chunk, chunks, rows)
    for start in range(first * pitch, stop * pitch, max(pitch, 1)):
        most = filled(-math.inf)
        for at in range(0, width, LANES):
            most = maximum(most, scores_at(x + start + at, width - at))
        top = largest(most)
        whole = row_sum(add_weights, (x, top), start, width)
        for at in range(0, width, LANES):
            store_some(out + start + at, exp(load_some(x + start + at, width - at) - top) / whole, width - at)


@routine
def turn(x: Ptr, cos: Ptr, sin: Ptr, out: Ptr, half: int) -> None:
    """One head."""
    for at in range(0, half, LANES):
        left = half - at
        a, b = load_some(x + at, left), load_some(x + half + at, left)
        c, s = load_some(cos + at, left), load_some(sin + at, left)
        store_some(out + at, fma(a, c, -(b * s)), left)
        store_some(out + half + at, fma(b, c, a * s), left)


@routine
def rotate(chunk: int, chunks: int, rows: int, heads: int, half: int, x: Ptr, cos: Ptr, sin: Ptr, out: Ptr) -> None:
    first, stop = share(chunk, chunks, rows)
    for row in range(first, stop):
        for head in range(row * heads, (row + 1) * heads):
            turn(x + head * 2 * half, cos + row * half, sin + row * half, out + head * 2 * half, half)


@routine
def rotate_write(
    chunk: int,
    chunks: int,
    rows: int,
    heads: int,
    groups: int,
    half: int,
    value_width: int,
    queries: Ptr,
    keys: Ptr,
    values: Ptr,
    cos: Ptr,
    sin: Ptr,
    slots: Ptr,
    size: int,
    out: Ptr,
    key_cache: Ptr,
    value_cache: Ptr,
) -> int:
    """Chunks share the rows. Unless the slots rise they share the KV cache by head, so a slot's last row wins."""
    if not all_below(slots, rows, size):
        return OUT_OF_RANGE
    rotate(chunk, chunks, rows, heads, half, queries, cos, sin, out)
    rising = True
    for row in range(1, rows):
        rising &= slots[row - 1] < slots[row]
    top, bottom = share(chunk, chunks, rows) if rising else (0, rows)
    first, stop = (0, groups) if rising else share(chunk, chunks, groups)
    for row in range(top, bottom):
        for group in range(first, stop):
            head, kept = row * groups + group, slots[row] * groups + group
            turn(keys + head * 2 * half, cos + row * half, sin + row * half, key_cache + kept * 2 * half, half)
            copy(values + head * value_width, value_cache + kept * value_width, value_width)
    return 0
