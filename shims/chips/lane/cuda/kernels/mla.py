"""The kernels that only latent attention (MLA) needs. Weights stay packed, and are multiplied in f32."""

from numerics import WeightFormat
from shims.chips.lane.cuda.kernels.decode import Spans
from shims.chips.lane.cuda.kernels.rounding import Rounded, own_tile, write_keys, write_values
from shims.chips.lane.cuda.kernels.tiles import FLOAT_STAGE, TILE, along, float_tile, own_line
from shims.chips.lane.cuda.kernels.weights import WeightRow
from shims.chips.lane.cuda.simt import (
    Ptr,
    Val,
    Var,
    barrier,
    block,
    clamp,
    fma,
    loop,
    minimum,
    shared,
    thread,
    threads,
    when,
)
from shims.chips.lane.shapes import KEY_TILE


def absorb_keys(
    queries: Ptr, weights: Ptr, heads: Val, plain: Val, rotated: Val, rank: Val, out: Ptr, format: WeightFormat
) -> None:
    """A block turns one head's query into one against the latent rows."""
    query, absorbed = queries.row(block(), plain + rotated), out.row(block(), rank + rotated)
    for at in loop(thread() * 4, rank, threads() * 4):
        sums = [Var(0.0) for _ in range(4)]
        for term in loop(0, plain):
            x, line = query[term], WeightRow.of(weights, block() % heads * plain + term, rank, format)
            for total, weight in zip(sums, line.values(at), strict=True):
                total.set(fma(x, weight, total))
        for i, total in enumerate(sums):
            with when(at + i < rank):
                absorbed[at + i] = total
    for at in loop(thread(), rotated, threads()):
        absorbed[rank + at] = query[plain + at]


def staged(room: int) -> tuple[int, ...]:
    """A matmul's operands, and one head's keys or values for a tile of slots."""
    return *FLOAT_STAGE, KEY_TILE * room


def expand(
    latents: Ptr,
    weights: Ptr,
    spans: tuple[Ptr, Ptr, Val, Val],
    rank: Val,
    rotated: Val,
    width: Val,
    tiles: Ptr,
    format: WeightFormat,
    rounded: Rounded,
    keys: bool,
) -> None:
    """A block works out a tile of one head's keys or values, and rounds it. A key ends as its latent row does."""
    head, base, first, stop = own_tile(Spans(*spans))
    room = rounded.key_room if keys else rounded.value_room
    *stage, expanded = shared(staged(room))

    def latent(row: Val) -> Ptr:
        return latents.row(clamp(base + row, first, stop - 1), rank + rotated)

    def source(row: Val, column: Val) -> Val:
        own = expanded.get(row * room + column, column < width)
        ending = (width <= column) & (column < width + rotated)
        return own + latent(row).get(rank + column - width, ending) if keys else own

    with when(first < stop):
        for left in loop(0, width, TILE):
            line = WeightRow.of(weights, head * width + minimum(left + own_line(), width - 1), rank, format)
            for row, column, total in float_tile(along(latent(own_line()), rank), line.values, rank, stage):
                with when(left + column < width):
                    expanded[row * room + left + column] = total
        barrier()
        write, size = (write_keys, rounded.key_tile) if keys else (write_values, rounded.value_tile)
        write(source, tiles.row(block(), size), rounded)
