"""The sums of a product: `rows` rows of x against one group of weight rows, an output to a lane.

There is one routine for each way of reading x. All add a block of 32 terms at a time, in the same order for
any `rows`, so a row's result does not depend on its neighbours.
"""

from shims.chips.lane.cpu.kernels.weights import (
    EACH_BYTE,
    Form,
    block_at,
    block_bytes,
    decode_block,
    in_nibbles,
    quad,
    read_ahead,
    scale_and_floor,
)
from shims.chips.lane.cpu.kernels.words import BLOCK, record_bytes
from shims.vector import (
    F32,
    I16,
    I32,
    U8,
    Ptr,
    Vec,
    convert,
    dot_bytes,
    dot_nibbles,
    dot_shorts,
    fma,
    load,
    nibble_sums,
    reinterpret,
    routine,
    spread,
    stack,
    view,
    zeros,
)

WIDEST_BLOCK = BLOCK * 32
LOW_BYTES = 0x00FF00FF
EACH_SHORT = 0x00010001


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
def add_quad(dots: Vec, header: Ptr, x: Ptr, stride: int, j: int, form: Form, words: int, rows: int) -> Vec:
    lanes = form[2]
    w, codes = quad(header, j, form), spread(x + words * j, stride, rows, lanes)
    if words == 1:
        return dot_nibbles(dots, w, codes) if in_nibbles(form) else dot_bytes(dots, w, codes)
    if in_nibbles(form):
        even, odd = w & LOW_BYTES, w >> 8 & LOW_BYTES
    else:
        shorts = reinterpret(w, I16)
        even, odd = reinterpret(shorts << 8 >> 8, I32), reinterpret(shorts >> 8, I32)
    return dot_shorts(dot_shorts(dots, even, codes), odd, spread(x + 2 * j + 1, stride, rows, lanes))


@routine
def add_half(dots: Vec, header: Ptr, x: Ptr, stride: int, j: int, form: Form, words: int, rows: int) -> Vec:
    """Four quads, written out so that every shift and offset is a constant."""
    dots = add_quad(dots, header, x, stride, j, form, words, rows)
    dots = add_quad(dots, header, x, stride, j + 1, form, words, rows)
    dots = add_quad(dots, header, x, stride, j + 2, form, words, rows)
    return add_quad(dots, header, x, stride, j + 3, form, words, rows)


@routine
def half_sum(x: Ptr, stride: int, words: int, rows: int, lanes: int) -> Vec:
    """The sum of the first 16 codes of a record."""
    sums = zeros(I32, rows, lanes)
    for at in range(4 * words):
        codes = spread(x + at, stride, rows, lanes)
        sums = dot_nibbles(sums, EACH_BYTE, codes) if words == 1 else dot_shorts(sums, EACH_SHORT, codes)
    return nibble_sums(sums) if words == 1 else sums


@routine
def by_words(group: Ptr, x: Ptr, stride: int, k: int, form: Form, words: int, rows: int) -> Vec:
    """Block weights by quantized x: exact integer sums in a block, then its two scales."""
    (_, zero, _), (_, _, halved, floored), lanes = form
    step, stride = 1 / (1 << 7 * (words - 1)), stride >> 2
    sums = zeros(F32, rows, lanes)
    for block in range(k // BLOCK):
        header, codes = block_at(group, block, form), view(x + block * record_bytes(words), I32)
        if rows == 1:
            read_ahead(header, block_bytes(form))
        halfway = add_half(zeros(I32, rows, lanes), header, codes, stride, 0, form, words, rows)
        dots = add_half(zeros(I32, rows, lanes) if halved else halfway, header, codes, stride, 4, form, words, rows)
        code_sum = spread(codes + 8 * words + 1, stride, rows, lanes)
        if in_nibbles(form):
            if words == 1:
                halfway, dots = nibble_sums(halfway), nibble_sums(dots)
            dots -= code_sum * zero
        scale, floor = scale_and_floor(group, block, 1, form)
        terms = convert(dots, F32) * (scale * step)
        if halved:
            first_scale, first_floor = scale_and_floor(group, block, 0, form)
            terms = fma(convert(halfway, F32), first_scale * step, terms)
            if floored:
                first_sum = half_sum(codes, stride, words, rows, lanes)
                terms, code_sum = fma(convert(first_sum, F32), first_floor * -step, terms), code_sum - first_sum
        if floored:
            terms = fma(convert(code_sum, F32), floor * -step, terms)
        sums = fma(terms, spread(view(codes, F32) + 8 * words, stride, rows, lanes), sums)
    return sums


@routine
def by_one_word(group: Ptr, x: Ptr, stride: int, k: int, form: Form, rows: int) -> Vec:
    return by_words(group, x, stride, k, form, 1, rows)


@routine
def by_two_words(group: Ptr, x: Ptr, stride: int, k: int, form: Form, rows: int) -> Vec:
    return by_words(group, x, stride, k, form, 2, rows)
