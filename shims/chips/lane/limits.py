"""The limits of the lane's kernels. Each function gives the reason why an op is past one, or `None`."""

from numerics.dtypes import DType
from numerics.quant import ONE_WORD, TWO_WORDS
from registry.ir.types import Rows
from registry.ops import AttentionQuant, Chain, GatedDelta, Op, Softmax
from registry.ops.latent import LatentAttending
from shims.chips.lane.forms import GEMV_ROWS, form_of, stored_format

BLOCK = ONE_WORD.block
WIDEST_TILED_HEAD = 256
WIDEST_DELTA_KEY = 256


def dtypes(op: Op) -> str | None:
    inner = op.body.nodes if isinstance(op, Chain) else ()
    for type in (*op.types, *(value.type for value in (*op.operands, *inner))):
        if type.dtype is DType.F64:
            return f"it has no {type.dtype} arithmetic"
        if type.quant not in (None, ONE_WORD, TWO_WORDS):
            return f"its quantized forms are {ONE_WORD} and {TWO_WORDS}, not {type.quant}"
    form = form_of(op)
    first_plain = 1 if form and form.format.quantized else 0
    if any(value.type.quant for value in op.operands[first_plain:]):
        return "only a product by block-quantized weights reads a quantized operand"
    return None


def last_axis(op: Op) -> str | None:
    if isinstance(op, Softmax) and op.axis != len(op.type.shape) - 1:
        return f"it works along the last axis, not axis {op.axis}"
    return None


def whole_blocks(op: Op) -> str | None:
    type = op.types[-1]
    width = op.values.type.shape[-1] if isinstance(op, AttentionQuant) else (type.shape or (1,))[-1]
    if type.quant and (isinstance(width, Rows) or width % BLOCK):
        return f"the width {width} is not a multiple of {BLOCK}"
    return None


def packed_weights(op: Op) -> str | None:
    return None if form_of(op) else "its fused and expert products need constant weights of one format"


def delta_keys(op: Op) -> str | None:
    width = op.keys.type.capacity[2] if isinstance(op, GatedDelta) else 0
    return f"key width {width} is more than {WIDEST_DELTA_KEY}" if width > WIDEST_DELTA_KEY else None


def few_rows(op: Op) -> str | None:
    rows = op.type.capacity[0]
    return f"{rows} rows are more than the {GEMV_ROWS} that it takes one at a time" if rows > GEMV_ROWS else None


def tiled(op: Op) -> str | None:
    return f"up to {GEMV_ROWS} rows are taken one at a time" if op.type.capacity[0] <= GEMV_ROWS else _wide_heads(op)


def latent_heads(op: Op) -> str | None:
    assert isinstance(op, LatentAttending)
    if not (stored_format(op.key_weight) and stored_format(op.value_weight)):
        return "its key and value weights must be constants in a weight format"
    return _wide_heads(op)


def _wide_heads(op: Op) -> str | None:
    width = max(op.operands[0].type.capacity[2], op.type.capacity[2])
    return f"head width {width} is more than {WIDEST_TILED_HEAD}" if width > WIDEST_TILED_HEAD else None
