"""Products by packed weights: one of the `sums`, and an epilogue.

A chunk is `span` outputs of `BAND` rows. Rows go `tile` at a time, so that they share the weights' loads, and
what is left over goes one at a time. `pitch` is the length of a packed weight row, and `stride` that of a row of x.
"""

from shims.chips.lane.cpu.kernels.weights import Form
from shims.chips.lane.cpu.kernels.words import BLOCK
from shims.vector import (
    F32,
    LANES,
    ONE,
    Ptr,
    Routine,
    Vec,
    is_null,
    load,
    load_rows,
    load_some,
    routine,
    stack,
    store_rows,
)

BAND = 128
TILE = 4
HIDDEN = 2 * TILE * BLOCK


@routine
def finish(sums: Vec, bias: Ptr, residual: Ptr, out: Ptr, row: int, column: int, n: int, rows: int, lanes: int) -> None:
    at, count = row * n + column, n - column
    if not is_null(bias):
        sums += load_some(bias + column, count, lanes)
    if not is_null(residual):
        sums += load_rows(residual + at, n, count, rows, lanes)
    store_rows(out + at, n, sums, count)


@routine
def product(
    chunk: int,
    x: Ptr,
    stride: int,
    rows: int,
    k: int,
    pitch: int,
    matrices: tuple[tuple[Ptr, Ptr, Ptr, int], ...],
    residual: Ptr,
    span: int,
    bands: int,
    sums: Routine,
    form: Form,
    tile: int,
) -> None:
    """out = x by weights + bias + residual, for each (weights, bias, out, n) of `matrices`."""
    first, top, lanes = chunk // bands * span, chunk % bands * BAND, form[2]
    which = 0
    while first >= matrices[which][3]:
        first -= -(-matrices[which][3] // span) * span
        which += 1
    weights, bias, out, n = matrices[which]
    bottom = min(top + BAND, rows)
    for column in range(first, min(first + span, n), lanes):
        group, row = weights + column * pitch, top
        while tile > 1 and row + tile <= bottom:
            finish(
                sums(group, x + row * stride, stride, k, form, tile), bias, residual, out, row, column, n, tile, lanes
            )
            row += tile
        for alone in range(row, bottom):
            finish(
                sums(group, x + alone * stride, stride, k, form, ONE), bias, residual, out, alone, column, n, ONE, lanes
            )


@routine
def both_blocks(
    pair: tuple[Ptr, Ptr],
    column: int,
    pitch: int,
    x: Ptr,
    stride: int,
    k: int,
    sums: Routine,
    form: Form,
    rows: int,
    out: Ptr,
) -> None:
    """32 outputs of each of two matrices, into out[rows, 2, 32]."""
    lanes = form[2]
    for at in range(0, 2 * BLOCK, lanes):
        group = pair[at // BLOCK] + (column + at % BLOCK) * pitch
        store_rows(out + at, 2 * BLOCK, sums(group, x, stride, k, form, rows), lanes)


@routine
def gated_product(
    chunk: int,
    x: Ptr,
    stride: int,
    rows: int,
    k: int,
    pitch: int,
    gate_and_up: tuple[Ptr, Ptr],
    out: Ptr,
    n: int,
    span: int,
    bands: int,
    sums: Routine,
    form: Form,
    tile: int,
    activate: Routine,
    put: Routine,
) -> None:
    """out = activate(x by gate) * (x by up), 32 outputs at a time so that `put` may quantize them."""
    first, top = chunk // bands * span, chunk % bands * BAND
    bottom, hidden = min(top + BAND, rows), stack(F32, HIDDEN)
    for column in range(first, min(first + span, n), BLOCK):
        row = top
        while row < bottom:
            taken = tile if row + tile <= bottom else 1
            if tile > 1 and taken > 1:
                both_blocks(gate_and_up, column, pitch, x + row * stride, stride, k, sums, form, tile, hidden)
            else:
                both_blocks(gate_and_up, column, pitch, x + row * stride, stride, k, sums, form, ONE, hidden)
            for r in range(taken):
                gate, up = hidden + 2 * r * BLOCK, hidden + (2 * r + 1) * BLOCK
                a, b = activate(load(gate)) * load(up), activate(load(gate + LANES)) * load(up + LANES)
                put(out, (row + r) * n + column, a, b, n - column)
            row += taken
