"""Ops that work on each element alone. Operands broadcast as in NumPy and must share a dtype."""

from dataclasses import replace
from numbers import Real
from typing import TypeAlias

import numpy as np

from numerics.dtypes import DType
from numerics.quant import QuantFormat
from numerics.tensor import Tensor, stored_as
from registry.ir.classes import ClassId
from registry.ir.errors import GraphError
from registry.ir.node import Computed, Constant, Node, Value
from registry.ir.types import TensorType, broadcast


def scalar(number: float, dtype: DType) -> Value:
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return Constant(replace(Tensor.of(np.array(number, dtype.numpy)), format=stored_as(dtype)))
    low, high = (0, 1) if dtype is DType.BOOL else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
    if not low <= number <= high or number != int(number):
        raise GraphError(f"{number} is not a value of {dtype}: cast the other operand first")
    return Constant(Tensor.of(np.array(int(number), dtype.numpy)))


def alike(*operands: Value | float) -> tuple[Value, ...]:
    """The operands as values, plain numbers taking the dtype of the first value among them."""
    for operand in operands:
        if not isinstance(operand, Node | Real):
            raise GraphError(f"an operand is a value or a number, not {type(operand).__name__}: see constant()")
    dtype = next((x.type.dtype for x in operands if isinstance(x, Node)), DType.F32)
    return tuple(x if isinstance(x, Node) else scalar(x, dtype) for x in operands)


class _Elementwise(Computed):
    @property
    def cls(self) -> ClassId:
        return ClassId.ELEMENTWISE

    def giving(self, dtype: DType) -> TensorType:
        shape = broadcast(*(operand.type.shape for operand in self.operands))
        self.require(shape is not None, "the shapes do not broadcast")
        return TensorType(shape or (), dtype)

    def shared(self, *operands: Value) -> DType:
        dtype = operands[0].type.dtype
        self.require(all(operand.type.dtype is dtype for operand in operands), "the dtypes differ: cast one")
        return dtype


class _Arithmetic(_Elementwise):
    a: Value
    b: Value

    def infer(self) -> TensorType:
        dtype = self.shared(self.a, self.b)
        self.require(dtype is not DType.BOOL, "needs numbers")
        return self.giving(dtype)


class Add(_Arithmetic):
    """Integers wrap around, here and in the other arithmetic."""


class Sub(_Arithmetic): ...


class Mul(_Arithmetic): ...


class Div(_Arithmetic):
    """Integers are divided toward zero, and give 0 when divided by zero."""


class Maximum(_Arithmetic):
    """NaN if either is."""


class Minimum(_Arithmetic):
    """NaN if either is."""


class _Comparison(_Elementwise):
    a: Value
    b: Value

    def infer(self) -> TensorType:
        self.shared(self.a, self.b)
        return self.giving(DType.BOOL)


class Less(_Comparison): ...


class Equal(_Comparison): ...


class _Logic(_Elementwise):
    """Of bools, or of each bit of integers."""

    def infer(self) -> TensorType:
        dtype = self.shared(*self.operands)
        self.require(not dtype.is_float, "needs bools or integers")
        return self.giving(dtype)


class And(_Logic):
    a: Value
    b: Value


class Or(_Logic):
    a: Value
    b: Value


class Not(_Logic):
    x: Value


class _Sign(_Elementwise):
    x: Value

    def infer(self) -> TensorType:
        self.require(self.x.type.dtype is not DType.BOOL, "needs numbers")
        return self.giving(self.x.type.dtype)


class Neg(_Sign): ...


class Abs(_Sign): ...


class _Function(_Elementwise):
    x: Value

    def infer(self) -> TensorType:
        self.require(self.x.type.dtype.is_float, "needs floats")
        return self.giving(self.x.type.dtype)


class Exp(_Function): ...


class Log(_Function): ...


class Sqrt(_Function): ...


class Tanh(_Function): ...


class Sigmoid(_Function): ...


class Erf(_Function): ...


class Sin(_Function): ...


class Cos(_Function): ...


class Floor(_Function): ...


class Round(_Function):
    """To the nearest whole number, ties to even."""


class Where(_Elementwise):
    condition: Value
    a: Value
    b: Value

    def infer(self) -> TensorType:
        self.require(self.condition.type.dtype is DType.BOOL, "the condition must be bool")
        return self.giving(self.shared(self.a, self.b))


class Cast(_Elementwise):
    """Floats round to nearest. A float becomes an integer by truncation, saturating, with NaN as 0."""

    x: Value
    dtype: DType

    def infer(self) -> TensorType:
        return self.giving(self.dtype)


def cast(x: Value, dtype: DType) -> Value:
    return x if x.type.dtype is dtype else Cast(x, dtype)


class Quantize(Computed):
    """The values as they read back from `format`. The planner inserts it where a chip asks."""

    x: Value
    format: QuantFormat

    @property
    def cls(self) -> ClassId:
        return ClassId.QUANTIZE

    def infer(self) -> TensorType:
        self.require(self.x.type.dtype.is_float, "needs floats")
        return TensorType(self.x.type.shape, self.x.type.dtype, self.format)


Function: TypeAlias = Exp | Log | Sqrt | Tanh | Sigmoid | Erf | Sin | Cos | Floor | Round
Arithmetic: TypeAlias = Add | Sub | Mul | Div | Maximum | Minimum | Neg | Abs
Elementwise: TypeAlias = Arithmetic | Function | Less | Equal | And | Or | Not | Where | Cast
