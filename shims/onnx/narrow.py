"""ONNX's integer types that have no dtype of ours. A wider one holds their values, and the importer keeps track."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from onnx import TensorProto, helper

from numerics import Array, DType, Tensor
from registry.ir import Constant, Value
from registry.ops import Cast
from shims.onnx.errors import OnnxError


@dataclass(frozen=True)
class Narrow:
    """An integer type that models use for quantized codes."""

    code: int
    held_as: DType
    bits: int
    signed: bool

    def __str__(self) -> str:
        return f"{'int' if self.signed else 'uint'}{self.bits}"

    @property
    def limits(self) -> tuple[int, int]:
        low = -(1 << self.bits - 1) if self.signed else 0
        return low, low + (1 << self.bits) - 1

    def nbytes(self, shape: Sequence[int]) -> int:
        return -(-prod(shape) * self.bits // 8)

    def unpacked(self, packed: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The tensor whose bytes these are. The first value of a byte lies in its lowest bits."""

        def values() -> Array:
            stored = packed.values()
            if self.bits == 16:
                return stored.view("<u2")
            highest = stored[:, None] << np.arange(8 - self.bits, -1, -self.bits, dtype=np.uint8)
            return np.asarray(highest.view(self.held_as.numpy) >> 8 - self.bits).ravel()[: prod(shape)]

        return self.marked(replace(Tensor.computed(shape, self.held_as, values), identity=packed.identity))

    def marked(self, tensor: Tensor) -> Tensor:
        return replace(tensor, identity=_Marked(self, tensor.identity))

    def check(self, array: Array) -> None:
        low, high = self.limits
        if (outside := array[(array < low) | (array > high)]).size:
            raise OnnxError(f"it holds {outside[0]}, which is not a value of {self}")

    def typed(self, array: Array) -> Array:
        """In the NumPy type that ONNX gives it."""
        return array.astype(helper.tensor_dtype_to_np_dtype(self.code))


@dataclass(frozen=True)
class _Marked:
    narrow: Narrow
    identity: Hashable


NARROW: Mapping[int, Narrow] = {
    each.code: each
    for each in (
        Narrow(TensorProto.INT2, DType.I8, 2, signed=True),
        Narrow(TensorProto.UINT2, DType.U8, 2, signed=False),
        Narrow(TensorProto.INT4, DType.I8, 4, signed=True),
        Narrow(TensorProto.UINT4, DType.U8, 4, signed=False),
        Narrow(TensorProto.UINT16, DType.I32, 16, signed=False),
    )
}

_SELECTING = frozenset({
    "Clip", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Max",
    "Min", "Pad", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where",
})  # fmt: skip
"""Their results hold only values of their operands, or 0, and so keep their type."""
_READING = frozenset({
    "ArgMax", "ArgMin", "DequantizeLinear", "Equal", "Greater", "GreaterOrEqual", "If", "Less", "LessOrEqual", "Loop",
    "QuantizeLinear", "Shape", "Size",
})  # fmt: skip
"""Their results are right whatever holds the values, or they see to the type themselves."""


class Narrows:
    """Which values of a graph have such a type. Arithmetic on them would wrap at the wrong width, and is refused."""

    def __init__(self) -> None:
        self._types: dict[Value, Narrow] = {}

    def of(self, x: Value | None) -> Narrow | None:
        if isinstance(x, Constant) and isinstance(x.tensor.identity, _Marked):
            return x.tensor.identity.narrow
        return self._types.get(x) if x else None

    def marked(self, x: Value, narrow: Narrow | None) -> Value:
        if narrow:
            self._types[x] = narrow
        return x

    def through(self, op_type: str, inputs: Sequence[Value | None], results: Sequence[Value]) -> Sequence[Value]:
        """The results of a node, with the types that follow from those of its inputs."""
        narrow = next(filter(None, map(self.of, inputs)), None)
        if narrow is None or op_type in _READING:
            return results
        if op_type in _SELECTING:
            return [self.marked(y, narrow) for y in results]
        if op_type == "Cast" or (op_type == "CastLike" and not self.of(inputs[1])):
            return [Cast(y, y.type.dtype) if self.of(y) else y for y in results]
        raise OnnxError(f"{narrow} can be moved, compared, dequantized or cast to another type, but no more")
