"""Copies of rows that are chosen at run time. Indices are checked before they are used."""

from shims.chips.cube.kernels.lines import Matrices, Shape, count_lines, fetch, finish, line_of, put, share
from shims.vector import LANES, OUT_OF_RANGE, Ptr, load_some, routine, store_some


@routine
def copy_row(source: Ptr, out: Ptr, width: int) -> None:
    for at in range(0, width, LANES):
        store_some(out + at, load_some(source + at, width - at), width - at)


@routine
def gather(chunk: int, chunks: int, shape: Shape, out: Matrices, index: Matrices, table: Ptr, size: int) -> int:
    """`index` has one column, and a line for each line of the result."""
    width = shape[2]
    for number in share(chunk, chunks, count_lines(shape)):
        row = line_of(index, shape, number)[0][0]
        if not 0 <= row < size:
            return OUT_OF_RANGE
        copy_row(table + row * width, line_of(out, shape, number)[0], width)
    return 0


@routine
def scatter(chunk: int, target: Ptr, size: int, width: int, index: Ptr, rows: Ptr, count: int) -> int:
    """In order, and only once every index has been checked."""
    for row in range(count):
        if not 0 <= index[row] < size:
            return OUT_OF_RANGE
    for row in range(count):
        copy_row(rows + row * width, target + index[row] * width, width)
    return 0


@routine
def last_lines(chunk: int, shape: Shape, out: Matrices, x_shape: Shape, x: Matrices) -> None:
    width, skipped = shape[2], count_lines(x_shape) - count_lines(shape)
    for number in range(count_lines(shape)):
        line, to = line_of(x, x_shape, skipped + number), line_of(out, shape, number)
        for at in range(0, width, LANES):
            put(to, at, width, fetch(line, at, width))
        finish(to, shape, number)
