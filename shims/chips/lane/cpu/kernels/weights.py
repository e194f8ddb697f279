"""Reading `layouts.Interleaved` blocks. A `form` is their `Codes`, `Scales` and lanes, all fixed at compile time."""

from typing import TypeAlias

from shims.chips.lane.block_formats import E2M1, LINEAR, NONLINEAR, TABLES
from shims.chips.lane.cpu.kernels.words import BLOCK
from shims.vector import (
    F16,
    F32,
    I8,
    I32,
    ONE,
    U8,
    Known,
    Ptr,
    Vec,
    convert,
    load,
    look_up,
    prefetch,
    reinterpret,
    routine,
    store,
    view,
    where,
    zeros,
)

Form: TypeAlias = tuple[tuple[int, int, int], tuple[int, int, int, int], int]
NONLINEAR_TABLE, E2M1_TABLE = Known(TABLES[NONLINEAR]), Known(TABLES[E2M1])
EACH_BYTE = 0x01010101
LINE = 64
AHEAD = 8192
"""How far ahead of its reads a product asks for memory, in bytes."""


@routine
def block_bytes(form: Form) -> int:
    (bits, _, _), (nbytes, _, _, _), lanes = form
    return lanes * (nbytes + 4 * bits)


@routine
def block_at(group: Ptr, block: int, form: Form) -> Ptr:
    (bits, _, _), (nbytes, nested, _, _), lanes = form
    return group + lanes * (block * (nbytes + 4 * bits) + nested * 4 * ((block >> 3) + 1))


@routine
def read_ahead(p: Ptr, nbytes: int) -> None:
    for line in range(0, nbytes, LINE):
        prefetch(p + AHEAD + line)


@routine
def scale_and_floor(group: Ptr, block: int, half: int, form: Form) -> tuple[Vec, Vec]:
    """Of one half of a block. A value is scale * level - floor."""
    _, (nbytes, nested, halved, floored), lanes = form
    header, no_floor = block_at(group, block, form), zeros(F32, ONE, lanes)
    if not nested and nbytes == 1:
        exponent = convert(load(view(header, U8), lanes), I32)
        return reinterpret(where(exponent < 2, exponent + 1 << 21, exponent - 1 << 23), F32), no_floor
    if not nested:
        return load(view(header, F16), lanes), -load(view(header, F16) + lanes, lanes) if floored else no_floor
    factors, planes = view(block_at(group, block & ~7, form) + -4 * lanes, F16), view(header, I8)
    scale = convert(load(planes + half * halved * lanes, lanes), I32)
    if not floored:
        return load(factors, lanes) * convert(scale, F32), no_floor
    if halved:
        scale, floor = scale & 15, scale >> 4 & 15
    else:
        floor = convert(load(planes + lanes, lanes), I32)
    return load(factors, lanes) * convert(scale, F32), load(factors + lanes, lanes) * convert(floor, F32)


@routine
def is_signed(form: Form) -> bool:
    """Whether `quad` gives signed levels. Other codes are multiplied as they are, and their zero comes off later."""
    bits, _, table = form[0]
    return bits == 8 or table != LINEAR


@routine
def field(units: Ptr, j: int, width: int, lanes: int) -> Vec:
    at = j * width
    return load(units + (at >> 3) * lanes, lanes) >> (at & 7) & ((1 << width) - 1) * EACH_BYTE


@routine
def quad(header: Ptr, j: int, form: Form) -> Vec:
    """Codes 4j to 4j + 3 of each row, as the bytes of its lane."""
    (bits, _, table), (nbytes, _, _, _), lanes = form
    units = view(header + nbytes * lanes, I32)
    if bits == 8:
        return load(units + j * lanes, lanes)
    low = 4 if bits >= 4 else 2
    codes = field(units, j, low, lanes)
    if bits > low:
        codes |= field(units + low * lanes, j, bits - low, lanes) << low
    if table != LINEAR:
        return look_up(codes, NONLINEAR_TABLE) if table == NONLINEAR else look_up(codes, E2M1_TABLE)
    return codes


@routine
def decode_block(group: Ptr, block: int, form: Form, out: Ptr) -> None:
    """A block's values into out[32, lanes], exactly as its format decodes."""
    (_, zero, _), _, lanes = form
    first, second = scale_and_floor(group, block, 0, form), scale_and_floor(group, block, 1, form)
    for j in range(BLOCK // 4):
        codes, (scale, floor) = quad(block_at(group, block, form), j, form), first if j < 4 else second
        for byte in range(4):
            level = (codes << 24 - 8 * byte >> 24) - zero
            store(out + (4 * j + byte) * lanes, convert(level, F32) * scale - floor)
