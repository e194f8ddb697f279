"""Attention in tiles on the tensor cores, with an online softmax.

A block takes 64 rows of one head, and up to 128 columns of the values; a warp takes 16 of the rows. Lane 4g + t holds
rows g and g + 8 of every product, so its scores are already where the next product wants its weights.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from operator import add, or_
from typing import TypeAlias

from numerics.dtypes import DType
from shims.chips.lane.cuda.kernels.decode import LOWEST, Spans, soft_capped
from shims.chips.lane.cuda.kernels.rounding import LINE, Rounded, packed_bytes, seen_between, write_keys
from shims.chips.lane.cuda.kernels.together import SPARE, across_block, across_lanes, chained
from shims.chips.lane.cuda.simt import (
    BOOL,
    F32,
    I32,
    Operand,
    Ptr,
    Val,
    Var,
    barrier,
    block,
    exp,
    fma,
    function,
    lane,
    loop,
    maximum,
    minimum,
    mma,
    pair,
    shared,
    thread,
    value,
    warp,
    when,
    where,
)
from shims.chips.lane.forms import KEY_TILE

BAND = 64
THREADS = 128
LINE_PITCH = LINE + 4
THREE_WORDS = 127 * 128 * 128

Fragments: TypeAlias = Sequence[Sequence[Sequence[Val]]]
"""Registers by plane of words, and by step along k."""


def columns_of(rounded: Rounded) -> int:
    """Of the values, in a block: as many as its registers hold beside the queries, in equal shares."""
    most = 128 if rounded.key_room <= 128 else 64
    return max(size for size in range(32, most + 1, 32) if rounded.value_room % size == 0)


def staged(rounded: Rounded) -> tuple[int, ...]:
    """The keys, or at first the queries; the values' scales, and their lines."""
    return rounded.key_tile, KEY_TILE, columns_of(rounded) * LINE_PITCH, SPARE


def _fragments(start: Ptr, words: int, planes: int, downs: Sequence[int]) -> Fragments:
    """From a line of so many words. A takes its own and one further down, and B only its own."""
    each = words // planes
    return [
        [[start[plane * each + step + run + down] for run in (0, 4) for down in downs] for step in range(0, each, 8)]
        for plane in range(planes)
    ]


def _product(a: Fragments, b: Fragments) -> list[Val]:
    """Of words, in steps of both first words. Products of equal rank share an integer sum, and so do two ranks."""
    if len(b) == 1:
        return chained(mma, a[0], b[0], [value(0.0)] * 4)
    parts = []
    for high in 0, 2:
        sums, ranks = [value(0)] * 4, range(high, min(high + 2, len(a) + len(b) - 1))
        for rank in ranks:
            sums = sums if rank == high else [total << 7 for total in sums]
            for x, y in ((a[i], b[rank - i]) for i in range(len(a)) if 0 <= rank - i < len(b)):
                sums = chained(mma, x, y, sums)
        parts.append(([total.to(F32) for total in sums], 128.0 ** -ranks[-1]))
    (upper, coarse), (lower, fine) = parts
    return [fma(x, coarse, y * fine) for x, y in zip(upper, lower, strict=True)]


def _as_halves(weights: Sequence[Sequence[Val]]) -> Fragments:
    return [[[pair(row[at], row[at + 1]) for at in (first, first + 2) for row in weights] for first in range(0, 16, 4)]]


def _as_words(weights: Sequence[Sequence[Val]]) -> tuple[Fragments, list[Val]]:
    """Three words under each row's largest, and the steps of their first. No weight is negative."""
    codes, steps = [], []
    for row in weights:
        most = across_lanes(reduce(maximum, row), maximum, 4)
        lift = where(most < 2.0**-64, 2.0**64, 1.0)  # or the reciprocal could overflow
        factor = THREE_WORDS / where(most > 0, most * lift, 1)
        codes.append([function("round", x * lift * factor).to(I32) for x in row])
        steps.append(most / 127)
    planes = [
        [
            [packed_bytes([x >> shift & 127 for x in row[at : at + 4]]) for at in (first, first + 4) for row in codes]
            for first in (0, 8)
        ]
        for shift in (14, 7, 0)
    ]
    return planes, steps


def _not_finite(halves: Val) -> Val:
    """Ones in the place of each f16 that is an infinity or NaN."""
    return (((halves & 0x7C007C00) + 0x04000400) >> 15 & 0x00010001) * 0xFFFF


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
    keys, value_scales, lines, spare = shared(staged(rounded))
    codes, key_scales, lines = keys.view(I32), keys + rounded.key_room // 2, lines.view(I32)

    def query(row: Val, column: Val) -> Val:
        return queries.row((top + row) * heads + head, key_width).get(
            column, (top + row < seen.rows) & (column < key_width)
        )

    def values_of(tile: Val) -> Ptr:
        return value_tiles.row(first_tile + tile, rounded.value_tile)

    write_keys(query, keys, rounded)
    barrier()
    own = [warp() * 16 + g, warp() * 16 + g + 8]
    asked = _fragments(codes + (own[0] * pitch + t), rounded.key_room // 2, rounded.planes, (0, 8 * pitch))
    factors = [key_scales[row * pitch] * scale for row in own]
    edges = [seen.of(minimum(top + row, seen.rows - 1)) for row in own]
    best, total = ([Var(initial) for _ in own] for initial in (LOWEST, 0.0))
    mixed, stained = [[Var(0.0) for _ in range(4)] for _ in range(columns // 8)], Var(0)

    lowest, highest = seen_between(seen, top, top + BAND)
    for tile in loop(lowest // KEY_TILE, where(lowest < highest, (highest + (KEY_TILE - 1)) // KEY_TILE, 0)):
        barrier()
        for at in loop(thread() * 4, rounded.key_tile, THREADS * 4):
            (codes + at).store((key_tiles.row(first_tile + tile, rounded.key_tile) + at).load(4))
        _stage_values(values_of(tile), left, value_scales, lines, stained, rounded)
        barrier()

        slots = [2 * t + (8 * j + i) for j in range(KEY_TILE // 8) for i in range(2)]
        dots = [
            _product(
                asked, _fragments(codes + 8 * j * pitch + (g * pitch + t), rounded.key_room // 2, rounded.planes, [0])
            )
            for j in range(KEY_TILE // 8)
        ]
        weights, shrinks = [], []
        for r, (first, last) in enumerate(edges):
            scores = [dot[2 * r + i] for dot in dots for i in range(2)]
            if rounded.words:
                scores = [score * key_scales[slot * pitch] for score, slot in zip(scores, slots, strict=True)]
            sees = [(first - tile * KEY_TILE <= slot) & (slot < last - tile * KEY_TILE) for slot in slots]
            scores = [
                where(ok, soft_capped(x * factors[r], cap), -math.inf) for x, ok in zip(scores, sees, strict=True)
            ]
            peak = maximum(best[r], across_lanes(reduce(maximum, scores), maximum, 4))
            row = [exp(score - peak) for score in scores]
            shrinks.append(exp(best[r] - peak))
            best[r].set(peak)
            total[r].set(fma(total[r], shrinks[r], reduce(add, row)))
            if rounded.words:
                row = [where(ok, x * value_scales[slot], 0) for x, ok, slot in zip(row, sees, slots, strict=True)]
            weights.append(row)

        steps: Sequence[Operand]
        given, steps = _as_words(weights) if rounded.words else (_as_halves(weights), (1.0, 1.0))
        for j, sums in enumerate(mixed):
            more = _product(
                given, _fragments(lines + 8 * j * LINE_PITCH + (g * LINE_PITCH + t), LINE, rounded.planes, [0])
            )
            for i, each in enumerate(sums):
                each.set(fma(more[i], steps[i // 2], each * shrinks[i // 2]))

    suspect = across_block([stained.to(BOOL).to(I32)], maximum, spare)[0] > 0
    for r, (first, last) in enumerate(edges):
        weight = across_lanes(total[r], add, 4)
        with when(top + own[r] < seen.rows):
            result = out.row((top + own[r]) * heads + head, value_width)
            for j, i in product(range(columns // 8), range(2)):
                column = left + 2 * t + (8 * j + i)
                with when(column < value_width):
                    result[column] = where(first < last, mixed[j][2 * r + i] / weight, 0)
            if not rounded.words:
                with when(suspect):
                    _restore(result, left + 2 * t, minimum(left + columns, value_width), first, last, values_of)


def _stage_values(tile: Ptr, left: Val, scales: Ptr, lines: Ptr, stained: Var, rounded: Rounded) -> None:
    """A zero weight would not keep an f16 NaN out of the rows that do not see it. So it is left out, and noted."""
    with when(thread() < KEY_TILE):
        scales[thread()] = tile.view(F32)[thread()]
    for at in loop(thread() * 4, columns_of(rounded) * LINE, THREADS * 4):
        run = (tile + KEY_TILE + (left * LINE + at)).load(4)
        if not rounded.words:
            stained.set(reduce(or_, map(_not_finite, run), value(stained)))
            run = [halves & ~_not_finite(halves) for halves in run]
        (lines + (at // LINE * LINE_PITCH + at % LINE)).store(run)


def _restore(result: Ptr, begin: Val, end: Val, first: Val, last: Val, values_of: Callable[[Val], Ptr]) -> None:
    """Add what `_stage_values` left out to this lane's columns of a row that sees it."""
    for pair_at in loop(begin, end, 8):
        for column in loop(pair_at, minimum(pair_at + 2, end)):
            for slot in loop(first, last):
                x = (values_of(slot // KEY_TILE) + KEY_TILE + column * LINE).view(DType.F16)[slot % KEY_TILE]
                with when(~(abs(x) < math.inf)):
                    result[column] = math.nan
