"""The vector unit's work along whole rows: reductions, norms, and int8 codes."""

from shims.chips.cube.kernels.lines import Line, Matrices, Shape, count_lines, fetch, finish, line_of, put, share
from shims.vector import (
    F32,
    I8,
    LANES,
    Known,
    Routine,
    Vec,
    absolute,
    add_compensated,
    clamp,
    convert,
    filled,
    fma,
    lane_numbers,
    load_some,
    maximum,
    nearest_ints,
    routine,
    shuffle,
    spread,
    sqrt,
    store_some,
    total,
    where,
    zeros,
)

NEXT_LANE = Known((*range(1, LANES), 0))
TOP_CODE = 127
RUN = 256 * LANES
"""Elements that one accumulator takes in a row. The totals of such runs are added with compensation."""

nothing = routine(lambda start: load_some(start, 0))
first_element = routine(lambda start: spread(start))
add_run = routine(lambda result, lost, run, combine: add_compensated(result, lost, run))
combine_run = routine(lambda result, lost, run, combine: (combine(result, run), lost))
as_it_is = routine(lambda result, width: result)
averaged = routine(lambda result, width: result / width)


@routine
def across_lanes(x: Vec, combine: Routine) -> Vec:
    """Every lane combines them all."""
    result = x
    for _ in range(LANES - 1):
        x = shuffle(x, NEXT_LANE)
        result = combine(result, x)
    return result


@routine
def reduce(
    chunk: int,
    chunks: int,
    shape: Shape,
    out: Matrices,
    x: Matrices,
    begin: Routine,
    combine: Routine,
    take: Routine,
    end: Routine,
) -> None:
    width = shape[2]
    for number in share(chunk, chunks, count_lines(shape)):
        line = line_of(x, shape, number)
        result = lost = begin(line[0])
        for start in range(0, width, RUN):
            run = begin(line[0])
            for at in range(start, min(start + RUN, width), LANES):
                run = where(lane_numbers() < min(width - at, LANES), combine(run, fetch(line, at, width)), run)
            result, lost = take(result, lost, run, combine)
        store_some(line_of(out, shape, number)[0], end(across_lanes(result, combine), width), 1)


@routine
def normalize(x: Line, gain: Line, eps: float, width: int, out: Line) -> None:
    squares = lost = zeros(F32)
    for start in range(0, width, RUN):
        run = zeros(F32)
        for at in range(start, min(start + RUN, width), LANES):
            some = fetch(x, at, width)
            run = fma(some, some, run)
        squares, lost = add_compensated(squares, lost, run)
    root = sqrt(filled(total(squares)) / width + eps)
    for at in range(0, width, LANES):
        put(out, at, width, fetch(x, at, width) / root * fetch(gain, at, width))


@routine
def rms_norm(chunk: int, chunks: int, shape: Shape, out: Matrices, x: Matrices, gain: Matrices, eps: float) -> None:
    for number in share(chunk, chunks, count_lines(shape)):
        to = line_of(out, shape, number)
        normalize(line_of(x, shape, number), line_of(gain, shape, 0), eps, shape[2], to)
        finish(to, shape, number)


@routine
def add_norm(
    chunk: int,
    chunks: int,
    shape: Shape,
    out: Matrices,
    sums: Matrices,
    x: Matrices,
    residual: Matrices,
    gain: Matrices,
    eps: float,
) -> None:
    width = shape[2]
    for number in share(chunk, chunks, count_lines(shape)):
        a, b = line_of(x, shape, number), line_of(residual, shape, number)
        added, to = line_of(sums, shape, number), line_of(out, shape, number)
        for at in range(0, width, LANES):
            put(added, at, width, fetch(a, at, width) + fetch(b, at, width))
        normalize(added, line_of(gain, shape, 0), eps, width, to)
        finish(added, shape, number)
        finish(to, shape, number)


@routine
def quantize(chunk: int, chunks: int, shape: Shape, out: Matrices, scales: Matrices, x: Matrices) -> None:
    """A row that is not all finite has the scale NaN, and codes of zero."""
    width = shape[2]
    for number in share(chunk, chunks, count_lines(shape)):
        line, to = line_of(x, shape, number), line_of(out, shape, number)
        peak = zeros(F32)
        for at in range(0, width, LANES):
            peak = maximum(peak, absolute(fetch(line, at, width)))
        peak = across_lanes(peak, maximum)
        scale = peak / TOP_CODE + peak * 0
        store_some(line_of(scales, shape, number)[0], scale, 1)
        for at in range(0, width, LANES):
            steps = where(scale > 0, fetch(line, at, width) / scale, 0)
            put(to, at, width, convert(nearest_ints(clamp(steps, -TOP_CODE, TOP_CODE)), I8))
        finish(to, shape, number)
