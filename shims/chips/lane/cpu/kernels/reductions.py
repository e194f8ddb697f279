"""Reductions along one axis. Each output combines `count` elements, `stride` apart."""

from shims.chips.lane.cpu.kernels.strided import Sizes, elements, offset, share
from shims.vector import (
    LANES,
    ONE,
    Known,
    Ptr,
    Routine,
    Vec,
    add_compensated,
    lane_numbers,
    load,
    load_some,
    routine,
    shuffle,
    store_some,
    where,
)

RUN = 256
"""Terms that one accumulator takes in a row. A longer sum is made of runs, whose totals are added with compensation."""
RUN_ALONG = RUN * LANES
"""Elements of a run that lie side by side."""


@routine
def plus(x: Vec, y: Vec) -> Vec:
    return x + y


@routine
def times(x: Vec, y: Vec) -> Vec:
    return x * y


@routine
def as_is(x: Vec, count: int) -> Vec:
    return x


@routine
def divided(x: Vec, count: int) -> Vec:
    return x / count


BY_1, BY_2, BY_4, BY_8 = (Known((*range(n, 2 * n), *range(n))) for n in (1, 2, 4, 8))


@routine
def along(x: Ptr, count: int, stride: int, lanes: int, combine: Routine, nothing: Vec) -> Vec:
    """One output, from elements that lie side by side. Four vectors go at once, so that none waits for another."""
    result, whole = nothing, count - count % (4 * LANES)
    for at in range(0, whole, 4 * LANES):
        front, back = x + at, x + at + 2 * LANES
        four = combine(combine(load(front), load(front + LANES)), combine(load(back), load(back + LANES)))
        result = combine(result, four)
    for at in range(whole, count, LANES):
        result = combine(result, where(lane_numbers() < count - at, load_some(x + at, count - at), nothing))
    result = combine(result, shuffle(result, BY_8))
    result = combine(result, shuffle(result, BY_4))
    result = combine(result, shuffle(result, BY_2))
    return combine(result, shuffle(result, BY_1))


@routine
def across(x: Ptr, count: int, stride: int, lanes: int, combine: Routine, nothing: Vec) -> Vec:
    """Neighbouring outputs, one to a lane."""
    result = nothing
    for term in range(count):
        result = combine(result, load_some(x + term * stride, lanes))
    return result


@routine
def at_once(way: Routine, x: Ptr, count: int, stride: int, lanes: int, combine: Routine, nothing: Vec) -> Vec:
    return way(x, count, stride, lanes, combine, nothing)


@routine
def in_runs(way: Routine, x: Ptr, count: int, stride: int, lanes: int, combine: Routine, nothing: Vec) -> Vec:
    """For a long sum of floats."""
    sums = lost = nothing
    run = RUN_ALONG if stride == 1 else RUN
    for start in range(0, count, run):
        terms = way(x + start * stride, min(run, count - start), stride, lanes, combine, nothing)
        sums, lost = add_compensated(sums, lost, terms)
    return sums


@routine
def reduce(
    chunk: int,
    chunks: int,
    shape: Sizes,
    width: int,
    x: Ptr,
    x_strides: Sizes,
    count: int,
    stride: int,
    out: Ptr,
    out_strides: Sizes,
    way: Routine,
    cut: Routine,
    combine: Routine,
    nothing: Routine,
    conclude: Routine,
) -> None:
    """`shape` counts lines of `width` outputs."""
    vectors = (width + LANES - 1) // LANES
    first, stop = share(chunk, chunks, elements(shape) * vectors)
    for unit in range(first, stop):
        line, at = (unit, 0) if vectors == 1 else (unit // vectors, unit % vectors * LANES)
        result = cut(way, x + offset(line, shape, x_strides) + at, count, stride, width - at, combine, nothing(ONE))
        store_some(out + offset(line, shape, out_strides) + at, conclude(result, count), width - at)
