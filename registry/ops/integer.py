"""The product of quantized models that spell their own scales and zero points."""

from numerics.dtypes import DType
from registry.ir.classes import ClassId
from registry.ir.node import Value
from registry.ir.types import TensorType
from registry.ops.base import Reduce, Reshape, fixed
from registry.ops.composite import Decomposable
from registry.ops.elementwise import Cast

LARGEST = {DType.I8: 128, DType.U8: 255}


class IntLinear(Decomposable):
    """x[..., k] by weight[n, k], transposed. Each holds i8 or u8, and the sums are exact in i32."""

    x: Value
    weight: Value

    @property
    def cls(self) -> ClassId:
        return ClassId.INTEGER_PRODUCT

    def infer(self) -> TensorType:
        x, weight = self.x.type.shape, self.weight.type.shape
        self.require(len(weight) == 2 and x[-1:] == weight[1:], "needs x[..., k] and weight[n, k]")
        self.require(all(operand.type.dtype in LARGEST for operand in self.operands), "needs i8 or u8")
        fixed(self, self.weight, 1)
        return TensorType((*x[:-1], fixed(self, self.weight, 0)), DType.I32)

    def overflows(self, bits: int) -> bool:
        """Whether some operands give a sum that a signed accumulator of this width cannot hold."""
        terms = self.weight.type.capacity[1]
        return bool(terms * LARGEST[self.x.type.dtype] * LARGEST[self.weight.type.dtype] >= 2 ** (bits - 1))

    def parts(self) -> tuple[Value]:
        *rows, k = self.x.type.shape
        terms = Reshape(Cast(self.x, DType.I32), (*rows, 1, k)) * Cast(self.weight, DType.I32)
        return (Reshape(Reduce(terms, "sum", len(rows) + 1), self.type.shape),)
