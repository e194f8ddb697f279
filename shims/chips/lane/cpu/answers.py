"""The lane's answers that depend on its running on a CPU. Asking them loads no numba."""

from typing import TYPE_CHECKING, assert_never

from registry.ir.classes import ClassId
from registry.ir.site import Launch
from registry.ops import Chain, ChainedProduct, Custom, MaskedAttention, Op
from shims.chips.lane import limits
from shims.chips.lane.forms import GEMV_ROWS, GemvForm, Latent, NamedLaunch, form_of
from shims.chips.lane.knobs import Knobs
from shims.chips.lane.loops import as_matrix
from shims.protocol import Link
from shims.runtime.machine import l2_bytes
from shims.target import target

if TYPE_CHECKING:
    from shims.chips.lane.shim import LaneShim

ROW_GROUP = 16
CUSTOM_KERNELS = ("lane", "cpu")
"""Those of a custom op's kernels that it runs, best first."""


def _masked(op: Op) -> str | None:
    assert isinstance(op, MaskedAttention)
    if (width := max(op.queries.type.capacity[3], op.type.capacity[3])) > limits.WIDEST_TILED_HEAD:
        return f"head width {width} is more than {limits.WIDEST_TILED_HEAD}"
    if op.mask is not None and op.mask.type.shape[3] != op.keys.type.shape[1]:
        return "its mask needs an entry for each slot"
    return None


class CpuAnswers:
    def __init__(self, knobs: Knobs, batch: bool) -> None:
        self.knobs, self.batch = knobs, batch

    def name(self) -> str:
        return f"cpu-lane:{target(self.knobs.isa).name}"

    def limit(self, op: Op) -> str | None:
        """Why the kernels cannot run an op that is within the limits of both lanes, if they cannot."""
        cls = op.cls
        match cls:
            case (
                ClassId.ELEMENTWISE | ClassId.REDUCE | ClassId.PRODUCT | ClassId.MOVE | ClassId.GATHER
                | ClassId.SCATTER | ClassId.ACTIVATION | ClassId.RMS_NORM | ClassId.ROTATION | ClassId.ATTENTION
                | ClassId.LAYER_NORM | ClassId.ADD_NORM | ClassId.ROTATE_WRITE | ClassId.ELEMENTWISE_CHAIN
                | ClassId.TOP_K | ClassId.CONVOLUTION | ClassId.POOLING | ClassId.INTEGER_PRODUCT
                | ClassId.EXPERT_PRODUCT | ClassId.SOFTMAX | ClassId.QUANTIZE | ClassId.NORM_QUANT
                | ClassId.PRODUCT_EPILOGUE | ClassId.MERGED_PRODUCT | ClassId.GATED_PRODUCT | ClassId.GATED_QUANT
                | ClassId.DECODE_ATTENTION | ClassId.ATTENTION_QUANT | ClassId.PREFILL_ATTENTION
                | ClassId.LATENT_ATTENTION | ClassId.EXPANDED_ATTENTION
            ):  # fmt: skip
                why = None
            case ClassId.CAUSAL_CONV | ClassId.GATED_DELTA:
                why = limits.delta_keys(op)
            case ClassId.MASKED_ATTENTION:
                why = _masked(op)
            case ClassId.PRODUCT_CHAIN:
                why = self._chained(op)
            case ClassId.CUSTOM:
                assert isinstance(op, Custom)
                why = op.refusal(*CUSTOM_KERNELS)
            case _:
                assert_never(cls)
        return why

    def in_registers(self, form: GemvForm) -> bool:
        """Whether a product by packed weights takes the dense kernel, whose tile fills the registers."""
        return not form.format.quantized and form.rows > GEMV_ROWS and not self.batch

    def _chained(self, op: Op) -> str | None:
        assert isinstance(op, ChainedProduct)
        if (form := form_of(op.product())) and not self.in_registers(form):
            return f"only float weights by more than {GEMV_ROWS} rows of one sequence take a chain"
        if any(as_matrix(extra.type, op.type) is None for extra in op.extras):
            return "an operand of the chain varies along some of the leading axes and not others"
        return limits.dtypes(Chain((op.product(), *op.extras), op.body))

    def link(self, lane: "LaneShim") -> Link:
        from shims.chips.lane.cpu.link import CpuLink  # this loads numba

        return CpuLink(lane)

    def per_warp(self, p: GemvForm) -> int:
        """The rows that are packed together: two registers' worth, so that each broadcast of x serves twice."""
        return self.knobs.row_group or max(ROW_GROUP, 2 * target(self.knobs.isa).register_lanes)

    def latent_launches(self, l: Latent) -> tuple[Launch, Launch, Launch] | None:  # noqa: E741
        """`None` when a core's L2 cache cannot hold one head."""
        if l.head_bytes > l2_bytes():
            return None
        keys, values = f"expand_keys[{l.key_format}]", f"expand_values[{l.value_format}]"
        return NamedLaunch(keys), NamedLaunch(values), NamedLaunch("attend_expanded")
