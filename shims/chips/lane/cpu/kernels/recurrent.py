"""The recurrent ops. Chunks share the state's columns, and each takes every row in order."""

from shims.chips.lane.cpu.kernels.indexing import all_below
from shims.chips.lane.cpu.kernels.strided import share
from shims.chips.lane.limits import WIDEST_DELTA_KEY
from shims.vector import (
    F32,
    LANES,
    OUT_OF_RANGE,
    Ptr,
    exp,
    fma,
    load,
    load_some,
    routine,
    spread,
    stack,
    store,
    store_some,
    zeros,
)

STRIP = 2 * LANES
"""The columns of a head's state that are carried together."""
TILE = WIDEST_DELTA_KEY * STRIP


@routine
def causal_conv(
    chunk: int,
    chunks: int,
    rows: int,
    size: int,
    sequences: Ptr,
    positions: Ptr,
    state: Ptr,
    out: Ptr,
    channels: int,
    past: int,
    x: Ptr,
    taps: Ptr,
) -> int:
    """Each row moves its sequence's window up by one."""
    if not all_below(sequences, rows, size):
        return OUT_OF_RANGE
    first, stop = share(chunk, chunks, (channels + LANES - 1) // LANES)
    for row in range(rows):
        window = state + sequences[row] * past * channels
        for at in range(first * LANES, stop * LANES, LANES):
            left = channels - at
            newer = load_some(x + row * channels + at, left)
            sums = newer * load_some(taps + past * channels + at, left)
            for lag in range(past):
                tap = (past - 1 - lag) * channels + at
                older = load_some(window + tap, left if positions[row] != 0 else 0)
                store_some(window + tap, newer, left)
                sums, newer = fma(older, load_some(taps + tap, left), sums), older
            store_some(out + row * channels + at, sums, left)
    return 0


@routine
def delta_row(
    tile: Ptr, width: int, query: Ptr, key: Ptr, value: Ptr, log_decay: Ptr, rate: Ptr, out: Ptr, left: int
) -> None:
    """One pass over the tile reads what the key recalls. A second fades it, corrects it and answers the query."""
    decay, low, high = exp(spread(log_decay)), zeros(F32), zeros(F32)
    for i in range(width):
        k, line = spread(key + i), tile + i * STRIP
        low, high = fma(k, load(line), low), fma(k, load(line + LANES), high)
    low_change = spread(rate) * (load_some(value, left) - decay * low)
    high_change = spread(rate) * (load_some(value + LANES, left - LANES) - decay * high)
    low, high = zeros(F32), zeros(F32)
    for i in range(width):
        q, k, line = spread(query + i), spread(key + i), tile + i * STRIP
        a, b = fma(k, low_change, decay * load(line)), fma(k, high_change, decay * load(line + LANES))
        store(line, a)
        store(line + LANES, b)
        low, high = fma(q, a, low), fma(q, b, high)
    store_some(out, low, left)
    store_some(out + LANES, high, left - LANES)


@routine
def gated_delta(
    chunk: int,
    chunks: int,
    rows: int,
    size: int,
    sequences: Ptr,
    positions: Ptr,
    state: Ptr,
    out: Ptr,
    heads: int,
    groups: int,
    width: int,
    columns: int,
    queries: Ptr,
    keys: Ptr,
    values: Ptr,
    log_decay: Ptr,
    rate: Ptr,
) -> int:
    """A strip of a head's state stays in an f32 tile, in the first cache, while the rows continue its sequence."""
    if not all_below(sequences, rows, size):
        return OUT_OF_RANGE
    tile, strips = stack(F32, TILE), (columns + STRIP - 1) // STRIP
    first, stop = share(chunk, chunks, heads * strips)
    for strip in range(first, stop):
        head, column = strip // strips, strip % strips * STRIP
        left = columns - column
        for row in range(rows):
            kept = state + (sequences[row] * heads + head) * width * columns + column
            if row == 0 or positions[row] == 0 or sequences[row] != sequences[row - 1]:
                known = left if positions[row] != 0 else 0
                for i in range(width):
                    for at in range(0, STRIP, LANES):
                        store(tile + i * STRIP + at, load_some(kept + i * columns + at, known - at))
            own, shared = row * heads + head, (row * groups + head * groups // heads) * width
            to = own * columns + column
            delta_row(
                tile, width, queries + shared, keys + shared, values + to, log_decay + own, rate + own, out + to, left
            )
            if row == rows - 1 or sequences[row] != sequences[row + 1]:
                for i in range(width):
                    for at in range(0, STRIP, LANES):
                        store_some(kept + i * columns + at, load(tile + i * STRIP + at), left - at)
    return 0
