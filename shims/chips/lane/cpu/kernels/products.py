"""Products by packed weights: one of the `sums`, and an epilogue.

A chunk is `span` outputs of `BAND` rows. Rows go `tile` at a time, so that they share the weights' loads.
`pitch` is the length of a packed weight row, and `stride` that of a row of x.
"""

from shims.chips.lane.cpu.kernels.weights import Form
from shims.chips.lane.cpu.kernels.words import BLOCK
from shims.vector import (
    F32,
    LANES,
    ONE,
    Ptr,
    Routine,
    is_null,
    load,
    load_some,
    routine,
    stack,
    store,
    store_rows,
    store_some,
)

BAND = 128
TALLEST_TILE = 8
ROOM = TALLEST_TILE * BLOCK
TWO_ROOMS = 2 * ROOM


@routine
def rows_taken(left: int, tile: int) -> int:
    """How many of the rows that are left go next. One or two are not worth a tile."""
    return min(left, tile) if tile > 1 and (left >= tile or left > 2) else 1


@routine
def multiply(
    group: Ptr, x: Ptr, stride: int, k: int, row: int, taken: int, sums: Routine, form: Form, tile: int, room: Ptr
) -> Ptr:
    """The sums of `taken` rows from `row` on, 32 apart somewhere in the room. x has space for a tile at least.

    A short tile is filled with the rows before it, or at the top with those after it, whose sums nobody reads.
    """
    if tile == 1 or taken == 1:
        store(room, sums(group, x + row * stride, stride, k, form, ONE))
        return room
    first = max(row + taken - tile, 0)
    store_rows(room, BLOCK, sums(group, x + first * stride, stride, k, form, tile), form[2])
    return room + (row - first) * BLOCK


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
    bottom, room = min(top + BAND, rows), stack(F32, ROOM)
    for column in range(first, min(first + span, n), lanes):
        row, count = top, n - column
        while row < bottom:
            taken = rows_taken(bottom - row, tile)
            results = multiply(weights + column * pitch, x, stride, k, row, taken, sums, form, tile, room)
            for r in range(taken):
                values, at = load(results + r * BLOCK, lanes), (row + r) * n + column
                if not is_null(bias):
                    values += load_some(bias + column, count, lanes)
                if not is_null(residual):
                    values += load_some(residual + at, count, lanes)
                store_some(out + at, values, count)
            row += taken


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
    bottom, rooms = min(top + BAND, rows), stack(F32, TWO_ROOMS)
    for column in range(first, min(first + span, n), BLOCK):
        row = top
        while row < bottom:
            taken, gate = rows_taken(bottom - row, tile), rooms
            for at in range(0, 2 * BLOCK, form[2]):
                group, into = gate_and_up[at // BLOCK] + (column + at % BLOCK) * pitch, at // BLOCK * ROOM + at % BLOCK
                gate = multiply(group, x, stride, k, row, taken, sums, form, tile, rooms + into) + -into
            for r in range(taken):
                g, up = gate + r * BLOCK, gate + ROOM + r * BLOCK
                a, b = activate(load(g)) * load(up), activate(load(g + LANES)) * load(up + LANES)
                put(out, (row + r) * n + column, a, b, n - column)
            row += taken
