"""The sums of a product: `rows` rows of x against one group of weight rows, an output to a lane.

There is one routine for each way of reading x. All add a block of 32 terms at a time, in the same order for
any `rows`, so a row's result does not depend on its neighbours.
"""

from shims.chips.lane.cpu.kernels.weights import (
    Form,
    block_at,
    block_bytes,
    decode_block,
    is_signed,
    quad,
    read_ahead,
    scale_and_floor,
)
from shims.chips.lane.cpu.kernels.words import BLOCK, record_bytes
from shims.target import Static
from shims.vector import (
    F32,
    I16,
    I32,
    U8,
    Ptr,
    Vec,
    convert,
    dot_octets,
    dot_shorts,
    fma,
    load,
    octet_sums,
    reinterpret,
    routine,
    spread,
    stack,
    view,
    zeros,
)

WIDEST_BLOCK = BLOCK * 32
LOW_BYTES = 0x00FF00FF
SIGNED = Static(8)
"""The bits of codes that have a sign."""


@routine
def float_block(w: Ptr, x: Ptr, stride: int, terms: int, rows: int, lanes: int) -> Vec:
    sums = zeros(F32, rows, lanes)
    for term in range(terms):
        sums = fma(load(w + term * lanes, lanes), spread(x + term, stride, rows, lanes), sums)
    return sums


@routine
def by_floats(group: Ptr, x: Ptr, stride: int, k: int, form: Form, rows: int) -> Vec:
    """Float weights, of `bits` bits."""
    (bits, _, _), _, lanes = form
    sums = zeros(F32, rows, lanes)
    for at in range(0, k, BLOCK):
        if rows == 1:
            read_ahead(view(group + at * lanes, U8), 4 * bits * lanes)
        sums += float_block(group + at * lanes, x + at, stride, min(BLOCK, k - at), rows, lanes)
    return sums


@routine
def by_decoded(group: Ptr, x: Ptr, stride: int, k: int, form: Form, rows: int) -> Vec:
    """Block weights, decoded to f32."""
    lanes = form[2]
    sums, decoded = zeros(F32, rows, lanes), stack(F32, WIDEST_BLOCK)
    for block in range(k // BLOCK):
        if rows == 1:
            read_ahead(block_at(group, block, form), block_bytes(form))
        decode_block(group, block, form, decoded)
        sums += float_block(decoded, x + block * BLOCK, stride, BLOCK, rows, lanes)
    return sums


@routine
def add_shorts(dots: Vec, w: Vec, x: Ptr, stride: int, form: Form, rows: int) -> Vec:
    """A quad by four codes of two words: its even bytes, then its odd ones."""
    lanes = form[2]
    if is_signed(form):
        shorts = reinterpret(w, I16)
        even, odd = reinterpret(shorts << 8 >> 8, I32), reinterpret(shorts >> 8, I32)
    else:
        even, odd = w & LOW_BYTES, w >> 8 & LOW_BYTES
    dots = dot_shorts(dots, even, spread(x, stride, rows, lanes))
    return dot_shorts(dots, odd, spread(x + 1, stride, rows, lanes))


@routine
def add_octet(dots: Vec, header: Ptr, x: Ptr, stride: int, j: int, form: Form, words: int, rows: int) -> Vec:
    """Quads j and j + 1."""
    if words == 2:
        dots = add_shorts(dots, quad(header, j, form), x + 2 * j, stride, form, rows)
        return add_shorts(dots, quad(header, j + 1, form), x + 2 * j + 2, stride, form, rows)
    first, second = quad(header, j, form), quad(header, j + 1, form)
    if is_signed(form):
        return dot_octets(dots, first, second, x + j, stride, SIGNED)
    return dot_octets(dots, first, second, x + j, stride, form[0][0])


@routine
def add_half(dots: Vec, header: Ptr, x: Ptr, stride: int, j: int, form: Form, words: int, rows: int) -> Vec:
    """Four quads, written out so that every shift and offset is a constant."""
    dots = add_octet(dots, header, x, stride, j, form, words, rows)
    return add_octet(dots, header, x, stride, j + 2, form, words, rows)


@routine
def terms(dots: Vec, code_sum: Vec, scale: Vec, floor: Vec, form: Form, words: int) -> Vec:
    """The products of some weights by some codes of x, from the dots of their codes and the sum of those of x."""
    (bits, zero, _), (_, _, _, floored), _ = form
    step = 1 / (1 << 7 * (words - 1))
    if words == 1:
        dots = octet_sums(dots, code_sum, SIGNED) if is_signed(form) else octet_sums(dots, code_sum, bits)
    scaled = convert(dots - code_sum * zero, F32) * (scale * step)
    return fma(convert(code_sum, F32), floor * -step, scaled) if floored else scaled


@routine
def by_words(group: Ptr, x: Ptr, stride: int, k: int, form: Form, words: int, rows: int) -> Vec:
    """Block weights by quantized x: exact integer sums over the codes that share a scale, then both scales."""
    _, (_, _, halved, _), lanes = form
    stride, sums, none = stride >> 2, zeros(F32, rows, lanes), zeros(I32, rows, lanes)
    for block in range(k // BLOCK):
        header, codes = block_at(group, block, form), view(x + block * record_bytes(words), I32)
        x_scale, x_sums = view(codes, F32) + 8 * words, codes + 8 * words + 1
        read_ahead(header, block_bytes(form))
        dots, counted = add_half(none, header, codes, stride, 0, form, words, rows), none
        if halved:
            counted, (scale, floor) = spread(x_sums, stride, rows, lanes), scale_and_floor(group, block, 0, form)
            sums = fma(terms(dots, counted, scale, floor, form, words), spread(x_scale, stride, rows, lanes), sums)
            dots = none
        if rows == 1 and words == 2:  # two chains, since one row's sixteen products would wait for one another
            dots += add_half(none, header, codes, stride, 4, form, words, rows)
        else:
            dots = add_half(dots, header, codes, stride, 4, form, words, rows)
        rest, (scale, floor) = spread(x_sums + 1, stride, rows, lanes) - counted, scale_and_floor(group, block, 1, form)
        sums = fma(terms(dots, rest, scale, floor, form, words), spread(x_scale, stride, rows, lanes), sums)
    return sums


@routine
def by_one_word(group: Ptr, x: Ptr, stride: int, k: int, form: Form, rows: int) -> Vec:
    return by_words(group, x, stride, k, form, 1, rows)


@routine
def by_two_words(group: Ptr, x: Ptr, stride: int, k: int, form: Form, rows: int) -> Vec:
    return by_words(group, x, stride, k, form, 2, rows)
