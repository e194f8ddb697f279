"""The cube's limits. Each function gives the reason why an op is past one, with the knob that sets it, or `None`."""

from shims import DType, Op, QuantFormat, Value, WeightFormat, ops
from shims.chips.cube.knobs import CubeKnobs
from shims.chips.cube.layouts import CODES, HALVES, M0
from shims.chips.cube.tiles import KEY_TILE, SUM_BYTES, sides

DTYPES = (DType.BOOL, DType.I8, DType.I32, DType.I64, DType.F16, DType.F32)


def matmul_format(op: Op, knobs: CubeKnobs) -> QuantFormat:
    """A scale for each row of b[k, n] would vary along the sum, so only `Linear` takes int8."""
    return CODES if knobs.products == "int8" and isinstance(op, ops.Linear) else HALVES


def types(op: Op, knobs: CubeKnobs) -> str | None:
    for type in (*op.types, *(x.type for x in op.operands)):
        if type.dtype is DType.I64 and not knobs.int64:
            return "it has no 64-bit arithmetic (int64)"
        if type.dtype not in DTYPES:
            return f"it has no {type.dtype} arithmetic"
        if type.quant not in (None, HALVES, CODES):
            return f"its quantized forms are {HALVES} and {CODES}, not {type.quant}"
    reads_codes = isinstance(op, ops.Relayout) or matmul_format(op, knobs) == CODES
    if not reads_codes and any(x.type.quant == CODES for x in op.operands):
        return f"only an int8 product reads {CODES} (products)"
    return None


def matmul(op: Op, knobs: CubeKnobs) -> str | None:
    assert isinstance(op, ops.Linear | ops.MatMul)
    _, n, k = sides(op)
    for name, side in ("k", k), ("n", n):
        if side < knobs.least_side:
            return f"{name} is {side}, and the cube unit needs at least {knobs.least_side} (least_side)"
    if matmul_format(op, knobs) != CODES:
        return None
    if k * CODES.top**2 >= 2 ** (knobs.accumulator_bits - 1):
        return f"a sum of {k} int8 products may overflow {knobs.accumulator_bits} bits (accumulator_bits)"
    return whole_row(op, knobs)  # the vector unit must make its codes


def instruction(op: Op) -> str | None:
    from shims.chips.cube.kernels.instructions import BY_OP  # this loads numba

    return None if isinstance(op, ops.Cast) or type(op) in BY_OP else f"its vector unit has no {op.mnemonic}"


def table(value: Value, knobs: CubeKnobs) -> str | None:
    format = value.tensor.format if isinstance(value, ops.Constant) else None
    if isinstance(format, WeightFormat) and format.quantized:
        return f"a gather only copies rows, and cannot decode {format}"
    return _holding("the table", value.type.size * value.type.dtype.itemsize, knobs, "table_bytes")


def whole_row(op: Op, knobs: CubeKnobs) -> str | None:
    """For an op that passes over each row twice."""
    width = (op.operands[0].type.capacity or (1,))[-1]
    return _holding(f"a row of {width} in f32", width * DType.F32.itemsize, knobs, "vector_bytes")


def fused_cast(op: Op) -> str | None:
    return None if op.types[-1].quant == HALVES else f"a norm can store {HALVES}, but finds no scale for codes"


def soft_cap(op: Op) -> str | None:
    assert isinstance(op, ops.Attention | ops.PrefillAttention)
    return None if op.cap is None else "its attention has no soft cap"


def heads_in_vectors(op: Op, knobs: CubeKnobs) -> str | None:
    floats = sum(_head_widths(op)) + KEY_TILE
    return _holding("a head with its scores", floats * DType.F32.itemsize, knobs, "vector_bytes")


def heads_in_fractals(op: Op, knobs: CubeKnobs) -> str | None:
    for width in _head_widths(op):
        if width % knobs.head_alignment:
            return f"head width {width} is not a multiple of {knobs.head_alignment} (head_alignment)"
        if width < knobs.least_side:
            return f"head width {width} is less than {knobs.least_side} (least_side)"
    widest, half = max(_head_widths(op)), DType.F16.itemsize
    band = M0 * max(widest, KEY_TILE)
    return (
        _holding("a band of queries or weights", band * half, knobs, "left_bytes")
        or _holding("a tile of keys or values", KEY_TILE * widest * half, knobs, "right_bytes")
        or _holding("a band of sums", band * SUM_BYTES, knobs, "sum_bytes")
    )


def _head_widths(op: Op) -> tuple[int, int]:
    return op.operands[0].type.capacity[-1], op.type.capacity[-1]


def _holding(what: str, nbytes: int, knobs: CubeKnobs, knob: str) -> str | None:
    room = getattr(knobs, knob)
    return f"{what} takes {nbytes:,} bytes, and there is room for {room:,} ({knob})" if nbytes > room else None
