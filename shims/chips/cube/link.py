"""The cube's link: how each value lies, and which kernels run each op."""

from collections.abc import Sequence
from typing import assert_never

from shims import ClassId, HostLink, Launch, Layout, Op, Packing, Site, TensorType, ops
from shims.chips.cube import vector_unit
from shims.chips.cube.cube_unit import Gemm, attend, attention_scratch
from shims.chips.cube.knobs import CubeKnobs
from shims.chips.cube.layouts import layout_of


class CubeLink(HostLink):
    def __init__(self, knobs: CubeKnobs) -> None:
        super().__init__(knobs.threads)
        self.knobs = knobs

    def lowers(self, cls: ClassId) -> bool:
        return True

    def layout(self, type: TensorType) -> Layout:
        return layout_of(type)

    def packing(self, consumer: Op, operand: int) -> Packing:
        return layout_of(consumer.operands[operand].type)

    def scratch(self, op: Op) -> int:
        match op:
            case ops.Linear() | ops.MatMul():
                return Gemm(op, self.knobs).scratch
            case ops.Attention() | ops.PrefillAttention():
                return attention_scratch(op)
        return 0

    def lower(self, op: Op, at: Site) -> Sequence[Launch]:
        if not any(type.size for type in op.types) and not op.indices():
            return []
        if isinstance(op, ops.Elementwise):
            return vector_unit.elementwise(op, at)
        if isinstance(op, ops.Move):
            return vector_unit.move(op, at)
        match op:
            case ops.Linear() | ops.MatMul():
                return Gemm(op, self.knobs).launches(at)
            case ops.Attention() | ops.PrefillAttention():
                return attend(op, at)
            case ops.RmsNorm() | ops.AddNorm() | ops.NormQuant():
                return vector_unit.norm(op, at)
            case ops.Quantize():
                return vector_unit.quantize(op, at)
            case ops.Reduce():
                return vector_unit.reduce(op, at)
            case ops.Gather():
                return vector_unit.gather(op, at)
            case ops.Scatter():
                return vector_unit.scatter(op, at)
            case ops.Custom():
                return op.launches(at, "cube")
        if isinstance(op, ops.Composite | ops.Recurrent | ops.Fused):  # the others are never accepted whole
            return super().lower(op, at)
        assert_never(op)
