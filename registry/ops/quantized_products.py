"""Matmuls and convolutions of integer codes with zero points. Their sums are exact, in 32 bits or in 48."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from numerics import Array, DType, FixedPoint
from numerics.fixed_point import code_range
from registry.ir import ClassId, Constant, RunError, Shape, TensorType, Value, broadcast
from registry.ir.op import fixed
from registry.ir.unit import Counts, Run
from registry.ops.elementwise import cast
from registry.ops.fixed_point import CODES, ExactOp, centred, clamped, integers, reach
from registry.ops.matmul import LARGEST, IntLinear
from registry.ops.moves import Gather, Reshape, Transpose
from registry.ops.reductions import Reduce
from registry.ops.windows import Window, convolved_shape, groups_of, patches, taps_of


class _Product(ExactOp):
    cls = ClassId.QUANTIZED_PRODUCT

    @property
    def terms(self) -> int:
        """How many products each sum has."""
        raise NotImplementedError

    @property
    def largest_sum(self) -> int:
        """No operands give a sum of greater magnitude, nor a partial sum."""
        raise NotImplementedError

    def giving(self, shape: Shape, dtype: DType, largest: int) -> TensorType:
        self.require(all(operand.type.dtype in CODES for operand in self.operands[:2]), "needs i8, u8 or i16")
        self.require(dtype in (DType.I32, DType.I64), "its sums are i32, or i64 for 48 bits")
        advice = "32 bits: ask for i64" if dtype is DType.I32 else "48 bits"
        self.require(largest <= code_range(dtype)[1], f"a sum of {self.terms:,} products may overflow {advice}")
        return TensorType(shape, dtype)

    def beyond(self, unit: FixedPoint, integer_bits: int) -> str | None:
        bits = min(integer_bits, 32) if self.type.dtype is DType.I32 else unit.wide_bits
        if self.largest_sum < 2 ** (bits - 1):
            return None
        return f"a sum of {self.terms} products may overflow its contract's {bits} bits"

    def work(self, run: Run) -> Counts:
        count = run.size(self) * self.terms
        return Counts(2 * count, count, words=prod(operand.type.dtype.itemsize for operand in self.operands[:2]))


class Weighted(_Product):
    """What the matmul and the convolution by weights share."""

    x: Value
    weight: Value
    bias: Value | None = None
    x_zero: int = 0
    weight_zero: Value | None = None
    weight_step: Value | None = None
    block: int = 0
    weight_bits: int = 8
    dtype: DType = DType.I32
    largest_bias: int | None = None

    @property
    def terms(self) -> int:
        return prod(self.weight.type.capacity[1:])

    @property
    def weight_range(self) -> tuple[int, int]:
        """The lowest and the highest code of a weight."""
        dtype = self.weight.type.dtype
        return code_range(dtype, self.weight_bits if dtype.itemsize == 1 else None)

    @property
    def largest_sum(self) -> int:
        if self.bias is None:
            return self._largest_products
        return self._largest_products + (_largest(self.bias) if self.largest_bias is None else self.largest_bias)

    @property
    def _largest_products(self) -> int:
        return self.terms * reach(self.x.type.dtype, self.x_zero) * self.largest_level

    @property
    def largest_level(self) -> int:
        low, high = self.weight_range
        step = reach(self.weight_step.type.dtype, 0) if self.weight_step else 1
        return (high - low if self.weight_zero else max(-low, high)) * step

    @property
    def level_type(self) -> DType:
        """The narrowest signed type that holds any of its `levels`."""
        if not (self.weight_zero or self.weight_step) and self.weight.type.dtype is not DType.U8:
            return self.weight.type.dtype
        fitting = (dtype for dtype in (DType.I8, DType.I16, DType.I32) if self.largest_level <= code_range(dtype)[1])
        return next(fitting, DType.I64)

    def checked(self, shape: Shape) -> TensorType:
        """Its type, once the fields that matmul and convolution share are found to be in order."""
        weight, bias, zero = self.weight.type, self.bias, self.weight_zero
        integral = all(operand.type.dtype.is_integer for operand in self.operands)
        self.require(integral and weight.shape == weight.capacity, "needs integers, and a weight of fixed size")
        self.require_zero("x_zero", self.x.type.dtype)
        self.require(2 <= self.weight_bits <= 8, "weight_bits is from 2 to 8")
        self.require(self.weight_bits == 8 or weight.dtype.itemsize == 1, "narrow weights are held as i8 or u8")
        self.require(self.block >= 0, "the block is negative")
        self.require(not bias or bias.type.shape == weight.shape[:1], "the bias needs a value for each output")
        self.require(not zero or zero.type.dtype is weight.dtype, "weight_zero must have the weight's dtype")
        blocks = (*weight.shape[:-1], -(-weight.capacity[-1] // (self.block or 1)))
        for factor in filter(None, (zero, self.weight_step)):
            fits = len(factor.type.shape) == len(blocks) and broadcast(factor.type.shape, blocks) == blocks
            self.require(fits, f"weight_zero and weight_step must broadcast to {list(blocks)}, with as many axes")
        known = isinstance(bias, Constant) or self.largest_bias is not None
        return self.giving(shape, self.dtype, self.largest_sum if known else self._largest_products)

    def _sums(self, x: Array, weight: Array) -> Array:
        """Of centred operands in float64, which holds every sum exactly."""
        raise NotImplementedError

    def reference(self, operands: Sequence[Array], rows: int) -> Array:
        given = dict(zip(self.operands, operands, strict=True))
        sums = self._sums(given[self.x] - np.float64(self.x_zero), self.levels(given)).astype(np.int64)
        if self.bias:
            if self.largest_bias is not None and (found := _magnitude(given[self.bias])) > self.largest_bias:
                raise RunError(f"{self.name or self.mnemonic}: a bias of {found} is beyond largest_bias")
            low, high = code_range(self.dtype)
            sums += given[self.bias].astype(np.int64).clip(2 * low, 2 * high)
            sums.clip(low, high, out=sums)
        return sums

    def levels(self, given: dict[Value, Array], dtype: DTypeLike = np.float64) -> Array:
        """(weight - weight_zero) * weight_step, from the values of those operands."""
        low, high = self.weight_range
        for codes in (given[x] for x in (self.weight, self.weight_zero) if x and self.weight_bits < 8):
            if (outside := codes[(codes < low) | (codes > high)]).size:
                name = self.name or self.mnemonic
                raise RunError(f"{name}: the code {outside[0]} does not fit a weight of {self.weight_bits} bits")
        levels = given[self.weight].astype(dtype)
        for factor, apply in ((self.weight_zero, np.subtract), (self.weight_step, np.multiply)):
            if factor:
                apply(levels, self.spread(factor, given[factor].astype(dtype)), out=levels)
        return levels

    def spread(self, factor: Value, values: Array) -> Array:
        """The values of the zero points or the steps, in a shape that broadcasts to the weight's."""
        return values[..., self._blocks] if self._by_block(factor) else values

    @property
    def _blocks(self) -> Array:
        """The block of each place on the weight's last axis."""
        return np.arange(self.weight.type.capacity[-1]) // (self.block or 1)

    def _by_block(self, factor: Value) -> bool:
        return self.block > 1 and factor.type.shape[-1] != 1

    def _spelled_levels(self) -> Value:
        """`levels` in base ops, in the type of the sums."""

        def spread(factor: Value) -> Value:
            if not self._by_block(factor):
                return cast(factor, self.dtype)
            *others, last = range(len(factor.type.shape))
            taken = Gather(Transpose(factor, (last, *others)), integers(self._blocks, DType.I32))
            return cast(Transpose(taken, (*(axis + 1 for axis in others), 0)), self.dtype)

        levels = cast(self.weight, self.dtype)
        levels = levels - spread(self.weight_zero) if self.weight_zero else levels
        return levels * spread(self.weight_step) if self.weight_step else levels

    def _biased(self, sums: Value) -> Value:
        if not self.bias:
            return sums
        low, high = code_range(self.dtype)
        if self.largest_sum <= high:
            return sums + cast(self.bias, self.dtype)
        bias = clamped(cast(self.bias, DType.I64), 2 * low, 2 * high)
        return cast(clamped(cast(sums, DType.I64) + bias, low, high), self.dtype)

    @property
    def by_channel(self) -> bool:
        """Whether all the weights of an output share one zero point, and have no steps."""
        return not self.weight_step and not (self.weight_zero and prod(self.weight_zero.type.capacity[1:]) != 1)

    def work(self, run: Run) -> Counts:
        return replace(super().work(run), stored={1: self.weight_bits / 8})


class QuantizedLinear(Weighted):
    """(x[..., k] - x_zero) by (weight[n, k] - weight_zero) * weight_step, transposed, plus bias[n].

    The codes are i8, u8 or i16; a weight of fewer `weight_bits` is held in a byte. `weight_zero` and `weight_step`
    broadcast to the weight, and with a `block` each of their columns serves so many of its own. The sums are i32, or 48
    bits in an i64. If they could overflow it cannot be built; only a bias that is no constant can make them saturate.
    `largest_bias`, if given, bounds the bias, which then need not be read to plan.
    """

    def infer(self) -> TensorType:
        x, weight = self.x.type.shape, self.weight.type.shape
        self.require(len(weight) == 2 and x[-1:] == weight[1:], "needs x[..., k] and weight[n, k]")
        return self.checked((*x[:-1], weight[0]))

    def _sums(self, x: Array, weight: Array) -> Array:
        return np.reshape(x.reshape(prod(x.shape[:-1]), self.terms) @ weight.T, (*x.shape[:-1], len(weight)))

    def parts(self) -> tuple[Value]:
        """Bytes go to `IntLinear`, and the zero points come off its sums. Any wrapping on the way cancels."""
        *rows, k = self.x.type.shape
        x = centred(self.x, self.x_zero, self.dtype)
        if not (
            self.by_channel and self.dtype is DType.I32 and all(x.type.dtype in LARGEST for x in self.operands[:2])
        ):
            return (self._biased(_dots(Reshape(x, (*rows, 1, k)), self._spelled_levels())),)
        sums: Value = IntLinear(self.x, self.weight)
        if self.x_zero:
            sums -= _sums_of_rows(cast(self.weight, DType.I32)) * self.x_zero
        if self.weight_zero:
            zero = Reshape(cast(self.weight_zero, DType.I32), self.weight_zero.type.shape[:1])
            sums -= Reduce(x, "sum", len(rows)) * zero
        return (self._biased(sums),)


class QuantizedConv(Weighted):
    """As `QuantizedLinear`, with x[n, *spatial, channels] and weight[out, *window, channels / groups].

    The padding stands for `x_zero`.
    """

    window: Window = Window((1, 1))

    @property
    def groups(self) -> int:
        return groups_of(self.x, self.weight)

    def infer(self) -> TensorType:
        return self.checked(convolved_shape(self, self.x, self.weight, self.window))

    def _sums(self, x: Array, weight: Array) -> Array:
        shape, groups = (len(x), *self.type.capacity[1:]), self.groups
        taps = taps_of(x, self.window)
        by_group = np.moveaxis(taps.reshape(*taps.shape[:-1], groups, weight.shape[-1]), -2, 0)
        rows = by_group.reshape(groups, prod(shape[:-1]), self.terms)
        sums = rows @ weight.reshape(groups, len(weight) // groups, self.terms).swapaxes(1, 2)
        return np.reshape(sums.swapaxes(0, 1), shape)

    def parts(self) -> tuple[Value]:
        n, (_, *places, out), each = self.type.shape[0], self.type.capacity, self.weight.type.capacity[-1]
        count, groups, taken = prod(places), self.groups, patches(self.x, self.window, self.x_zero)
        if groups == 1 and self.by_channel:
            x, weight = Reshape(taken, (n, count, self.terms)), Reshape(self.weight, (out, self.terms))
            zero = self.weight_zero and Reshape(self.weight_zero, (self.weight_zero.type.size, 1))
            fields = self.bias, self.x_zero, zero, None, 0, self.weight_bits, self.dtype, self.largest_bias
            product = QuantizedLinear(x, weight, *fields)
            return (Reshape(product, self.type.shape),)
        by_group = Transpose(Reshape(taken, (n, count, self.window.taps, groups, each)), (0, 1, 3, 2, 4))
        rows = centred(Reshape(by_group, (n, count, groups, 1, self.terms)), self.x_zero, self.dtype)
        sums = _dots(rows, Reshape(self._spelled_levels(), (groups, out // groups, self.terms)))
        return (self._biased(Reshape(sums, self.type.shape)),)


class QuantizedMatMul(_Product):
    """(a[..., m, k] - a_zero) by (b[..., k, n] - b_zero), with codes and sums as in `QuantizedLinear`.

    The leading axes broadcast.
    """

    a: Value
    b: Value
    a_zero: int = 0
    b_zero: int = 0
    dtype: DType = DType.I32

    @property
    def terms(self) -> int:
        return self.a.type.capacity[-1]

    @property
    def largest_sum(self) -> int:
        return self.terms * reach(self.a.type.dtype, self.a_zero) * reach(self.b.type.dtype, self.b_zero)

    def infer(self) -> TensorType:
        a, b = self.a.type.shape, self.b.type.shape
        self.require(len(a) >= 2 and len(b) >= 2 and a[-1] == b[-2], "needs a[..., m, k] and b[..., k, n]")
        fixed(self, self.a, len(a) - 1)
        batch = broadcast(a[:-2], b[:-2])
        self.require(batch is not None, "the leading axes do not broadcast")
        self.require_zero("a_zero", self.a.type.dtype)
        self.require_zero("b_zero", self.b.type.dtype)
        return self.giving((*(batch or ()), a[-2], b[-1]), self.dtype, self.largest_sum)

    def reference(self, operands: Sequence[Array], rows: int) -> Array:
        a, b = operands
        return np.asarray((a - np.float64(self.a_zero)) @ (b - np.float64(self.b_zero)), np.int64)

    def parts(self) -> tuple[Value]:
        (*rows, k), (*batch, _, n) = self.a.type.shape, self.b.type.shape
        a = Reshape(centred(self.a, self.a_zero, self.dtype), (*rows, k, 1))
        b = Reshape(centred(self.b, self.b_zero, self.dtype), (*batch, 1, k, n))
        return (Reshape(Reduce(a * b, "sum", len(self.type.shape) - 1), self.type.shape),)


QuantizedProduct: TypeAlias = QuantizedLinear | QuantizedConv | QuantizedMatMul


def _largest(x: Value) -> int:
    """The greatest magnitude in a constant, or else in the value's type."""
    if not isinstance(x, Constant):
        return int(2 ** (8 * x.type.dtype.itemsize - (x.type.dtype is not DType.U8)))
    return _magnitude(x.tensor.values())


def _magnitude(values: Array) -> int:
    return max(int(values.max(initial=0)), -int(values.min(initial=0)))


def _sums_of_rows(x: Value) -> Value:
    *others, _ = x.type.shape
    return Reshape(Reduce(x, "sum", len(others)), tuple(others))


def _dots(a: Value, b: Value) -> Value:
    return _sums_of_rows(a * b)
