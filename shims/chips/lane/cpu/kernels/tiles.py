"""The core of every dense product: a tile of sums held in registers, and the panels of weights that it reads.

A *panel* has an output to a lane: [terms, lanes]. The other operand is spread over the lanes an element at a time,
so it is read where it lies. Bytes go four to a word, and all that only moves words takes them for f32.
"""

from typing import TypeAlias

from shims.chips.lane.cpu.kernels.strided import SQUARE, Sizes, list_evenly, offset
from shims.vector import (
    F32,
    I32,
    I64,
    LANES,
    Ptr,
    Routine,
    Vec,
    dot_small,
    dot_unsigned,
    load_at,
    load_rows,
    load_some,
    prefetch,
    reinterpret,
    routine,
    side_by_side,
    spread_at,
    stack,
    store,
    store_rows,
    transposed,
    zeros,
)

Tile: TypeAlias = tuple[int, int, int, int, int]
"""All static: its rows and lanes; then the lanes of a packed group, of a piece of a panel, and how many pieces."""

WIDEST = 32
"""The most lanes of a tile."""
LOW_BITS = 0x7F7F7F7F


@routine
def tile_sums(
    sums: Vec,
    operands: tuple[Ptr, Ptr, int, Ptr, int],
    terms: int,
    ahead: Ptr,
    pace: int,
    multiply: Routine,
    tile: Tile,
) -> Vec:
    """Adds x[offsets[r] + term * step] * panel[term] to row r. The panel's pieces lie `apart`.

    Meanwhile it fetches what will be needed next, from `ahead` on, `pace` elements with each term.
    """
    (x, offsets, step, panel, apart), (rows, lanes, group, piece, pieces) = operands, tile
    for term in range(terms):
        prefetch(ahead + term * pace)
        weights = side_by_side(load_rows(panel + term * group, apart, piece, pieces, piece))
        sums = multiply(spread_at(x + term * step, offsets, rows, lanes), weights, sums)
    return sums


@routine
def unsigned_by_signed(x: Vec, w: Vec, sums: Vec) -> Vec:
    return reinterpret(dot_unsigned(reinterpret(sums, I32), reinterpret(x, I32), reinterpret(w, I32)), F32)


@routine
def unsigned_by_small(x: Vec, w: Vec, sums: Vec) -> Vec:
    return reinterpret(dot_small(reinterpret(sums, I32), reinterpret(x, I32), reinterpret(w, I32)), F32)


@routine
def signed_by_unsigned(x: Vec, w: Vec, sums: Vec) -> Vec:
    return unsigned_by_signed(w, x, sums)


@routine
def signed_by_signed(x: Vec, w: Vec, sums: Vec) -> Vec:
    """The top bit of a byte is worth 128 with one sign or the other, so it is multiplied apart and subtracted."""
    total, a, b = reinterpret(sums, I32), reinterpret(x, I32), reinterpret(w, I32)
    return reinterpret(dot_unsigned(total, a & LOW_BITS, b) - dot_unsigned(total & 0, a & ~LOW_BITS, b), F32)


@routine
def unsigned_by_unsigned(x: Vec, w: Vec, sums: Vec) -> Vec:
    total, a, b = reinterpret(sums, I32), reinterpret(x, I32), reinterpret(w, I32)
    return reinterpret(dot_unsigned(total, a, b & LOW_BITS) - dot_unsigned(total & 0, a, b & ~LOW_BITS), F32)


@routine
def list_rows(offsets: Ptr, size: int, first: int, count: int, shape: Sizes, strides: Sizes) -> None:
    """As `list_evenly`, for the rows of any loops from `first` on."""
    row = 0
    while row < count:
        start, along = offset(first + row, shape, strides), min(count - row, shape[-1] - (first + row) % shape[-1])
        for place in range(along):
            offsets[row + place] = start + place * strides[-1]
        row += along
    for spare in range(count, size):
        offsets[spare] = offsets[count - 1]


@routine
def packed_panel(w: Ptr, pitch: int, column: int, count: int, term: int, terms: int, room: Ptr, tile: Tile) -> Ptr:
    """`Interleaved` weights are panels already."""
    group = tile[2]
    return w + (column - column % group) * pitch + term * group + column % group


@routine
def panel_of_rows(w: Ptr, pitch: int, column: int, count: int, term: int, terms: int, room: Ptr, tile: Tile) -> Ptr:
    """`count` outputs of w[n, k], transposed into `room`, which holds a multiple of `LANES` terms."""
    lanes, offsets = tile[1], stack(I64, WIDEST)
    list_evenly(offsets, lanes, count, pitch)
    for lane in range(0, lanes, LANES):
        for at in range(0, terms, LANES):
            square = load_at(w + column * pitch + term + at, offsets + lane, terms - at, SQUARE)
            store_rows(room + at * lanes + lane, lanes, transposed(square), LANES)
    return room


@routine
def panel_of_columns(w: Ptr, pitch: int, column: int, count: int, term: int, terms: int, room: Ptr, tile: Tile) -> Ptr:
    """`count` outputs of w[k, n], copied into `room`."""
    lanes = tile[1]
    for at in range(terms):
        line = w + (term + at) * pitch + column
        prefetch(line + lanes)
        prefetch(line + (2 * lanes - 1))
        store(room + at * lanes, load_some(line, count, lanes))
    return room


@routine
def clear(p: Ptr, count: int) -> None:
    """Whole vectors, so up to the next multiple of `LANES`."""
    for at in range(0, count, LANES):
        store(p + at, zeros(F32))
