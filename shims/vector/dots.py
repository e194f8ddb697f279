"""Integer dot products and table lookups, which each instruction set spells in its own way.

All take i32 lanes. A lane of `w` or `x` holds four bytes or two shorts, and a lane of the result adds their
products to a lane of `acc`.
"""

from collections.abc import Mapping

from llvmlite import ir

from numerics.dtypes import DType
from shims.target import Isa
from shims.vector.emit import INT, by_row, call, common, constant, in_pieces, opaque, overloaded, pick
from shims.vector.frontend import Emit, Numba, current_target, primitive
from shims.vector.values import known

BYTE, SHORT = ir.IntType(8), ir.IntType(16)
REGISTER_LANES: Mapping[Isa, int] = {"avx2": 8, "neon": 4, "portable": 4}


def _as(b: Numba, value: Numba, bits: int) -> Numba:
    count = value.type.count * value.type.element.width // bits
    return b.bitcast(value, ir.VectorType(ir.IntType(bits), count))


def _portable(b: Numba, acc: Numba, w: Numba, x: Numba, bits: int) -> Numba:
    def field(value: Numba, shift: int) -> Numba:
        return b.ashr(b.shl(value, constant(value.type, 32 - bits - shift)), constant(value.type, 32 - bits))

    for shift in range(0, 32, bits):
        acc = b.add(acc, b.mul(field(w, shift), field(x, shift)))
    return acc


def _portable_bytes(b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
    return _portable(b, acc, w, x, 8)


def _portable_shorts(b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
    return _portable(b, acc, w, x, 16)


def _avx2_shorts(b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
    return _in_order(b, b.add(acc, _pmaddwd(b, _as(b, w, 16), _as(b, x, 16))))


def _avx2_bytes(b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
    """The instruction multiplies unsigned by signed, so w gives its sign to x."""
    w, x = _as(b, w, 8), _as(b, x, 8)
    pairs = _pmaddubsw(b, overloaded(b, "abs", w, ir.IntType(1)(0)), call(b, "llvm.x86.avx2.psign.b", x.type, x, w))
    return _in_order(b, b.add(acc, _pmaddwd(b, pairs, constant(pairs.type, 1))))


def _avx2_nibbles(b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
    """A lane of the sum is two shorts."""
    return _in_order(b, _as(b, b.add(_as(b, acc, 16), _pmaddubsw(b, _as(b, w, 8), _as(b, x, 8))), 32))


def _pmaddwd(b: Numba, w: Numba, x: Numba) -> Numba:
    return call(b, "llvm.x86.avx2.pmadd.wd", ir.VectorType(INT, 8), w, x)


def _pmaddubsw(b: Numba, w: Numba, x: Numba) -> Numba:
    return call(b, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(SHORT, 16), w, x)


def _in_order(b: Numba, sums: Numba) -> Numba:
    """LLVM would otherwise rearrange a tile's terms until they no longer fit in registers."""
    return opaque(b, sums, in_order=True)


def _neon_bytes(b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
    return call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", acc.type, acc, _as(b, w, 8), _as(b, x, 8))


def _neon_shorts(b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
    """The first shorts of all lanes, then the second ones: two widening multiply-adds."""
    for half in range(0, 8, 2), range(1, 8, 2):
        acc = b.add(
            acc, call(b, "llvm.aarch64.neon.smull.v4i32", acc.type, *(pick(b, half, _as(b, v, 16)) for v in (w, x)))
        )
    return acc


def _by_register(operands: tuple[Numba, ...], **spellings: Emit) -> tuple[Numba, Emit]:
    if common(*operands).element is not DType.I32 or common(*operands).lanes % 8:
        raise TypeError("needs a multiple of eight i32 lanes")

    def each(b: Numba, *rows: Numba) -> Numba:
        isa = current_target().isa
        return in_pieces(b, REGISTER_LANES[isa], lambda *pieces: spellings[isa](b, *pieces), *rows)

    return by_row(operands, each)


@primitive
def dot_bytes(acc: Numba, w: Numba, x: Numba) -> tuple[Numba, Emit]:
    """Signed bytes. No byte of `x` may be -128."""
    return _by_register((acc, w, x), avx2=_avx2_bytes, neon=_neon_bytes, portable=_portable_bytes)


@primitive
def dot_shorts(acc: Numba, w: Numba, x: Numba) -> tuple[Numba, Emit]:
    """Signed shorts."""
    return _by_register((acc, w, x), avx2=_avx2_shorts, neon=_neon_shorts, portable=_portable_shorts)


@primitive
def dot_nibbles(acc: Numba, w: Numba, x: Numba) -> tuple[Numba, Emit]:
    """Bytes of `w` from 0 to 15, by signed bytes. Start at zero, add at most eight, then take `nibble_sums`."""
    return _by_register((acc, w, x), avx2=_avx2_nibbles, neon=_neon_bytes, portable=_portable_bytes)


@primitive
def nibble_sums(acc: Numba) -> tuple[Numba, Emit]:
    """What `dot_nibbles` has added up, as plain i32."""

    def widened(b: Numba, pairs: Numba) -> Numba:
        return _pmaddwd(b, _as(b, pairs, 16), constant(ir.VectorType(SHORT, 16), 1))

    return _by_register((acc,), avx2=widened, neon=lambda b, sums: sums, portable=lambda b, sums: sums)


@primitive
def look_up(codes: Numba, table: Numba) -> tuple[Numba, Emit]:
    """look_up(codes, Known(sixteen bytes)): each byte of a lane, from 0 to 15, becomes that entry of the table."""
    entries = list(known(table))
    if len(entries) != 16:
        raise TypeError("needs a table of 16 bytes")

    def avx2(b: Numba, lanes: Numba) -> Numba:
        twice = ir.VectorType(BYTE, 32)(2 * entries)
        return _as(b, call(b, "llvm.x86.avx2.pshuf.b", twice.type, twice, _as(b, lanes, 8)), 32)

    def neon(b: Numba, lanes: Numba) -> Numba:
        once = ir.VectorType(BYTE, 16)(entries)
        return _as(b, call(b, "llvm.aarch64.neon.tbl1.v16i8", once.type, once, _as(b, lanes, 8)), 32)

    def portable(b: Numba, lanes: Numba) -> Numba:
        """Each bit of a code halves the entries that it may mean."""
        index = _as(b, lanes, 8)
        left = [constant(index.type, entry) for entry in entries]
        for bit in 1, 2, 4, 8:
            clear = b.icmp_unsigned("==", b.and_(index, constant(index.type, bit)), index.type(None))
            left = [b.select(clear, even, odd) for even, odd in zip(left[::2], left[1::2], strict=True)]
        return _as(b, left[0], 32)

    return _by_register((codes,), avx2=avx2, neon=neon, portable=portable)
