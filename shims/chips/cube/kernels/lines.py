"""Addressing. Every kernel sees a value as a stack of matrices, and works along their rows, a line at a time."""

from typing import TypeAlias

from shims.chips.cube.layouts import M0
from shims.vector import LANES, Ptr, Vec, gather, load_some, routine, spread, store_some

Shape: TypeAlias = tuple[tuple[int, ...], int, int]
"""The leading sizes, the rows and the width."""
Matrices: TypeAlias = tuple[Ptr, tuple[int, ...], int, int, int, int, int, int]
"""The start; the strides of the leading axes, bands, rows, panels and columns; N0; and whether it has padding."""
Line: TypeAlias = tuple[Ptr, int, int, int, int]
"""One row: its start, and the last four of the above."""


@routine
def share(chunk: int, chunks: int, count: int) -> range:
    return range(count * chunk // chunks, count * (chunk + 1) // chunks)


@routine
def count_matrices(shape: Shape) -> int:
    count = 1
    for size in shape[0]:
        count *= size
    return count


@routine
def count_lines(shape: Shape) -> int:
    count: int = count_matrices(shape) * shape[1]
    return count


@routine
def row_of(x: Matrices, shape: Shape, matrix: int, row: int) -> Line:
    start, strides, band, row_step, panel, step, run, padded = x
    sizes = shape[0]
    for axis in range(len(sizes) - 1, -1, -1):
        if sizes[axis] > 1:
            start += matrix % sizes[axis] * strides[axis]
            matrix //= sizes[axis]
    return start + (row // M0 * band + row % M0 * row_step), panel, step, run, padded


@routine
def line_of(x: Matrices, shape: Shape, number: int) -> Line:
    line: Line = row_of(x, shape, number // shape[1], number % shape[1])
    return line


@routine
def address(line: Line, column: int) -> Ptr:
    start, panel, step, run, _ = line
    return start + (column // run * panel + column % run * step)


@routine
def fetch(line: Line, column: int, width: int) -> Vec:
    """A vector from a multiple of `LANES` on. Lanes past the width are zero, unless the line is broadcast."""
    at, step = address(line, column), line[2]
    if step == 1:
        return load_some(at, width - column)
    return spread(at) if step == 0 else gather(at, step, width - column)


@routine
def put(line: Line, column: int, width: int, values: Vec) -> None:
    store_some(address(line, column), values, width - column)


@routine
def clear(start: Ptr, count: int) -> None:
    for at in range(0, count, LANES):
        store_some(start + at, load_some(start, 0), count - at)


@routine
def pad(line: Line, row: int, rows: int, first: int, stop: int) -> None:
    """Zero what lies beside these columns of a row in their last fractal; and below them, if the row is the last."""
    _, _, _, run, padded = line
    if padded:
        clear(address(line, stop), -stop % run)
        for column in range(first, stop if row == rows - 1 else 0, run):
            clear(address(line, column) + run, -rows % M0 * run)


@routine
def finish(line: Line, shape: Shape, number: int) -> None:
    """Pad a whole line."""
    _, rows, width = shape
    pad(line, number % rows, rows, 0, width)
