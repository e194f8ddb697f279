"""Dense products: by constant or run-time weights, of floats or bytes, batched, and convolutions.

Each matrix of a `batch` is `n` outputs of some rows. Its `starts` say, by batch axis, where its x and its weights
begin, and which row and column of the result are its first. The generated routine `finish` takes sums through
the epilogue, with `arrays` for the other operands and the result.
"""

from typing import TypeAlias

from shims.chips.lane.cpu.kernels.strided import Sizes, elements, offset, share
from shims.chips.lane.cpu.kernels.tiles import WIDEST, Tile, clear, list_rows, tile_sums
from shims.target import Static
from shims.vector import (
    F32,
    I64,
    LANES,
    ONE,
    Ptr,
    Routine,
    fma,
    is_null,
    load,
    load_rows,
    load_some,
    prefetch,
    routine,
    spread,
    stack,
    store,
    store_rows,
    total,
    zeros,
)

Arrays: TypeAlias = tuple[tuple[Ptr, int], ...]
"""Each with the distance between its rows."""

BAND = 168
"""The most rows that go by one panel: a multiple of the rows of every tile."""
DEPTH, LINES = 768, 32
"""The most terms of a panel, and the most runs that they come from."""
SPAN = 1024
"""The most outputs that a thin product takes together."""
BAND_ROOM, PANEL_ROOM = BAND * WIDEST, DEPTH * WIDEST
STRETCH = 4 * LANES
WIDE = Static(STRETCH)
AHEAD = 1024
STREAMS = 8


@routine
def list_runs(lines: Ptr, done: int, runs: Sizes, strides: Sizes, run: int) -> tuple[int, int]:
    """Where the terms of the next panel lie: several whole runs, or a part of one. Gives how many, and how long."""
    first, along = divmod(done, max(run, 1))
    taken = max(1, min(DEPTH // max(run, 1), elements(runs) - first, LINES))
    for line in range(taken):
        lines[line] = offset(first + line, runs, strides) + along
    return taken, min(DEPTH, run - along)


@routine
def tiled_product(
    chunk: int,
    chunks: int,
    batch: Sizes,
    starts: tuple[Sizes, Sizes, Sizes, Sizes],
    x: Ptr,
    shape: Sizes,
    strides: Sizes,
    runs: Sizes,
    run_strides: Sizes,
    run: int,
    weights: Ptr,
    pitch: int,
    n: int,
    band: int,
    span: int,
    panel_of: Routine,
    multiply: tuple[Routine, ...],
    small: Ptr,
    tile: Tile,
    arrays: Arrays,
    finish: Routine,
) -> None:
    """`shape` counts the rows of x. A row's terms are `runs` of `run` elements: one, or the lines under a window.

    A unit of work is `band` rows by `span` outputs. Each sum takes its terms in order, however the work is cut.
    A second way to `multiply` is taken if `small` points to a true value.
    """
    high, lanes, group = tile[0], tile[1], tile[2]
    offsets, lines, sums, room = stack(I64, BAND), stack(I64, LINES), stack(F32, BAND_ROOM), stack(F32, PANEL_ROOM)
    rows, k, quickly = elements(shape), elements(runs) * run, len(multiply) > 1 and not is_null(small) and small[0]
    bands, spans = (rows + band - 1) // band, (n + span - 1) // span
    first, stop = share(chunk, chunks, elements(batch) * bands * spans)
    for unit in range(first, stop):
        matrix, top, left = unit // spans // bands, unit // spans % bands * band, unit % spans * span
        height = min(band, rows - top)
        tiles = (height + high - 1) // high
        if unit == first or left == 0:
            list_rows(offsets, tiles * high, top, height, shape, strides)
        a, w = x + offset(matrix, batch, starts[0]), weights + offset(matrix, batch, starts[1])
        out_row, out_column = top + offset(matrix, batch, starts[2]), offset(matrix, batch, starts[3])
        pace = (lanes + tiles - 1) // tiles
        for column in range(left, min(left + span, n), lanes):
            count, ahead, done = min(lanes, n - column), w + (column + lanes) * pitch, 0
            while True:
                taken, terms = list_runs(lines, done, runs, run_strides, run)
                panel, reached = (
                    panel_of(w, pitch, column, count, done, taken * terms, room, tile),
                    done + taken * terms,
                )
                for row in range(0, height, high):
                    held, listed = sums + (row * lanes if done or reached < k else 0), offsets + row
                    block = load_rows(held, lanes, lanes, high, lanes) if done else zeros(F32, high, lanes)
                    for line in range(taken):
                        operands = a + lines[line], listed, 1, panel + line * terms * group, group * pitch
                        if quickly:
                            block = tile_sums(block, operands, terms, ahead, pace, multiply[-1], tile)
                        else:
                            block = tile_sums(block, operands, terms, ahead, pace, multiply[0], tile)
                        ahead += terms * pace
                    store_rows(held, lanes, block, lanes)
                    if reached == k:
                        finish(held, lanes, arrays, out_row + row, min(high, height - row), out_column + column, count)
                done = reached
                if done == k:
                    break


@routine
def by_rows(x: Ptr, w: Ptr, pitch: int, k: int, column: int, count: int, sums: Ptr) -> None:
    """sums = x by some rows of w[n, k], which is read straight through."""
    for output in range(count):
        line, products = w + (column + output) * pitch, zeros(F32, ONE, WIDE)
        for at in range(0, k, STRETCH):
            for part in range(0, STRETCH, LANES):
                prefetch(line + at + part + AHEAD)
            products = fma(load_some(x + at, k - at, WIDE), load_some(line + at, k - at, WIDE), products)
        sums[output] = total(products)


@routine
def add_columns(x: Ptr, w: Ptr, pitch: int, k: int, count: int, sums: Ptr) -> None:
    """sums += x by w[k, count], a few rows of w side by side. `sums` has room for a multiple of `STRETCH`."""
    for top in range(0, k, STREAMS):
        for at in range(0, count, STRETCH):
            products = load(sums + at, WIDE)
            for term in range(top, min(top + STREAMS, k)):
                line = load_some(w + term * pitch + at, count - at, WIDE)
                products = fma(spread(x + term, 0, ONE, WIDE), line, products)
            store(sums + at, products)


@routine
def by_columns(x: Ptr, w: Ptr, pitch: int, k: int, column: int, count: int, sums: Ptr) -> None:
    """sums = x by some columns of w[k, n]."""
    clear(sums, count + -count % STRETCH)
    add_columns(x, w + column, pitch, k, count, sums)


@routine
def thin_product(
    chunk: int,
    chunks: int,
    batch: Sizes,
    starts: tuple[Sizes, Sizes, Sizes, Sizes],
    x: Ptr,
    rows: int,
    stride: int,
    k: int,
    weights: Ptr,
    pitch: int,
    n: int,
    span: int,
    line: Routine,
    arrays: Arrays,
    finish: Routine,
) -> None:
    """So few rows by run-time weights that making panels would take longer than multiplying."""
    sums, spans = stack(F32, SPAN), (n + span - 1) // span
    first, stop = share(chunk, chunks, elements(batch) * spans)
    for unit in range(first, stop):
        matrix, column = unit // spans, unit % spans * span
        a, w = x + offset(matrix, batch, starts[0]), weights + offset(matrix, batch, starts[1])
        count = min(span, n - column)
        for row in range(rows):
            line(a + row * stride, w, pitch, k, column, count, sums)
            finish(sums, 0, arrays, offset(matrix, batch, starts[2]) + row, 1, column, count)
