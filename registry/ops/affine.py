"""Affine quantization, with the scales and zero points that a model brings: real = (code - zero) * scale."""

from collections.abc import Sequence

import numpy as np

from numerics import DType
from numerics.bounds import Ball
from registry.ir import ClassId, Decomposable, TensorType, Value
from registry.ir.op import fixed
from registry.ir.unit import Unit
from registry.ops.elementwise import Maximum, Minimum, alike, cast
from registry.ops.functions import Round
from registry.ops.moves import Broadcast, Reshape, Slice


class _Affine(Decomposable):
    x: Value
    scale: Value
    zero: Value | None
    dtype: DType
    axis: int = 0
    block: int = 0
    low: int | None = None
    high: int | None = None

    cls = ClassId.AFFINE

    @property
    def code_type(self) -> DType:
        """The dtype that holds its codes."""
        raise NotImplementedError

    @property
    def by_tensor(self) -> bool:
        """Whether one scale and one zero point serve every element."""
        return not any(factor.type.shape for factor in self.operands[1:])

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest code."""
        least, greatest = limits_of(self.code_type)
        return least if self.low is None else self.low, greatest if self.high is None else self.high

    @property
    def bits(self) -> int:
        """What a code takes when it is packed."""
        low, high = self.limits
        return (high - low).bit_length() if self.code_type.is_integer else 8 * self.code_type.itemsize

    def infer(self) -> TensorType:
        self.require(self.code_type is not DType.BOOL, "the codes must be numbers")
        (low, high), (least, greatest) = self.limits, limits_of(self.code_type)
        self.require(least <= low < high <= greatest, f"{low} to {high} is no range of {self.code_type} codes")
        self.require(self.block >= 0, "the block cannot be negative")
        for factor in self.operands[1:]:
            if factor.type.shape:
                shape = list(self.x.type.shape)
                shape[self.axis] = -(-fixed(self, self.x, self.axis) // (self.block or 1))
                wanted = shape if self.block else [shape[self.axis]]
                self.require(
                    len(factor.type.shape) == len(wanted)
                    and all(size in (1, full) for size, full in zip(factor.type.shape, wanted, strict=True))
                    and (not self.block or factor.type.shape[self.axis] == shape[self.axis]),
                    f"the scales or zero points {factor.type} do not fit axis {self.axis} of {self.x.type}",
                )
        return TensorType(self.x.type.shape, self.dtype)

    def _spread(self, factor: Value) -> Value:
        """A scale or a zero point, in a shape that broadcasts to that of `x`."""
        shape, axis = factor.type.capacity, self.axis
        if not shape or self.block == 1:
            return factor
        if not self.block:
            after = len(self.x.type.shape) - axis - 1
            return Reshape(factor, (*shape, *[1] * after)) if after else factor
        before, blocks, rest = shape[:axis], shape[axis], shape[axis + 1 :]
        copies = Broadcast(Reshape(factor, (*before, blocks, 1, *rest)), (*before, blocks, self.block, *rest))
        whole, size = Reshape(copies, (*before, blocks * self.block, *rest)), fixed(self, self.x, axis)
        return whole if size == blocks * self.block else Slice(whole, axis, 0, size)


class QuantizeLinear(_Affine):
    """x / scale, rounded to even, plus `zero`, as codes of `dtype` that saturate at `low` and `high`.

    A scale or a zero point has no axes; or one, with a value for each place along `axis`; or those of `x`, with a value
    for each `block` along `axis`. `low` and `high` default to the dtype's. 4-bit codes are held one to a byte.
    """

    exact: bool = False
    """`x` is a matmul or a convolution that the model defines in integers, so no chip may take its sums in floats."""

    @property
    def code_type(self) -> DType:
        return self.dtype

    def infer(self) -> TensorType:
        self.like(self.x, self.scale)
        return super().infer()

    def parts(self) -> tuple[Value]:
        return (cast(self._steps(), self.dtype),)

    def bound_launch(self, unit: Unit, operands: Sequence[Ball]) -> tuple[Ball, ...]:
        """Rounded steps differ by a whole number: as a rule by one near a tie, and by nothing elsewhere."""
        (codes,) = super().bound_launch(unit, operands)
        if not self.dtype.is_integer:
            return (codes,)
        read = [unit.bound_read(ball, x.type) for ball, x in zip(operands, self.operands, strict=True)]
        (steps,) = self._bound_parts(unit, [self._steps()], read)
        low, high = (np.clip(steps.value + way * np.floor(steps.reach), *self.limits) for way in (-1, 1))
        radius = np.maximum(codes.value - low, high - codes.value)
        return (Ball(codes.value, np.where(np.isfinite(steps.size), radius, codes.radius)),)

    def _steps(self) -> Value:
        """The codes, as floats."""
        steps = self.x / self._spread(self.scale)
        steps = cast(steps, DType.F32) if steps.type.dtype.itemsize < 4 else steps
        if self.dtype.is_integer:
            steps = Round(steps)
        if self.zero is not None:
            steps += cast(self._spread(self.zero), steps.type.dtype)
        if self.dtype.is_float or self.limits != limits_of(self.dtype):
            low, high = self.limits if self.dtype.is_integer else (-self.dtype.largest, self.dtype.largest)
            steps = Minimum(*alike(Maximum(*alike(steps, low)), high))
        return steps


class DequantizeLinear(_Affine):
    """(x - zero) * scale, in the scale's `dtype`, which is f32 or f64. The other fields are those of `QuantizeLinear`.

    `low` and `high` only say in what range the codes `x` lie.
    """

    @property
    def code_type(self) -> DType:
        return self.x.type.dtype

    def infer(self) -> TensorType:
        self.require(self.dtype is self.scale.type.dtype in (DType.F32, DType.F64), "needs scales of its dtype")
        return super().infer()

    def parts(self) -> tuple[Value]:
        steps = cast(self.x, self.dtype)
        if self.zero is not None:
            steps -= cast(self._spread(self.zero), self.dtype)
        return (steps * self._spread(self.scale),)


def limits_of(dtype: DType) -> tuple[int, int]:
    if dtype.is_float:
        return -int(dtype.largest), int(dtype.largest)
    limits = np.iinfo(dtype.numpy)
    return int(limits.min), int(limits.max)
