"""The cube unit: x[m, k] by w[n, k], both in fractals. It reads whole fractals, and relies on their padding."""

from typing import TypeAlias

from shims.chips.cube.kernels.lines import (
    Line,
    Matrices,
    Shape,
    address,
    clear,
    count_matrices,
    pad,
    put,
    row_of,
    share,
)
from shims.vector import (
    F32,
    I32,
    LANES,
    Number,
    Ptr,
    Routine,
    convert,
    dot_bytes,
    fma,
    is_null,
    load,
    load_rows,
    load_some,
    prefetch,
    routine,
    totals,
    view,
    zeros,
)

Sums: TypeAlias = tuple[Number, ...]

TOGETHER = 4
"""The rows of w that meet one row of x at a time."""
QUADS = 8
"""A row of an int8 fractal, as groups of four codes."""
AHEAD = 256
"""Elements of an f16 fractal. The next one down is fetched while this one is multiplied."""


@routine
def by_halves(x: Line, w: Line, first: int, stop: int) -> Sums:
    sums, left, right = zeros(F32, TOGETHER), address(x, first), address(w, first)
    for _ in range(first, stop, LANES):
        prefetch(right + AHEAD)
        sums = fma(load_rows(right, LANES, LANES, TOGETHER), load(left), sums)
        left, right = left + x[1], right + w[1]
    four: Sums = totals(sums)
    return four


@routine
def by_codes(x: Line, w: Line, first: int, stop: int) -> Sums:
    sums, left, right = zeros(I32, TOGETHER, QUADS), address(x, first), address(w, first)
    for _ in range(first, stop, 4 * QUADS):
        prefetch(right + 2 * AHEAD)
        sums = dot_bytes(sums, load_rows(view(right, I32), QUADS, QUADS, TOGETHER, QUADS), load(view(left, I32), QUADS))
        left, right = left + x[1], right + w[1]
    four: Sums = totals(sums)
    return four


@routine
def gemm(
    chunk: int,
    chunks: int,
    shape: Shape,
    k: int,
    tile: tuple[int, int, int],
    x: Matrices,
    w: Matrices,
    multiply: Routine,
    buffers: Ptr,
    x_scales: Matrices,
    w_scales: Ptr,
    out: Matrices,
) -> None:
    """Each chunk has a buffer for one tile's sums, in f32 or int32. The scales are null unless there are codes."""
    _, m, n = shape
    tile_m, tile_n, tile_k = tile
    down, across = -(-m // tile_m), -(-n // tile_n)
    sums = buffers + chunk * tile_m * tile_n
    for number in share(chunk, chunks, count_matrices(shape) * across * down):
        matrix, left, top = number // down // across, number // down % across * tile_n, number % down * tile_m
        right, bottom = min(left + tile_n, n), min(top + tile_m, m)
        clear(sums, (bottom - top) * tile_n)
        for depth in range(0, k, tile_k):
            for column in range(left, right, TOGETHER):
                weights = row_of(w, shape, matrix, column)
                for row in range(top, bottom):
                    four = multiply(row_of(x, shape, matrix, row), weights, depth, min(depth + tile_k, k))
                    for each in range(TOGETHER):
                        sums[(row - top) * tile_n + column - left + each] += four[each]
        for row in range(top, bottom):
            to = row_of(out, shape, matrix, row)
            for column in range(left, right, LANES):
                result = convert(load(sums + (row - top) * tile_n + (column - left)), F32)
                if not is_null(w_scales):
                    result = (
                        result * load_some(w_scales + column, n - column) * row_of(x_scales, shape, matrix, row)[0][0]
                    )
                put(to, column, n, result)
            pad(to, row, m, left, right)
