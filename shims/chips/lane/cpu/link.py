"""The lane's link: which layout each value takes, and which kernels run each op."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import assert_never, cast

from numerics.errors import ShimsError
from numerics.formats import WeightFormat
from registry import ops
from registry.ir.classes import ClassId
from registry.ir.site import Launch, Packing, Site
from registry.ir.types import TensorType
from registry.ops import Op
from registry.ops.composite import Attending
from registry.ops.latent import LatentAttending
from shims.chips.lane.cpu import (
    lower_attention,
    lower_dense,
    lower_general,
    lower_latent,
    lower_masked,
    lower_mixture,
    lower_products,
    lower_recurrent,
    lower_rows,
    lower_windows,
)
from shims.chips.lane.cpu.answers import CUSTOM_KERNELS, CpuAnswers
from shims.chips.lane.cpu.layouts import Interleaved, Words
from shims.chips.lane.forms import GemvForm, form_of, stored_format, weights_of
from shims.chips.lane.shim import LaneShim
from shims.runtime.launches import KernelLaunch
from shims.runtime.layouts import Plain
from shims.runtime.link import HostLink
from shims.target import target

LARGE_TABLE = 1 << 22


class CpuLink(HostLink):
    def __init__(self, lane: LaneShim) -> None:
        super().__init__(lane.knobs.threads)
        self.lane, self._answers = lane, CpuAnswers(lane.knobs, lane.batch)
        self.target = target(lane.knobs.isa)

    def lowers(self, cls: ClassId) -> bool:
        return True

    def layout(self, type: TensorType) -> Plain | Words:
        return Plain.of(type) if type.quant is None else Words(type, type.quant)

    def packing(self, consumer: Op, operand: int) -> Packing:
        """A table is packed as a product would pack it, so that a tied embedding is held once."""
        if isinstance(consumer, LatentAttending) and operand in lower_latent.WEIGHTS:
            return lower_latent.packing(consumer, operand)
        value = consumer.operands[operand]
        if isinstance(consumer, ops.ChainedProduct) and operand == 1:
            consumer = consumer.product()
        if isinstance(consumer, ops.Conv | ops.IntLinear) and operand == 1:
            return lower_dense.packing(consumer, self.target)
        form = form_of(consumer) if 1 <= operand <= len(weights_of(consumer)) else None
        format = stored_format(value) if isinstance(consumer, ops.Gather) and operand == 0 else None
        if format and (format is not WeightFormat.F32 or value.type.size >= LARGE_TABLE):
            form = GemvForm(1, value.type.capacity[0], value.type.capacity[1], format)
        if form is None:
            return self.layout(value.type)
        if (lanes := self.lane.per_warp(form)) not in (8, 16, 32):
            raise ShimsError(f"per_warp() answered {lanes}; a CPU packs 8, 16 or 32 rows together")
        *stack, n, k = value.type.capacity
        return Interleaved(n, k, form.format, lanes, prod(stack))

    def scratch(self, op: Op) -> int:
        if isinstance(op, ops.ChainedProduct):
            op = op.product()
        if isinstance(op, ops.Conv | ops.Pool):
            return lower_windows.scratch(op)
        if isinstance(op, ops.IntLinear):
            return lower_dense.scratch(op)
        if isinstance(op, LatentAttending):
            return lower_latent.scratch(op, self.lane.batch)
        if isinstance(op, ops.ExpertLinear):
            return lower_mixture.scratch(op)
        return lower_attention.scratch(op) if isinstance(op, Attending) else 0

    def lower(self, op: Op, at: Site) -> Sequence[Launch]:
        if not any(type.size for type in op.types) and not op.indices():
            return []
        if isinstance(op, ops.Custom):
            return op.launches(at, *CUSTOM_KERNELS)
        return [replace(launch, target=self.target) for launch in self._launches(op, at)]

    def _schedule(self, form: GemvForm, quantized: bool) -> lower_products.Schedule:
        return lower_products.schedule(self.lane, form, quantized)

    def _launches(self, op: ops.Base | ops.Composite | ops.Recurrent | ops.Fused, at: Site) -> list[KernelLaunch]:
        if isinstance(op, ops.Elementwise | ops.Activate | ops.Chain):
            return lower_general.elementwise(op, at)
        if isinstance(op, ops.Move):
            return lower_general.move(op, at)
        match op:
            case ops.Reduce():
                return lower_general.reduce(op, at)
            case ops.Linear() | ops.LinearEpilogue() | ops.MergedLinear() | ops.GatedLinear():
                if (form := form_of(op)) is None or (self._answers.in_registers(form) and not op.types[0].quant):
                    return lower_dense.product(op, at, self.target)
                return lower_products.product(op, at, form, self._schedule(form, quantized=bool(op.x.type.quant)))
            case ops.ExpertLinear():
                form = cast(GemvForm, form_of(op))
                return lower_mixture.product(op, at, self._schedule(form, quantized=bool(op.x.type.quant)))
            case ops.TopK():
                return lower_mixture.top_k(op, at)
            case ops.MatMul() | ops.IntLinear() | ops.Conv() | ops.ChainedProduct():
                return lower_dense.product(op, at, self.target)
            case ops.Pool():
                return lower_windows.pool(op, at)
            case ops.MaskedAttention():
                return lower_masked.attention(op, at, self.target)
            case ops.Gather():
                return lower_products.gather(op, at)
            case ops.Scatter():
                return lower_rows.scatter(op, at)
            case ops.Quantize():
                return lower_rows.quantize(op, at)
            case ops.Softmax():
                return lower_rows.softmax(op, at)
            case ops.RmsNorm() | ops.AddNorm() | ops.NormQuant():
                return lower_rows.norm(op, at)
            case ops.LayerNorm():
                return lower_rows.layer_norm(op, at)
            case ops.CausalConv():
                return lower_recurrent.causal_conv(op, at)
            case ops.GatedDelta():
                return lower_recurrent.gated_delta(op, at)
            case ops.Rotate() | ops.RotateWrite():
                return lower_rows.rotate(op, at)
            case ops.Attention() | ops.DecodeAttention() | ops.AttentionQuant():
                return lower_attention.by_row(op, at)
            case ops.PrefillAttention():
                return lower_attention.tiled(op, at, self.lane.attention(self.lane.knobs.activations))
            case ops.LatentAttention():
                return lower_latent.absorbed(op, at, self.lane.batch)
            case ops.ExpandedAttention():
                return lower_latent.expanded(op, at, self.lane)
            case _:
                assert_never(op)
