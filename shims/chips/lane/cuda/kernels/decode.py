"""Decode attention, a row at a time in f32: each split of the KV cache gives a partial result, and they are merged.

A partial result is, for one row, head and split: the weighted sum of values, the largest score, the sum of weights.
"""

import math
from operator import add
from typing import NamedTuple

from shims.chips.lane.attention import LOWEST
from shims.chips.lane.cuda.kernels.reductions import SPARE, block_reduce, chained
from shims.chips.lane.cuda.kernels.strided import everyone
from shims.chips.lane.cuda.kernels.words import put
from shims.chips.lane.cuda.layouts import rounded_up
from shims.chips.lane.cuda.simt import (
    Ptr,
    Val,
    Var,
    barrier,
    block,
    clamp,
    exp,
    fma,
    loop,
    maximum,
    minimum,
    shared,
    tanh,
    thread,
    value,
    when,
    where,
)

SLOTS = 128
"""The threads of a block. Each scores one slot of a tile, and then mixes some columns of the values."""
MOST_HEADS = 4
MOST_SPLITS = 16
WIDEST_VALUE = 1024


class Bundle(NamedTuple):
    """The heads that a block takes together, since they share their keys (GQA)."""

    heads: int
    key_room: int
    value_room: int
    """The widths, rounded up to multiples of `SLOTS`."""
    run: int
    """Elements of a key that are read at once."""

    @staticmethod
    def of(sharing: int, key_width: int, value_width: int) -> "Bundle":
        heads = max(count for count in range(1, MOST_HEADS + 1) if sharing % count == 0)
        return Bundle(heads, rounded_up(key_width, SLOTS), rounded_up(value_width, SLOTS), 1 if key_width % 8 else 8)

    @property
    def staged(self) -> tuple[int, ...]:
        """The queries, and the weights [slot, head]."""
        return self.heads * self.key_room, SLOTS * MOST_HEADS, SPARE


class Spans(NamedTuple):
    start: Ptr
    stop: Ptr
    rows: Val
    slots: Val

    def of(self, row: Val) -> tuple[Val, Val]:
        """The slots that a row sees."""
        first = clamp(self.start[row], 0, self.slots)
        return first, clamp(self.stop[row], first, self.slots)


def soft_capped(score: Val, cap: Val | None) -> Val:
    return score if cap is None else tanh(score / cap) * cap


def attend_split(
    queries: Ptr,
    keys: Ptr,
    values: Ptr,
    spans: tuple[Ptr, Ptr, Val, Val],
    heads: Val,
    groups: Val,
    key_width: Val,
    value_width: Val,
    value_pitch: Val,
    scale: Val,
    cap: Val | None,
    splits: Val,
    partial: Ptr,
    bundle: Bundle,
) -> None:
    number, split = divmod(block(), splits)
    query = number * bundle.heads
    row, head = divmod(query, heads)
    group = head // (heads // groups)
    first, last = Spans(*spans).of(row)
    length = rounded_up((last - first + splits - 1) // splits, SLOTS)  # by the row's span alone, and so is the result
    begin = first + split * length
    end = minimum(begin + length, last)

    staged, weights, spare = shared(bundle.staged)
    for at in loop(thread(), key_width, SLOTS):
        for h in range(bundle.heads):
            (staged + h * bundle.key_room)[at] = queries.row(query + h, key_width)[at]
    barrier()
    columns = [thread() + at for at in range(0, bundle.value_room, SLOTS)]
    best, total = ([Var(initial) for _ in range(bundle.heads)] for initial in (LOWEST, 0.0))
    mixed = [[Var(0.0) for _ in columns] for _ in range(bundle.heads)]
    for tile in loop(begin, end, SLOTS):
        scores = [Var(-math.inf) for _ in range(bundle.heads)]
        with when(tile + thread() < end):
            key = keys.row((tile + thread()) * groups + group, key_width)
            for score, dot in zip(scores, _dots(staged, key, key_width, bundle), strict=True):
                score.set(soft_capped(dot * scale, cap))
        for h, top in enumerate(block_reduce(scores, maximum, spare)):
            top = maximum(top, best[h])
            shrink, weight = exp(best[h] - top), exp(scores[h] - top)
            best[h].set(top)
            total[h].set(fma(total[h], shrink, weight))
            (weights + h)[thread() * MOST_HEADS] = weight
            for each in mixed[h]:
                each.set(each * shrink)
        barrier()
        for at in loop(0, minimum(end - tile, SLOTS)):
            by_head = (weights + at * MOST_HEADS).load(MOST_HEADS)
            for c, column in enumerate(columns):
                x = values.row((tile + at) * groups + group, value_pitch).get(column, column < value_width)
                for h in range(bundle.heads):
                    mixed[h][c].set(fma(by_head[h], x, mixed[h][c]))

    for h, weight in enumerate(block_reduce(total, add, spare)):
        out = partial.row((query + h) * splits + split, value_width + 2)
        for column, each in zip(columns, mixed[h], strict=True):
            with when(column < value_width):
                out[column] = each
        with when(thread().equals(0)):
            out[value_width], out[value_width + 1] = best[h], weight


def _dots(staged: Ptr, key: Ptr, width: Val, bundle: Bundle) -> list[Var]:
    dots = [Var(0.0) for _ in range(bundle.heads)]
    for at in loop(0, width, bundle.run):
        elements = (key + at).load(bundle.run)
        for h, dot in enumerate(dots):
            dot.set(chained(fma, (staged + h * bundle.key_room + at).load(bundle.run), elements, value(dot)))
    return dots


def merge_splits(
    partial: Ptr, spans: tuple[Ptr, Ptr, Val, Val], heads: Val, width: Val, splits: Val, out: Ptr, words: int
) -> None:
    """A thread takes one element of the result, whose heads lie side by side."""
    query, column = divmod(everyone(), width)
    row, seen = query // heads, Spans(*spans)
    with when(row < seen.rows):
        top, total, mixed = Var(LOWEST), Var(0.0), Var(0.0)
        for split in loop(0, splits):
            top.set(maximum(top, partial.row(query * splits + split, width + 2)[width]))
        for split in loop(0, splits):
            part = partial.row(query * splits + split, width + 2)
            shrink = exp(part[width] - top)
            total.set(fma(part[width + 1], shrink, total))
            mixed.set(fma(part[column], shrink, mixed))
        first, last = seen.of(row)
        put(out, row, everyone() - row * heads * width, heads * width, where(first < last, mixed / total, 0), words)
