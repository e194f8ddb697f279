"""Small pieces of LLVM IR that the primitives share."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target

from numerics import DType
from shims.vector.frontend import Emit, Numba, current_target
from shims.vector.values import NARROW_FLOATS, SCALARS, VectorType, in_memory, in_register

INT = ir.IntType(32)
WORD = ir.IntType(64)


def like(value: Numba, element: Numba) -> Numba:
    """A vector type as long as `value`."""
    return ir.VectorType(element, value.type.count)


def constant(type: Numba, number: float) -> Numba:
    return type([number] * type.count)


def suffix(type: Numba) -> str:
    """How an overloaded intrinsic's name spells a type."""
    if isinstance(type, ir.VectorType):
        return f"v{type.count}{suffix(type.element)}"
    return "f32" if isinstance(type, ir.FloatType) else str(type)


def call(b: Numba, name: str, result: Numba, *args: Numba) -> Numba:
    shape = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, shape, name), args)


def overloaded(b: Numba, name: str, *args: Numba) -> Numba:
    """An LLVM intrinsic whose result has its first operand's type."""
    return call(b, f"llvm.{name}.{suffix(args[0].type)}", args[0].type, *args)


def pick(b: Numba, lanes: Sequence[int], x: Numba, y: Numba = None) -> Numba:
    """Those lanes of x and y side by side."""
    return b.shuffle_vector(x, x if y is None else y, ir.VectorType(INT, len(lanes))(list(lanes)))


def splat(b: Numba, scalar: Numba, lanes: int) -> Numba:
    return pick(b, [0] * lanes, b.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, INT(0)))


def scalar_as(b: Numba, value: Numba, type: Numba, dtype: DType) -> Numba:
    return cpu_target.target_context.cast(b, value, type, SCALARS[dtype])


def rows_of(b: Numba, value: Numba, type: Numba, shape: VectorType) -> list[Numba]:
    """A vector or a number, broadcast to `shape`."""
    if not isinstance(type, VectorType):
        return [splat(b, scalar_as(b, value, type, shape.element), shape.lanes)] * shape.rows
    return [b.extract_value(value, row) for row in range(type.rows)] * (shape.rows // type.rows)


def common(*operands: Numba) -> VectorType:
    """The one vector type that all of them broadcast to."""
    vectors = [type for type in operands if isinstance(type, VectorType)]
    if not vectors or not all(isinstance(type, VectorType | types.Number | types.Boolean) for type in operands):
        raise TypeError("needs vectors, or vectors and numbers")
    widest = max(vectors, key=lambda type: type.rows)
    if any(type.lanes != widest.lanes or type.rows not in (1, widest.rows) for type in vectors):
        raise TypeError("the vectors' shapes do not broadcast")
    if any(type.element is not widest.element for type in vectors):
        raise TypeError("the vectors' dtypes differ")
    return widest


def by_row(operands: Sequence[Numba], each: Emit, result: DType | None = None) -> tuple[Numba, Emit]:
    """A primitive that does `each(builder, *rows)` to every row."""
    shape = common(*operands)
    type = shape.of(result or shape.element)

    def emit(b: Numba, *values: Numba) -> Numba:
        spread = [rows_of(b, value, given, shape) for given, value in zip(operands, values, strict=False)]
        return type.joined(b, [each(b, *rows) for rows in zip(*spread, strict=True)])

    return type, emit


def in_pieces(b: Numba, lanes: int, each: Callable[..., Numba], *rows: Numba) -> Numba:
    """`each` on pieces of `lanes` lanes, a register's worth, put back together."""
    starts = range(0, rows[0].type.count, lanes)
    pieces = [each(*(pick(b, range(start, start + lanes), row) for row in rows)) for start in starts]
    while len(pieces) > 1:
        pairs = zip(pieces[::2], [*pieces[1::2], pieces[-1]], strict=False)
        pieces = [pick(b, range(2 * x.type.count), x, y) for x, y in pairs]
    return pick(b, range(rows[0].type.count), pieces[0])


def opaque(b: Numba, value: Numba, in_order: bool = False) -> Numba:
    """An x86 vector register whose contents LLVM cannot see through. Those `in_order` are computed as written."""
    return b.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], side_effect=in_order)


def broadcast(b: Numba, at: Numba, dtype: DType, lanes: int) -> Numba:
    """The element at that address, in every lane."""
    target = current_target()
    if dtype is not DType.I32 or target.register_lanes < 8:
        return loaded(b, splat(b, b.load(at, align=1), lanes), dtype)
    # On Zen the integer broadcast takes a slot in a vector pipe, and the float one does not.
    width = target.register_lanes if lanes >= target.register_lanes else 8
    floats = opaque(b, splat(b, b.load(b.bitcast(at, ir.FloatType().as_pointer()), align=1), width))
    return pick(b, [lane % width for lane in range(lanes)], b.bitcast(floats, like(floats, INT)))


def either(b: Numba, condition: Numba, usual: Callable[[], Numba], other: Callable[[], Numba]) -> Numba:
    """A branch that gives a value, or `None` if its arms give none."""
    arms = []
    with b.if_else(condition, likely=True) as blocks:
        for block, arm in zip(blocks, (usual, other), strict=True):
            with block:
                arms.append((arm(), b.block))
    if arms[0][0] is None:
        return None
    result = b.phi(arms[0][0].type)
    for value, block in arms:
        result.add_incoming(value, block)
    return result


def loaded(b: Numba, raw: Numba, dtype: DType) -> Numba:
    """A vector as it was in memory, turned into lanes."""
    floats, ints = like(raw, ir.FloatType()), like(raw, INT)
    if dtype is DType.BOOL:
        return b.icmp_unsigned("!=", raw, raw.type(None))
    if dtype is DType.BF16:
        return b.bitcast(b.shl(b.zext(raw, ints), constant(ints, 16)), floats)
    if dtype is DType.E4M3:
        return b.fmul(loaded(b, _as_half(b, raw), DType.F16), constant(floats, 256))
    if dtype is not DType.F16:
        return raw
    if current_target().isa != "portable":
        return b.fpext(b.bitcast(raw, like(raw, ir.HalfType())), floats)
    # Without an instruction for it: move the fields into place, and let a product correct the exponent.
    bits = b.zext(raw, ints)
    moved = b.shl(b.and_(bits, constant(ints, 0x7FFF)), constant(ints, 13))
    finite = b.bitcast(b.fmul(b.bitcast(moved, floats), constant(floats, 2.0**112)), ints)
    special = b.icmp_unsigned(">=", moved, constant(ints, 0x7C00 << 13))
    magnitude = b.select(special, b.or_(moved, constant(ints, 0x7F800000)), finite)
    return b.bitcast(b.or_(magnitude, b.shl(b.and_(bits, constant(ints, 0x8000)), constant(ints, 16))), floats)


def _as_half(b: Numba, raw: Numba) -> Numba:
    """The bits of the f16 that is 1/256 of an e4m3, subnormal or not."""
    shorts = like(raw, ir.IntType(16))
    moved = b.shl(b.sext(raw, shorts), constant(shorts, 7))
    size = b.and_(moved, constant(shorts, 0x3F80))
    nan = b.sext(b.icmp_unsigned("==", size, constant(shorts, 0x3F80)), shorts)
    return b.or_(b.and_(moved, constant(shorts, ~0x4000)), nan)


def stored(b: Numba, row: Numba, dtype: DType) -> Numba:
    """Lanes as they lie in memory. Floats round to nearest, ties to even. An e4m3 overflows to NaN."""
    raw = like(row, in_memory(dtype))
    if dtype is DType.BOOL:
        return b.zext(row, raw)
    if dtype not in NARROW_FLOATS:
        return row
    if dtype is DType.F16 and current_target().isa != "portable":
        return b.bitcast(b.fptrunc(row, like(row, ir.HalfType())), raw)
    ints = like(row, INT)

    def n(number: int) -> Numba:
        return constant(ints, number)

    def shortened(bits: Numba, drop: int) -> Numba:
        odd = b.and_(b.lshr(bits, n(drop)), n(1))
        return b.lshr(b.add(b.add(bits, n((1 << drop - 1) - 1)), odd), n(drop))

    bits, nan = b.bitcast(row, ints), b.fcmp_unordered("uno", row, row)
    if dtype is DType.BF16:
        return b.trunc(b.select(nan, n(0x7FC0), shortened(bits, 16)), raw)
    fraction, bias, overflow, not_a_number = (10, 15, 0x7C00, 0x7E00) if dtype is DType.F16 else (3, 7, 0x7F, 0x7F)
    size = b.and_(bits, n(0x7FFFFFFF))
    normal = overloaded(b, "umin", shortened(b.sub(size, n(127 - bias << 23)), 23 - fraction), n(overflow))
    # This float's last place is the narrow type's smallest number, so adding it rounds a subnormal into the low bits.
    anchor = constant(row.type, 2.0 ** (24 - bias - fraction))
    small = b.sub(b.bitcast(b.fadd(b.bitcast(size, row.type), anchor), ints), b.bitcast(anchor, ints))
    rounded = b.select(nan, n(not_a_number), b.select(b.icmp_unsigned("<", size, n(128 - bias << 23)), small, normal))
    sign = b.shl(b.lshr(bits, n(31)), n(8 * dtype.itemsize - 1))
    return b.trunc(b.or_(rounded, sign), raw)


def _saturated(b: Numba, row: Numba, dtype: DType) -> Numba:
    """Floats toward zero and into an integer's range; NaN gives 0. LLVM's own way takes a lane at a time on x86."""
    type, bits = like(row, in_register(dtype)), 8 * dtype.itemsize
    least, most = (0, 255) if dtype is DType.U8 else (-(1 << bits - 1), (1 << bits - 1) - 1)
    low, high = constant(row.type, least), constant(row.type, most)
    row = b.select(b.fcmp_ordered("ord", row, row), row, row.type(None)) if least else row
    row = b.select(b.fcmp_ordered(">", row, low), row, low)
    inside = b.fcmp_ordered("<", row, high)
    if bits < 32:
        return b.trunc(b.fptosi(b.select(inside, row, high), like(row, INT)), type)
    return b.select(inside, b.fptosi(row, type), constant(type, most))


def converted(b: Numba, row: Numba, source: DType, dtype: DType) -> Numba:
    """As the `Cast` op: floats truncate and saturate on their way to integers, and integers wrap."""
    if dtype in NARROW_FLOATS:
        return loaded(b, stored(b, converted(b, row, source, DType.F32), dtype), dtype)
    type = like(row, in_register(dtype))
    unsigned = source in (DType.U8, DType.BOOL)
    if source is dtype:
        return row
    if dtype is DType.BOOL:
        return (b.fcmp_unordered if source.is_float else b.icmp_signed)("!=", row, row.type(None))
    if dtype.is_float:
        return (b.uitofp if unsigned else b.sitofp)(row, type)
    if source.is_float:
        return _saturated(b, row, dtype)
    if type.element.width > row.type.element.width:
        return (b.zext if unsigned else b.sext)(row, type)
    return b.trunc(row, type)
