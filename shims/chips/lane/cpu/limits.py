"""The limits of the CPU's kernels. Each function gives the reason why an op is past one, or `None`."""

from registry import ops
from registry.ops import Op
from shims.chips.lane.limits import WIDEST_DELTA_KEY, dtypes, head_widths
from shims.chips.lane.loops import as_matrix
from shims.chips.lane.shapes import GEMV_ROWS, GemvForm, gemm_shape

CUSTOM_KERNELS = ("lane", "cpu")
"""Those of a custom op's kernels that it runs, best first."""


def limit(op: Op, batch: bool) -> str | None:
    match op:
        case ops.GatedDelta() if (width := op.keys.type.capacity[2]) > WIDEST_DELTA_KEY:
            return f"key width {width} is more than {WIDEST_DELTA_KEY}"
        case ops.MaskedAttention():
            return head_widths(op.queries.type.capacity[3], op.type.capacity[3]) or _mask(op)
        case ops.ChainedProduct():
            return _chain(op, batch)
        case ops.Custom():
            return op.refusal(*CUSTOM_KERNELS)
    return None


def in_registers(gemm: GemvForm, batch: bool) -> bool:
    """Whether a matmul by packed weights takes the dense kernel, whose tile fills the registers."""
    return not gemm.format.quantized and gemm.rows > GEMV_ROWS and not batch


def _mask(op: ops.MaskedAttention) -> str | None:
    broadcast = op.mask is not None and op.mask.type.shape[3] != op.keys.type.shape[1]
    return "its mask needs an entry for each slot" if broadcast else None


def _chain(op: ops.ChainedProduct, batch: bool) -> str | None:
    if (gemm := gemm_shape(op.product())) and not in_registers(gemm, batch):
        return f"only float weights by more than {GEMV_ROWS} rows of one sequence take a chain"
    if any(as_matrix(extra.type, op.type) is None for extra in op.extras):
        return "an operand of the chain varies along some of the leading axes and not others"
    return dtypes(ops.Chain((op.product(), *op.extras), op.body))
