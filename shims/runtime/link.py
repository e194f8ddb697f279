"""Links for chips whose memory is the host's."""

from collections.abc import Sequence

from numerics import EXACT, Contract, DType, ShimsError
from registry.ir import ClassId, Launch, Layout, Packing, Site, TensorType
from registry.ops import Op
from shims.protocol import Device
from shims.runtime.host import ALIGNMENT, HostDevice
from shims.runtime.layouts import Plain


class HostLink:
    """Plain layouts on the host device, and no kernels yet. Override `lowers` and `lower`, a class at a time."""

    def __init__(self, threads: int = 1) -> None:
        self.threads = threads

    def lowers(self, cls: ClassId) -> bool:
        return False

    def lower(self, op: Op, at: Site) -> Sequence[Launch]:
        raise ShimsError(f"the link has no kernel for {op.mnemonic}")

    def layout(self, type: TensorType) -> Layout:
        return Plain.of(type)

    def packing(self, consumer: Op, operand: int) -> Packing:
        return Plain.of(consumer.operands[operand].type)

    def scratch(self, op: Op) -> int:
        return 0

    def alignment(self) -> int:
        return ALIGNMENT

    def device(self) -> Device:
        return HostDevice(self.threads, self.alignment())


class PaperLink(HostLink):
    """For a chip with no link. Floats are held in a type so wide that only its contract rounds them."""

    def __init__(self, contract: Contract | None) -> None:
        super().__init__()
        self._exact = contract in (None, EXACT)

    def layout(self, type: TensorType) -> Layout:
        if not type.dtype.is_float:
            return Plain.of(type)
        wide = self._exact or type.dtype is DType.F64 or (type.quant and type.quant.integer)
        return Plain(type, DType.F64 if wide else DType.F32)
