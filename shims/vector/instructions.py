"""How each instruction set spells the integer dot products and the table lookup, on one register of i32 lanes."""

from collections.abc import Mapping, Sequence

from llvmlite import ir

from shims.target import Isa
from shims.vector.emit import INT, call, constant, like, opaque, overloaded, pick
from shims.vector.frontend import Numba

BYTE = ir.IntType(8)
SIGN_BITS = 0x80808080 - (1 << 32)


def _as(b: Numba, value: Numba, bits: int) -> Numba:
    count = value.type.count * value.type.element.width // bits
    return b.bitcast(value, ir.VectorType(ir.IntType(bits), count))


class Portable:
    """Plain IR. Each method is the primitive of `dots` with that name."""

    def dot_bytes(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        return self._fields(b, acc, w, x, 8, b.ashr)

    def dot_unsigned(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        return self._fields(b, acc, w, x, 8, b.lshr)

    def dot_shorts(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        return self._fields(b, acc, w, x, 16, b.ashr)

    def dot_small(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        return self.dot_unsigned(b, acc, w, x)

    def dot_nibbles(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        return self.dot_unsigned(b, acc, w, x)

    def nibble_sums(self, b: Numba, acc: Numba) -> Numba:
        return acc

    def dot_octets(self, b: Numba, acc: Numba, w: Sequence[Numba], x: Sequence[Numba], bits: int) -> Numba:
        dot = self.dot_nibbles if bits <= 4 else self.dot_bytes
        return dot(b, dot(b, acc, w[0], x[0]), w[1], x[1])

    def octet_sums(self, b: Numba, acc: Numba, x_sums: Numba, bits: int) -> Numba:
        return self.nibble_sums(b, acc) if bits <= 4 else acc

    def look_up(self, b: Numba, codes: Numba, entries: list[int]) -> Numba:
        """Each bit of a code halves the entries that it may mean."""
        index = _as(b, codes, 8)
        left = [constant(index.type, entry) for entry in entries]
        for bit in 1, 2, 4, 8:
            clear = b.icmp_unsigned("==", b.and_(index, constant(index.type, bit)), index.type(None))
            left = [b.select(clear, even, odd) for even, odd in zip(left[::2], left[1::2], strict=True)]
        return _as(b, left[0], 32)

    def _fields(self, b: Numba, acc: Numba, w: Numba, x: Numba, bits: int, extend_w: Numba) -> Numba:
        down = constant(acc.type, 32 - bits)
        for shift in range(0, 32, bits):
            up = constant(acc.type, 32 - bits - shift)
            acc = b.add(acc, b.mul(extend_w(b.shl(w, up), down), b.ashr(b.shl(x, up), down)))
        return acc


class Avx2(Portable):
    """Its byte product takes unsigned by signed, and adds them in pairs to shorts, which saturate."""

    def dot_bytes(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        """w gives its sign to x."""
        w, x = _as(b, w, 8), _as(b, x, 8)
        sizes = overloaded(b, "abs", w, ir.IntType(1)(0))
        return self.dot_small(b, acc, sizes, call(b, "llvm.x86.avx2.psign.b", x.type, x, w))

    def dot_unsigned(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        """The even bytes as shorts, then the odd ones."""
        w, x = _as(b, w, 16), _as(b, x, 16)
        eight = constant(w.type, 8)
        acc = self.dot_shorts(b, acc, b.and_(w, constant(w.type, 255)), b.ashr(b.shl(x, eight), eight))
        return self.dot_shorts(b, acc, b.lshr(w, eight), b.ashr(x, eight))

    def dot_shorts(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        return _in_order(b, b.add(acc, _pmaddwd(b, _as(b, w, 16), _as(b, x, 16))))

    def dot_small(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        return _in_order(b, b.add(acc, self.nibble_sums(b, _pmaddubsw(b, w, x))))

    def dot_nibbles(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        """A lane of the sum is two shorts."""
        return _in_order(b, _as(b, b.add(_as(b, acc, 16), _pmaddubsw(b, w, x)), 32))

    def nibble_sums(self, b: Numba, acc: Numba) -> Numba:
        pairs = _as(b, acc, 16)
        return _pmaddwd(b, pairs, constant(pairs.type, 1))

    def dot_octets(self, b: Numba, acc: Numba, w: Sequence[Numba], x: Sequence[Numba], bits: int) -> Numba:
        """A short holds four products of codes of five or six bits."""
        if bits not in (5, 6):
            return super().dot_octets(b, acc, w, x, bits)
        fours = b.add(_pmaddubsw(b, w[0], x[0]), _pmaddubsw(b, w[1], x[1]))
        return _in_order(b, b.add(acc, self.nibble_sums(b, fours)))

    def look_up(self, b: Numba, codes: Numba, entries: list[int]) -> Numba:
        index = _as(b, codes, 8)
        name = "llvm.x86.avx2.pshuf.b" if index.type.count == 32 else "llvm.x86.avx512.pshuf.b.512"
        return _as(b, call(b, name, index.type, index.type(index.type.count // 16 * entries), index), 32)


def _pmaddwd(b: Numba, w: Numba, x: Numba) -> Numba:
    return call(b, "llvm.x86.avx2.pmadd.wd", ir.VectorType(INT, 8), w, x)


def _pmaddubsw(b: Numba, w: Numba, x: Numba) -> Numba:
    return call(b, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(ir.IntType(16), 16), _as(b, w, 8), _as(b, x, 8))


def _in_order(b: Numba, sums: Numba) -> Numba:
    """LLVM would otherwise rearrange a tile's terms until they no longer fit in registers."""
    return opaque(b, sums, in_order=True)


class Vnni(Portable):
    """AVX-VNNI, and AVX-512 on registers of either width."""

    look_up = Avx2.look_up

    def dot_bytes(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        """(w + 128) * x - 128 * x"""
        offset = constant(w.type, SIGN_BITS)
        excess = self._product(b, "busd", acc.type(None), offset, x)
        return b.sub(self.dot_unsigned(b, acc, b.xor(w, offset), x), excess)

    def dot_unsigned(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        return _in_order(b, self._product(b, "busd", acc, w, x))

    def dot_shorts(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        return _in_order(b, self._product(b, "wssd", acc, w, x))

    def dot_octets(self, b: Numba, acc: Numba, w: Sequence[Numba], x: Sequence[Numba], bits: int) -> Numba:
        """Signed codes are raised by 128, which `octet_sums` takes off again."""
        for codes, values in zip(w, x, strict=True):
            acc = self.dot_unsigned(b, acc, b.xor(codes, constant(acc.type, SIGN_BITS)) if bits == 8 else codes, values)
        return acc

    def octet_sums(self, b: Numba, acc: Numba, x_sums: Numba, bits: int) -> Numba:
        return b.sub(acc, b.shl(x_sums, constant(acc.type, 7))) if bits == 8 else acc

    def _product(self, b: Numba, kind: str, acc: Numba, w: Numba, x: Numba) -> Numba:
        return call(b, f"llvm.x86.avx512.vpdp{kind}.{32 * acc.type.count}", acc.type, acc, w, x)


class Neon(Portable):
    """With dotprod, whose byte product takes signed by signed."""

    def dot_bytes(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        return _arm_product(b, "sdot", acc, w, x)

    def dot_unsigned(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        """(w - 128) * x - -128 * x"""
        offset = constant(w.type, SIGN_BITS)
        return b.sub(self.dot_bytes(b, acc, b.xor(w, offset), x), self.dot_bytes(b, acc.type(None), offset, x))

    def dot_shorts(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        """The first shorts of all lanes, then the second ones: two widening multiply-adds."""
        for half in range(0, 8, 2), range(1, 8, 2):
            factors = (pick(b, half, _as(b, v, 16)) for v in (w, x))
            acc = b.add(acc, call(b, "llvm.aarch64.neon.smull.v4i32", acc.type, *factors))
        return acc

    def dot_nibbles(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        return self.dot_bytes(b, acc, w, x)

    def look_up(self, b: Numba, codes: Numba, entries: list[int]) -> Numba:
        index = _as(b, codes, 8)
        return _as(b, call(b, "llvm.aarch64.neon.tbl1.v16i8", index.type, like(index, BYTE)(entries), index), 32)


class I8mm(Neon):
    def dot_unsigned(self, b: Numba, acc: Numba, w: Numba, x: Numba) -> Numba:
        return _arm_product(b, "usdot", acc, w, x)

    def two_by_two(self, b: Numba, acc: Numba, rows: Numba, columns: Numba) -> Numba:
        """Two rows of eight bytes by two columns of eight. The sums lie row by row."""
        return _arm_product(b, "smmla", acc, rows, columns)


def _arm_product(b: Numba, name: str, acc: Numba, w: Numba, x: Numba) -> Numba:
    return call(b, f"llvm.aarch64.neon.{name}.v4i32.v16i8", acc.type, acc, _as(b, w, 8), _as(b, x, 8))


INSTRUCTIONS: Mapping[Isa, Portable] = {
    "avx512": Vnni(),
    "avx_vnni": Vnni(),
    "avx2": Avx2(),
    "i8mm": I8mm(),
    "neon": Neon(),
    "portable": Portable(),
}
