"""Writing 32 values of a row: as floats, or as one record of `layouts.Words`."""

from shims.chips.lane.cpu.layouts import BLOCK, PAIRED
from shims.vector import (
    F32,
    I8,
    I16,
    I32,
    LANES,
    Known,
    Ptr,
    Vec,
    clamp,
    convert,
    largest,
    maximum,
    nearest_ints,
    reinterpret,
    routine,
    shuffle,
    store,
    store_some,
    total,
    view,
    where,
    zeros,
)

PAIRING = Known(tuple(PAIRED))


@routine
def magnitude_bits(x: Vec) -> Vec:
    """Magnitudes order as these integers do, with NaN above all."""
    return reinterpret(x, I32) & 0x7FFFFFFF


@routine
def word_scale(magnitudes: Vec) -> Vec:
    """max|x| / 127 in every lane, from `magnitude_bits`. It is NaN unless every x is finite."""
    most = reinterpret(zeros(I32) + largest(magnitudes), F32)
    return most / 127 + (most - most)


@routine
def in_steps(x: Vec, scale: Vec) -> Vec:
    """x / scale. It divides, because the reciprocal of a tiny scale overflows."""
    return clamp(x / where(scale > 0, scale, 1), -127, 127)


@routine
def put_floats(out: Ptr, at: int, a: Vec, b: Vec, count: int) -> None:
    store_some(out + at, a, count)
    store_some(out + at + LANES, b, count - LANES)


@routine
def block_codes(record: Ptr, a: Vec, b: Vec, words: int) -> tuple[Vec, Vec]:
    """The codes of a block. Its scale and their sums go into the record."""
    scale, steps = word_scale(maximum(magnitude_bits(a), magnitude_bits(b))), 1 << 7 * (words - 1)
    first, second = nearest_ints(in_steps(a, scale) * steps), nearest_ints(in_steps(b, scale) * steps)
    store_some(view(record + BLOCK * words, F32), scale, 1)
    sums = view(record + BLOCK * words, I32) + 1
    sums[0], sums[1] = total(first), total(first + second)
    return first, second


@routine
def record_bytes(words: int) -> int:
    return BLOCK * words + 12


@routine
def put_one_word(out: Ptr, at: int, a: Vec, b: Vec, count: int) -> None:
    record = out + at // BLOCK * record_bytes(1)
    first, second = block_codes(record, a, b, 1)
    store(view(record, I8), convert(first, I8))
    store(view(record, I8) + LANES, convert(second, I8))


@routine
def put_two_words(out: Ptr, at: int, a: Vec, b: Vec, count: int) -> None:
    record = out + at // BLOCK * record_bytes(2)
    first, second = block_codes(record, a, b, 2)
    store(view(record, I16), convert(shuffle(first, PAIRING), I16))
    store(view(record, I16) + LANES, convert(shuffle(second, PAIRING), I16))
