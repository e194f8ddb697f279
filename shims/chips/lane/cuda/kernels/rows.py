"""Kernels in which a block works along a row: norms, softmax and RoPE. And quantizing by itself."""

import math
from collections.abc import Callable
from operator import add

from shims.chips.lane.cuda.kernels.indexing import last_writer
from shims.chips.lane.cuda.kernels.reductions import SPARE, Combine, block_reduce, thread_reduce
from shims.chips.lane.cuda.kernels.strided import everyone
from shims.chips.lane.cuda.kernels.words import put
from shims.chips.lane.cuda.simt import (
    F32,
    Ptr,
    Val,
    block,
    exp,
    fma,
    loop,
    maximum,
    shared,
    sqrt,
    thread,
    threads,
    value,
    when,
)


def _along(width: Val, term: Callable[[Val], Val], combine: Combine = add, initial: float = 0.0) -> Val:
    (spare,) = shared([SPARE])
    result = thread_reduce(term, thread(), width, threads(), combine, value(initial))
    return block_reduce([result], combine, spare)[0]


def _root_mean_square(width: Val, element: Callable[[Val], Val], eps: Val) -> Val:
    def square(at: Val) -> Val:
        x = element(at)
        return x * x

    return sqrt(_along(width, square) / width.to(F32) + eps)


def quantize(x: Ptr, rows: Val, width: Val, out: Ptr, words: int) -> None:
    row, column = divmod(everyone(), width)
    with when(row < rows):
        put(out, row, column, width, x[everyone()], words)


def rms_norm(
    x: Ptr, residual: Ptr | None, gain: Ptr, width: Val, eps: Val, both: Ptr | None, out: Ptr, words: int
) -> None:
    """With a residual, it is the norm of their sum, which goes to `both`."""

    def element(at: Val) -> Val:
        return x.row(block(), width)[at] + residual.row(block(), width)[at] if residual else x.row(block(), width)[at]

    size = _root_mean_square(width, element, eps)
    for at in loop(thread(), width, threads()):
        total = element(at)
        if both:
            both.row(block(), width)[at] = total
        put(out, block(), at, width, total / size * gain[at], words)


def layer_norm(x: Ptr, gain: Ptr, bias: Ptr, width: Val, eps: Val, out: Ptr) -> None:
    row = x.row(block(), width)
    mean = _along(width, row.__getitem__) / width.to(F32)
    size = _root_mean_square(width, lambda at: row[at] - mean, eps)
    for at in loop(thread(), width, threads()):
        out.row(block(), width)[at] = fma((row[at] - mean) / size, gain[at], bias[at])


def softmax(x: Ptr, width: Val, pitch: Val, out: Ptr) -> None:
    row = x.row(block(), pitch)
    top = _along(width, row.__getitem__, maximum, -math.inf)
    total = _along(width, lambda at: exp(row[at] - top))
    for at in loop(thread(), width, threads()):
        out.row(block(), pitch)[at] = exp(row[at] - top) / total


def rotate(x: Ptr, cos: Ptr, sin: Ptr, heads: Val, half: Val, out: Ptr, place: Val | None = None) -> None:
    """The block's row of x goes to the same row of `out`, or to `place`."""
    source, target = x.row(block(), heads * half * 2), out.row(block() if place is None else place, heads * half * 2)
    for number in loop(thread(), heads * half, threads()):
        head, at = divmod(number, half)
        c, s, first = cos.row(block(), half)[at], sin.row(block(), half)[at], head * half * 2 + at
        a, b = source[first], source[first + half]
        target[first], target[first + half] = fma(a, c, -(b * s)), fma(b, c, a * s)


def rotate_write(
    queries: Ptr,
    keys: Ptr,
    values: Ptr,
    cos: Ptr,
    sin: Ptr,
    slots: Ptr,
    rows: Val,
    size: Val,
    heads: Val,
    groups: Val,
    half: Val,
    value_width: Val,
    out: Ptr,
    key_cache: Ptr,
    value_cache: Ptr,
) -> None:
    rotate(queries, cos, sin, heads, half, out)
    with last_writer(slots, rows, size) as place:
        rotate(keys, cos, sin, groups, half, key_cache, place)
        for at in loop(thread(), groups * value_width, threads()):
            value_cache.row(place, groups * value_width)[at] = values.row(block(), groups * value_width)[at]
