"""Attention in tiles on the tensor cores, with an online softmax.

A block takes 64 rows of one head, and up to 128 columns of the values; a warp takes 16 of the rows. Lane 4g + t holds
rows g and g + 8 of every product, so its scores are already where the next product wants its weights.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from operator import add, or_

from numerics.dtypes import DType
from shims.chips.lane.cuda.kernels.decode import LOWEST, Spans, soft_capped
from shims.chips.lane.cuda.kernels.fragments import Fragments, as_halves, as_words, fragments, product_of
from shims.chips.lane.cuda.kernels.rounding import LINE, Rounded, seen_between, write_keys
from shims.chips.lane.cuda.kernels.together import SPARE, across_block, across_lanes
from shims.chips.lane.cuda.simt import (
    BOOL,
    F32,
    I32,
    Ptr,
    Val,
    Var,
    barrier,
    block,
    exp,
    fma,
    lane,
    loop,
    maximum,
    minimum,
    shared,
    thread,
    value,
    warp,
    when,
    where,
)
from shims.chips.lane.shapes import KEY_TILE

BAND = 64
THREADS = 128
LINE_PITCH = LINE + 4
SLOTS = [eight + i for eight in range(0, KEY_TILE, 8) for i in range(2)]
"""Those of a tile whose scores a lane holds, counted from 2t."""


def columns_of(rounded: Rounded) -> int:
    """Of the values, in a block: as many as its registers hold beside the queries, in equal shares."""
    sizes = (32, 64, 96, 128) if rounded.key_room <= 128 else (32, 64)
    return max(size for size in sizes if rounded.value_room % size == 0)


def staged(rounded: Rounded) -> tuple[int, ...]:
    """The queries, the keys, the values' scales and their lines."""
    return rounded.key_tile, rounded.key_tile, KEY_TILE, columns_of(rounded) * LINE_PITCH, SPARE


def _not_finite(halves: Val) -> Val:
    """Ones in the place of each f16 that is an infinity or NaN."""
    return (((halves & 0x7C007C00) + 0x04000400) >> 15 & 0x00010001) * 0xFFFF


class _Row:
    """One row's softmax so far. Four lanes share it, each with its own part of the sum."""

    def __init__(self, number: Val, top: Val, seen: Spans) -> None:
        self.number, (self.first, self.last) = number, seen.of(minimum(top + number, seen.rows - 1))
        self.best, self.total = Var(LOWEST), Var(0.0)

    def sees(self, base: Val) -> list[Val]:
        return [(self.first - base <= slot) & (self.last - base > slot) for slot in SLOTS]

    def weights(self, scores: Sequence[Val]) -> tuple[list[Val], Val]:
        """Those of a tile's scores, and the factor by which all before them shrink."""
        best = maximum(self.best, across_lanes(reduce(maximum, scores), maximum, 4))
        weights, shrink = [exp(score - best) for score in scores], exp(self.best - best)
        self.best.set(best)
        self.total.set(fma(self.total, shrink, reduce(add, weights)))
        return weights, shrink


def attend_tiles(
    queries: Ptr,
    key_tiles: Ptr,
    value_tiles: Ptr,
    spans: tuple[Ptr, Ptr, Val, Val],
    heads: Val,
    groups: Val,
    key_width: Val,
    value_width: Val,
    scale: Val,
    cap: Val | None,
    out: Ptr,
    rounded: Rounded,
) -> None:
    seen, columns, pitch = Spans(*spans), columns_of(rounded), rounded.key_pitch
    rest, part = divmod(block(), rounded.value_room // columns)
    band, head = divmod(rest, heads)
    top, left, (g, t) = band * BAND, part * columns, divmod(lane(), 4)
    first_tile = head // (heads // groups) * ((seen.slots + (KEY_TILE - 1)) // KEY_TILE)
    asking, keys, value_scales, lines, spare = shared(staged(rounded))
    words = rounded.key_room // 2

    def query(row: Val, column: Val) -> Val:
        inside = (top + row < seen.rows) & (column < key_width)
        return queries.row((top + row) * heads + head, key_width).get(column, inside)

    def values_of(tile: Val) -> Ptr:
        return value_tiles.row(first_tile + tile, rounded.value_tile)

    write_keys(query, asking, rounded)
    rows = [_Row(warp() * 16 + g + down, top, seen) for down in (0, 8)]
    mixed, stained = [[Var(0.0) for _ in range(4)] for _ in range(columns // 8)], Var(0)
    lowest, highest = seen_between(seen, top, top + BAND)
    for tile in loop(lowest // KEY_TILE, where(lowest < highest, (highest + (KEY_TILE - 1)) // KEY_TILE, 0)):
        for at in loop(thread() * 4, rounded.key_tile, THREADS * 4):
            (keys.view(I32) + at).store((key_tiles.row(first_tile + tile, rounded.key_tile) + at).load(4))
        with when(thread() < KEY_TILE):
            value_scales[thread()] = values_of(tile).view(F32)[thread()]
        barrier()

        asked = fragments(asking + (rows[0].number * pitch + t), words, rounded.planes, (0, 8 * pitch))
        dots = _dots(asked, keys + (g * pitch + t), highest - tile * KEY_TILE, rounded)
        key_scales, weights, shrinks = keys + words + 2 * t * pitch, [], []
        for r, row in enumerate(rows):
            sees, factor, scores = row.sees(tile * KEY_TILE + 2 * t), asking[row.number * pitch + words] * scale, []
            for slot, seeing in zip(SLOTS, sees, strict=True):
                dot = dots[slot // 8][2 * r + slot % 2]
                score = (dot * key_scales[slot * pitch] if rounded.words else dot) * factor
                scores.append(where(seeing, soft_capped(score, cap), -math.inf))
            own, shrink = row.weights(scores)
            if rounded.words:
                own = [where(sees[i], own[i] * (value_scales + 2 * t)[slot], 0) for i, slot in enumerate(SLOTS)]
            weights.append(own)
            shrinks.append(shrink)

        given, steps = as_words(weights) if rounded.words else (as_halves(weights), [value(1.0)] * 2)
        _stage_values(values_of(tile), left, lines.view(I32), stained, rounded)
        barrier()
        for j, sums in enumerate(mixed):
            with when(left + 8 * j < value_width):  # a branch for the same reason as in `_dots`
                eight = fragments(lines + 8 * j * LINE_PITCH + (g * LINE_PITCH + t), LINE, rounded.planes)
                for i, (each, more) in enumerate(zip(sums, product_of(given, eight), strict=True)):
                    each.set(fma(more, steps[i // 2], each * shrinks[i // 2]))

    suspect = None if rounded.words else across_block([stained.to(BOOL).to(I32)], maximum, spare)[0] > 0
    for r, row in enumerate(rows):
        inverse = 1 / across_lanes(row.total, add, 4)
        with when(top + row.number < seen.rows):
            result = out.row((top + row.number) * heads + head, value_width)
            for j, i in product(range(columns // 8), range(2)):
                with when(8 * j + i < value_width - (left + 2 * t)):
                    (result + (left + 2 * t))[8 * j + i] = where(row.first < row.last, mixed[j][2 * r + i] * inverse, 0)
            if suspect is not None:
                with when(suspect):
                    _restore(result, left + 2 * t, minimum(left + columns, value_width), row, values_of)


def _dots(asked: Fragments, keys: Ptr, count: Val, rounded: Rounded) -> list[list[Var]]:
    """By each eight keys. The branches skip little, but keep the assembler from overlapping so much that it spills."""
    dots = [[Var(0.0) for _ in range(4)] for _ in range(KEY_TILE // 8)]
    for first in range(0, len(dots), 2):
        with when(8 * first < count):
            for j in first, first + 1:
                eight = fragments(keys + 8 * j * rounded.key_pitch, rounded.key_room // 2, rounded.planes)
                for dot, found in zip(dots[j], product_of(asked, eight), strict=True):
                    dot.set(found)
    return dots


def _stage_values(tile: Ptr, left: Val, lines: Ptr, stained: Var, rounded: Rounded) -> None:
    """A zero weight would not keep an f16 NaN out of the rows that do not see it. So it is left out, and noted."""
    for at in loop(thread() * 4, columns_of(rounded) * LINE, THREADS * 4):
        run = (tile + KEY_TILE + (left * LINE + at)).load(4)
        if not rounded.words:
            stained.set(reduce(or_, map(_not_finite, run), value(stained)))
            run = [halves & ~_not_finite(halves) for halves in run]
        (lines + (at // LINE * LINE_PITCH + at % LINE)).store(run)


def _restore(result: Ptr, begin: Val, end: Val, row: _Row, values_of: Callable[[Val], Ptr]) -> None:
    """Spoil this lane's columns of a row, where it sees a value that `_stage_values` left out."""
    for pair_at in loop(begin, end, 8):
        for column in loop(pair_at, minimum(pair_at + 2, end)):
            for slot in loop(row.first, row.last):
                x = (values_of(slot // KEY_TILE) + KEY_TILE + column * LINE).view(DType.F16)[slot % KEY_TILE]
                with when(~(abs(x) < math.inf)):
                    result[column] = math.nan
