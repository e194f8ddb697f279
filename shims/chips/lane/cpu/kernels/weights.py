"""Reading `layouts.Interleaved` blocks. A `form` is (bits, zero, nested, lanes), all fixed at compile time."""

from typing import TypeAlias

from shims.chips.lane.cpu.kernels.words import BLOCK
from shims.vector import F16, F32, I8, I32, ONE, Ptr, Vec, convert, load, prefetch, routine, store, view, zeros

Form: TypeAlias = tuple[int, int, int, int]
EACH_BYTE = 0x01010101
LINE = 64
AHEAD = 2048
"""How far ahead of its reads a product asks for memory, in bytes."""


@routine
def block_at(group: Ptr, block: int, form: Form) -> Ptr:
    bits, _, nested, lanes = form
    return group + lanes * (block * (2 + 4 * bits) + nested * 4 * ((block >> 3) + 1))


@routine
def read_ahead(p: Ptr, nbytes: int) -> None:
    for line in range(0, nbytes, LINE):
        prefetch(p + AHEAD + line)


@routine
def scales(group: Ptr, block: int, form: Form) -> tuple[Vec, Vec, Vec]:
    """The scales of a block's two halves, and its floor: a value is scale * (code - zero) - floor."""
    bits, _, nested, lanes = form
    header, no_floor = block_at(group, block, form), zeros(F32, ONE, lanes)
    if not nested:
        scale = load(view(header, F16), lanes)
        return scale, scale, no_floor
    factors = view(block_at(group, block & ~7, form) + -4 * lanes, F16)
    first, second = convert(load(view(header, I8), lanes), F32), convert(load(view(header, I8) + lanes, lanes), F32)
    scale = load(factors, lanes) * first
    if bits == 6:
        return scale, load(factors, lanes) * second, no_floor
    return scale, scale, load(factors + lanes, lanes) * second


@routine
def quad(header: Ptr, j: int, form: Form) -> Vec:
    """Codes 4j to 4j + 3 of each row, as the bytes of its lane. Nibbles keep their zero; wider codes are signed."""
    bits, zero, _, lanes = form
    units = view(header + 2 * lanes, I32)
    if bits == 8:
        return load(units + j * lanes, lanes)
    codes = load(units + (j >> 1) * lanes, lanes) >> 4 * (j & 1) & 15 * EACH_BYTE
    if bits == 4:
        return codes
    at = j * (bits - 4)
    tops = load(units + (4 + (at >> 3)) * lanes, lanes) >> (at & 7) & ((1 << bits - 4) - 1) * EACH_BYTE
    return (codes | tops << 4) + (128 - zero) * EACH_BYTE ^ 128 * EACH_BYTE


@routine
def decode_block(group: Ptr, block: int, form: Form, out: Ptr) -> None:
    """A block's values into out[32, lanes], exactly as its format decodes."""
    bits, zero, _, lanes = form
    first, second, floor = scales(group, block, form)
    for j in range(BLOCK // 4):
        codes, scale = quad(block_at(group, block, form), j, form), first if j < 4 else second
        for byte in range(4):
            code = (codes << 24 - 8 * byte >> 24) - (zero if bits == 4 else 0)
            store(out + (4 * j + byte) * lanes, convert(code, F32) * scale - floor)
