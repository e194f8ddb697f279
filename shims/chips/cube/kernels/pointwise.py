"""One instruction of the vector unit over whole values. Each operand may have any layout, and may be broadcast."""

from shims.chips.cube.kernels.lines import Matrices, Shape, count_lines, fetch, finish, line_of, put, share
from shims.vector import LANES, Routine, routine


@routine
def unary(chunk: int, chunks: int, shape: Shape, out: Matrices, a: Matrices, f: Routine) -> None:
    width = shape[2]
    for number in share(chunk, chunks, count_lines(shape)):
        to, x = line_of(out, shape, number), line_of(a, shape, number)
        for at in range(0, width, LANES):
            put(to, at, width, f(fetch(x, at, width)))
        finish(to, shape, number)


@routine
def binary(chunk: int, chunks: int, shape: Shape, out: Matrices, a: Matrices, b: Matrices, f: Routine) -> None:
    width = shape[2]
    for number in share(chunk, chunks, count_lines(shape)):
        to, x, y = line_of(out, shape, number), line_of(a, shape, number), line_of(b, shape, number)
        for at in range(0, width, LANES):
            put(to, at, width, f(fetch(x, at, width), fetch(y, at, width)))
        finish(to, shape, number)


@routine
def ternary(
    chunk: int, chunks: int, shape: Shape, out: Matrices, a: Matrices, b: Matrices, c: Matrices, f: Routine
) -> None:
    width = shape[2]
    for number in share(chunk, chunks, count_lines(shape)):
        to, x = line_of(out, shape, number), line_of(a, shape, number)
        y, z = line_of(b, shape, number), line_of(c, shape, number)
        for at in range(0, width, LANES):
            put(to, at, width, f(fetch(x, at, width), fetch(y, at, width), fetch(z, at, width)))
        finish(to, shape, number)
