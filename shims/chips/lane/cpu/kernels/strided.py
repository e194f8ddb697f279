"""Kernels for tensors of any rank. A `shape` comes with `strides` for each operand, in elements."""

from typing import TypeAlias

from shims.vector import (
    LANES,
    Known,
    Ptr,
    Routine,
    Vec,
    gather,
    lane_numbers,
    load_some,
    routine,
    shuffle,
    store_some,
    where,
)

Sizes: TypeAlias = tuple[int, ...]


@routine
def share(chunk: int, chunks: int, count: int) -> tuple[int, int]:
    """This chunk's part of range(count)."""
    return count * chunk // chunks, count * (chunk + 1) // chunks


@routine
def elements(shape: Sizes) -> int:
    count = 1
    for axis in range(len(shape)):
        count *= shape[axis]
    return count


@routine
def offset(index: int, shape: Sizes, strides: Sizes) -> int:
    """Where the element with this row-major index lies."""
    at = 0
    for axis in range(len(shape) - 1, -1, -1):
        if shape[axis] > 1:
            at += index % shape[axis] * strides[axis]
            index //= shape[axis]
    return at


@routine
def load_along(p: Ptr, stride: int, count: int) -> Vec:
    return load_some(p, count) if stride == 1 else gather(p, stride, count)


@routine
def pointwise(
    chunk: int, chunks: int, shape: Sizes, width: int, arrays: tuple[tuple[Ptr, Sizes, int], ...], line: Routine
) -> None:
    """The generated routine `line` does part of one line of `width` elements. `shape` counts the lines."""
    at, stop = share(chunk, chunks, elements(shape) * width)
    while at < stop:
        first = at % width
        last = min(width, first + stop - at)
        line(arrays, shape, at // width, first, last)
        at += last - first


@routine
def plus(x: Vec, y: Vec) -> Vec:
    return x + y


@routine
def as_is(x: Vec, count: int) -> Vec:
    return x


@routine
def divided(x: Vec, count: int) -> Vec:
    return x / count


SWAPS = Known((1, 0)), Known((2, 3, 0, 1)), Known((*range(4, 8), *range(4))), Known((*range(8, 16), *range(8)))
BY_1, BY_2, BY_4, BY_8 = SWAPS


@routine
def reduce(
    chunk: int,
    chunks: int,
    shape: Sizes,
    x: Ptr,
    x_strides: Sizes,
    count: int,
    stride: int,
    out: Ptr,
    out_strides: Sizes,
    combine: Routine,
    adds: int,
    conclude: Routine,
) -> None:
    """Each output combines `count` elements, `stride` apart. Spare lanes hold zero if it `adds`, else the first."""
    first, stop = share(chunk, chunks, elements(shape))
    for index in range(first, stop):
        line = x + offset(index, shape, x_strides)
        spare = gather(line, 0, 0 if adds else LANES)
        result = spare
        for at in range(0, count, LANES):
            some = load_along(line + at * stride, stride, count - at)
            result = combine(result, where(lane_numbers() < min(count - at, LANES), some, spare))
        result = combine(result, shuffle(result, BY_8))
        result = combine(result, shuffle(result, BY_4))
        result = combine(result, shuffle(result, BY_2))
        store_some(out + offset(index, shape, out_strides), conclude(combine(result, shuffle(result, BY_1)), count), 1)
