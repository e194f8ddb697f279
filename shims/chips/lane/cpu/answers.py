"""The lane's answers that depend on its running on a CPU. Asking them loads no numba."""

from typing import TYPE_CHECKING, assert_never

from registry.classes import ClassId
from registry.ops import Op
from shims.chips.lane import limits
from shims.chips.lane.forms import GemvForm, Latent, NamedLaunch
from shims.chips.lane.knobs import Knobs
from shims.protocol import Launch, Link
from shims.runtime.machine import l2_bytes
from shims.target import target

if TYPE_CHECKING:
    from shims.chips.lane.shim import LaneShim

ROW_GROUP = 16


class CpuAnswers:
    def __init__(self, knobs: Knobs, batch: bool) -> None:
        self.knobs, self.batch = knobs, batch

    def name(self) -> str:
        return f"cpu-lane:{target(self.knobs.isa).name}"

    def limit(self, op: Op) -> str | None:
        """Why the kernels cannot run this op, if they cannot."""
        cls = op.cls
        match cls:
            case (
                ClassId.ELEMENTWISE | ClassId.REDUCE | ClassId.PRODUCT | ClassId.MOVE | ClassId.GATHER
                | ClassId.SCATTER | ClassId.ACTIVATION | ClassId.RMS_NORM | ClassId.ROTATION | ClassId.ATTENTION
                | ClassId.LAYER_NORM | ClassId.ADD_NORM | ClassId.ROTATE_WRITE | ClassId.ELEMENTWISE_CHAIN
                | ClassId.TOP_K
            ):  # fmt: skip
                why = None
            case ClassId.EXPERT_PRODUCT:
                why = limits.packed_weights(op)
            case ClassId.CAUSAL_CONV | ClassId.GATED_DELTA:
                why = limits.delta_keys(op)
            case ClassId.SOFTMAX:
                why = limits.last_axis(op)
            case ClassId.QUANTIZE | ClassId.NORM_QUANT:
                why = limits.whole_blocks(op)
            case ClassId.PRODUCT_EPILOGUE | ClassId.MERGED_PRODUCT | ClassId.GATED_PRODUCT | ClassId.GATED_QUANT:
                why = limits.packed_weights(op) or limits.whole_blocks(op)
            case ClassId.DECODE_ATTENTION | ClassId.ATTENTION_QUANT:
                why = (None if self.batch else limits.few_rows(op)) or limits.whole_blocks(op)
            case ClassId.PREFILL_ATTENTION:
                why = limits.tiled(op)
            case ClassId.LATENT_ATTENTION:
                why = limits.latent_heads(op)
            case ClassId.EXPANDED_ATTENTION:
                why = limits.latent_heads(op) or limits.tiled(op)
            case ClassId.CONVOLUTION | ClassId.POOLING | ClassId.MASKED_ATTENTION | ClassId.INTEGER_PRODUCT:
                why = "it has no kernel for it"
            case ClassId.PRODUCT_CHAIN:
                why = "it has no kernel for it"
            case ClassId.CUSTOM:
                why = "it has no kernel for it"
            case _:
                assert_never(cls)
        return limits.dtypes(op) or why

    def link(self, lane: "LaneShim") -> Link:
        from shims.chips.lane.cpu.link import CpuLink  # this loads numba

        return CpuLink(lane)

    def per_warp(self, p: GemvForm) -> int:
        """The rows that are packed together."""
        return ROW_GROUP

    def latent_launches(self, l: Latent) -> tuple[Launch, Launch, Launch] | None:  # noqa: E741
        """`None` when a core's L2 cache cannot hold one head."""
        if l.head_bytes > l2_bytes():
            return None
        keys, values = f"expand_keys[{l.key_format}]", f"expand_values[{l.value_format}]"
        return NamedLaunch(keys), NamedLaunch(values), NamedLaunch("attend_expanded")
