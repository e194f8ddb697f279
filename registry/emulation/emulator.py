"""Operands are rounded as they are read, every step to the accumulator, and results as they are written."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import assert_never, cast

import numpy as np

from numerics.arithmetic import approximate, dot, total
from numerics.contract import EXACT, Approximation, Arithmetic, AttentionNumerics, Contract, Function
from numerics.dtypes import Array, DType
from numerics.rounding import Rounding
from registry import ops
from registry.analysis.reference import by_experts, constant_values, exact, meaning, through_parts
from registry.emulation.attention import attention, read_back
from registry.emulation.recurrent import recurrent
from registry.ir.node import Constant, Value
from registry.ir.types import TensorType
from registry.ops import Op
from registry.ops.custom import CustomParts


def emulate(op: Op, operands: Sequence[Array], rows: int, contract: Contract) -> tuple[Array, ...]:
    """The op's results, floats as float64, rounded where the contract says that the chip rounds."""
    if contract == EXACT:
        return meaning(op, operands, rows)
    unit = _Unit.running(op, contract)
    return unit.run(op, [unit.read(op, number, np.asarray(array)) for number, array in enumerate(operands)], rows)


class Emulator:
    """`emulate` for the ops of a plan: each constant is decoded and rounded once, and kept only in that form."""

    def __init__(self, contract: Contract) -> None:
        self._contract, self._exact = contract, contract == EXACT
        self._constants: dict[Hashable, Array] = {}

    def __call__(self, op: Op, value: Callable[[Value], Array], rows: int) -> tuple[Array, ...]:
        """`value` gives the operands that are not constants."""
        unit = _Unit.running(op, self._contract)
        operands = []
        for number, x in enumerate(op.operands):
            if not isinstance(x, Constant):
                operands.append(unit.read(op, number, value(x)))
                continue
            key = x.tensor, x.type, unit.reading(op, number)
            if key not in self._constants:
                self._constants[key] = unit.read(op, number, constant_values(x))
            operands.append(self._constants[key])
        return meaning(op, operands, rows) if self._exact else unit.run(op, operands, rows)


@dataclass(frozen=True)
class _Unit:
    """The part of a chip that runs one class of op."""

    arithmetic: Arithmetic
    tiles: AttentionNumerics | None

    @staticmethod
    def running(op: Op, contract: Contract) -> "_Unit":
        return _Unit(
            contract.arithmetic(op.cls),
            contract.attention if isinstance(op, ops.PrefillAttention | ops.ExpandedAttention) else None,
        )

    def to(self, dtype: DType) -> Rounding:
        return Rounding.of(self.arithmetic, dtype)

    def reading(self, op: Op, number: int) -> Rounding | None:
        """How an operand is rounded. Quantized ones are only multiplied out; what is overwritten is not read."""
        type = op.operands[number].type
        if not type.dtype.is_float or number in op.overwrites().values():
            return None
        if type.quant is None:
            rounding = self.to(self.arithmetic.operands)
            return None if rounding.keeps(type.dtype) else rounding
        return None if DType.F64 in (self.arithmetic.accumulator, type.dtype) else Rounding(DType.F32)

    def read(self, op: Op, number: int, values: Array) -> Array:
        rounding = self.reading(op, number)
        return values if rounding is None else rounding(values)

    def written(self, values: Array, type: TensorType) -> Array:
        if not type.dtype.is_float or type.quant is not None:
            return values
        return self.to(type.dtype)(self.to(self.arithmetic.result)(values))

    def run(self, op: Op, operands: Sequence[Array], rows: int) -> tuple[Array, ...]:
        with np.errstate(all="ignore"):
            results = self.step(op, operands, rows)
        return tuple(
            exact(values if number in op.overwrites() else self.written(values, type), type.dtype)
            for number, (values, type) in enumerate(zip(results, op.types, strict=True))
        )

    def step(self, op: Op, operands: Sequence[Array], rows: int) -> tuple[Array, ...]:
        if isinstance(op, ops.Fused | ops.Activate | ops.Softmax | ops.RmsNorm | ops.LayerNorm | ops.Rotate):
            return through_parts(op, operands, rows, self.step)
        if isinstance(op, ops.LatentAttention | ops.Conv | ops.Pool | ops.MaskedAttention | CustomParts):
            return through_parts(op, operands, rows, self.step)
        if isinstance(op, ops.Custom):
            accumulator = self.to(self.arithmetic.accumulator)
            return tuple(accumulator(y) if y.dtype == np.float64 else y for y in op.meant(operands, rows))
        if isinstance(op, ops.Recurrent):
            return recurrent(op, operands, self.arithmetic, lambda state: self.written(state, op.types[1]))
        return (self._single(op, operands, rows),)

    def _single(
        self,
        op: ops.Base | ops.Attention | ops.ExpertLinear | ops.TopK | ops.IntLinear,
        operands: Sequence[Array],
        rows: int,
    ) -> Array:
        x, accumulator = operands[0], self.to(self.arithmetic.accumulator)
        if not op.type.dtype.is_float:
            return meaning(op, operands, rows)[0]
        match op:
            case ops.Cast(_, dtype):
                return self.to(dtype)(exact(x, dtype))
            case ops.Exp() | ops.Log() | ops.Sqrt() | ops.Tanh() | ops.Sigmoid() | ops.Erf() | ops.Sin() | ops.Cos():
                error = self.arithmetic.functions.get(cast(Function, op.mnemonic), Approximation())
                return accumulator(approximate(meaning(op, operands)[0], x, error))
            case ops.Add() | ops.Sub() | ops.Mul() | ops.Div() | ops.Maximum() | ops.Minimum() | ops.Neg() | ops.Abs():
                return accumulator(meaning(op, operands)[0])
            case ops.Less() | ops.Equal() | ops.And() | ops.Or() | ops.Not() | ops.Where() | ops.Floor() | ops.Round():
                return accumulator(meaning(op, operands)[0])
            case ops.Quantize(_, format):
                return read_back(x, format, accumulator)
            case ops.Reduce(_, "sum", axis):
                return total(x, axis, accumulator)
            case ops.Reduce(_, "mean", axis):
                return accumulator(total(x, axis, accumulator) / np.float64(x.shape[axis]))
            case ops.Linear():
                flat = x.reshape(int(np.prod(x.shape[:-1])), x.shape[-1])
                return dot(flat, operands[1].T, accumulator).reshape(op.type.at(rows))
            case ops.MatMul():
                return dot(x, operands[1], accumulator)
            case ops.ExpertLinear():
                return by_experts(lambda vectors, matrix: dot(vectors, matrix.T, accumulator), *operands)
            case ops.Scatter():
                return meaning(op, [x, operands[1], self.written(operands[2], op.type)], rows)[0]
            case ops.Reshape() | ops.Transpose() | ops.Slice() | ops.Concat() | ops.Broadcast() | ops.LastRow():
                return meaning(op, operands, rows)[0]
            case ops.Copy() | ops.Relayout() | ops.Gather() | ops.Reduce() | ops.TopK() | ops.IntLinear():
                return meaning(op, operands, rows)[0]
            case ops.Attention():
                return attention(op, operands, self.arithmetic, self.tiles)
            case _:
                assert_never(op)
