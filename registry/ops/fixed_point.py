"""What an integer NPU does between its matmuls: TOSA 1.0's RESCALE, TABLE and AVG_POOL2D."""

from collections.abc import Mapping, Sequence
from functools import reduce
from math import prod
from typing import get_args

import numpy as np

from numerics import Array, DType, FixedPoint, Tensor
from numerics.bounds import Ball
from numerics.fixed_point import FRACTION_BITS, SHIFTS, ShiftRounding, code_range, reciprocal, scaled
from registry.ir import ClassId, Constant, Decomposable, TensorType, Value
from registry.ir.unit import Counts, Run, Unit
from registry.ops.elementwise import And, Less, Maximum, Minimum, Where, alike, cast
from registry.ops.moves import Gather, Reshape
from registry.ops.windows import Pool, Window, checked_places, taps_of

CODES = (DType.I8, DType.U8, DType.I16)
TABLE_ENTRIES = {DType.I8: 256, DType.I16: 513}


class ExactOp(Decomposable):
    """An op on integers, which a chip must give bit for bit."""

    def emulate(self, unit: Unit, operands: Sequence[Array]) -> Array:
        return self.evaluate(operands, unit.rows)[0]

    def bound(self, unit: Unit, value: Array, operands: Sequence[Ball]) -> Ball:
        return Ball(value).freed(np.asarray(any(x.reach.any() for x in operands)))

    def work(self, run: Run) -> Counts:
        return Counts(run.size(self))

    def beyond(self, unit: FixedPoint, integer_bits: int) -> str | None:
        """Why a chip with this fixed-point unit, and sums of this width, cannot run it whole."""
        return None

    def require_zero(self, name: str, dtype: DType) -> None:
        """The field of this name must be a zero point for codes of this type. Sums have none."""
        low, high = code_range(dtype) if dtype in CODES else (0, 0)
        self.require(low <= getattr(self, name) <= high, f"{name} must be from {low} to {high} for {dtype}")


class Rescale(ExactOp):
    """(x - x_zero) * multiplier / 2^shift + zero, rounded and clamped to [low, high], by default the range of `dtype`.

    The multiplier, i32 or i16, and the i8 shift have one value, or one for each place on the last axis. An i64 `x` is
    saturated to 48 bits, and takes an i16 multiplier. `single` rounding sends ties up; `double` needs an i32 one.
    """

    x: Value
    multiplier: Value
    shift: Value
    dtype: DType
    x_zero: int = 0
    zero: int = 0
    rounding: ShiftRounding = "single"
    low: int | None = None
    high: int | None = None

    cls = ClassId.FIXED_POINT

    def infer(self) -> TensorType:
        x, multiplier, shift = (operand.type for operand in self.operands)
        self.require(x.dtype.is_integer and self.dtype in (*CODES, DType.I32), "takes integers to i8, u8, i16 or i32")
        self.require(multiplier.dtype in (DType.I16, DType.I32), "the multiplier must be i16 or i32")
        self.require(shift.dtype is DType.I8, "the shift must be i8")
        self.require(
            multiplier.shape == shift.shape == multiplier.capacity and shift.shape in ((1,), x.shape[-1:] or (1,)),
            "the multiplier and the shift must both be [1], or as long as the last axis",
        )
        self.require(self.rounding in get_args(ShiftRounding), "the rounding is single or double")
        self.require(x.dtype is not DType.I64 or self.multiplier_bits == 16, "48-bit sums take an i16 multiplier")
        self.require(self.rounding == "single" or self.multiplier_bits == 32, "double rounding takes an i32 multiplier")
        self.require_zero("x_zero", x.dtype)
        self.require_zero("zero", self.dtype)
        (low, high), (least, most) = self.limits, code_range(self.dtype)
        whole = isinstance(low, int) and isinstance(high, int)
        self.require(whole and least <= low <= high <= most, f"needs integers {least} <= low <= high <= {most}")
        return TensorType(x.shape, self.dtype)

    @property
    def multiplier_bits(self) -> int:
        return 8 * self.multiplier.type.dtype.itemsize

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest result."""
        least, most = code_range(self.dtype)
        return least if self.low is None else self.low, most if self.high is None else self.high

    def indices(self) -> Mapping[Value, int]:
        return {self.shift: SHIFTS.stop}

    def beyond(self, unit: FixedPoint, integer_bits: int) -> str | None:
        if self.multiplier_bits > unit.multiplier_bits:
            return f"its contract's multipliers have {unit.multiplier_bits} bits, not {self.multiplier_bits}"
        if self.multiplier_bits == 32 and self.rounding != unit.rounding:
            return f"its contract's rescale has {unit.rounding} rounding, not {self.rounding}"
        return None

    def reference(self, operands: Sequence[Array], rows: int) -> Array:
        x, multiplier, shift = operands
        wide = x.clip(*code_range(DType.I64)) if x.dtype == np.int64 else x.astype(np.int64) - self.x_zero
        low, high = (limit - self.zero for limit in self.limits)
        return np.reshape(scaled(wide, multiplier, shift, self.rounding).clip(low, high) + self.zero, x.shape)

    def parts(self) -> tuple[Value]:
        wide = self.x.type.dtype is DType.I64
        x = clamped(self.x, *code_range(DType.I64)) if wide else centred(self.x, self.x_zero, DType.I64)
        power = Gather(integers(1 << np.arange(SHIFTS.stop), DType.I64), self.shift)
        total = x * cast(self.multiplier, DType.I64) + power / 2
        if self.rounding == "double":
            nudge = cast(Less(*alike(31, self.shift)), DType.I64) * 2**30
            total += Where(Less(*alike(x, 0)), -nudge, nudge)
        result = cast(clamped(_floor_divided(total, power) + self.zero, *self.limits), self.dtype)
        return (result if self.type.shape else Reshape(result, ()),)


class Table(ExactOp):
    """An i8 `x` gives the i8 table[x + 128].

    An i16 `x` reads an i16 table of 513 entries, 128 codes apart, and interpolates: the i32 has 7 bits of fraction.
    """

    x: Value
    table: Value

    cls = ClassId.FIXED_POINT

    def infer(self) -> TensorType:
        dtype, table = self.x.type.dtype, self.table.type
        self.require(dtype in TABLE_ENTRIES, "needs i8 or i16")
        entries = TABLE_ENTRIES[dtype]
        self.require(table.dtype is dtype and table.shape == (entries,), f"needs a table of {dtype}[{entries}]")
        return TensorType(self.x.type.shape, DType.I8 if dtype is DType.I8 else DType.I32)

    def beyond(self, unit: FixedPoint, integer_bits: int) -> str | None:
        bits = 8 * self.x.type.dtype.itemsize
        return f"its contract's tables have {unit.table_bits} bits, not {bits}" if bits > unit.table_bits else None

    def reference(self, operands: Sequence[Array], rows: int) -> Array:
        x, table = (operand.astype(np.int32) for operand in operands)
        if self.type.dtype is DType.I8:
            return np.asarray(table[x + 128])
        index, fraction = np.divmod(x + 2**15, 2**FRACTION_BITS)
        return np.asarray((table[index] << FRACTION_BITS) + np.diff(table)[index] * fraction)

    def parts(self) -> tuple[Value]:
        index = centred(self.x, code_range(self.x.type.dtype)[0], DType.I32)
        if self.type.dtype is DType.I8:
            return (Gather(self.table, index),)
        table, step = cast(self.table, DType.I32), 2**FRACTION_BITS
        entry = index / step
        base = Gather(table, entry)
        return (base * step + (Gather(table, entry + 1) - base) * (index - entry * step),)


class QuantizedAveragePool(ExactOp):
    """The mean of x - x_zero under the window, plus `zero`, saturated. Padding is not counted.

    It multiplies by a 32-bit reciprocal of the count, and rounds once.
    """

    x: Value
    window: Window
    x_zero: int = 0
    zero: int = 0

    cls = ClassId.FIXED_POINT

    def infer(self) -> TensorType:
        places, dtype = checked_places(self, self.x, self.window), self.x.type.dtype
        self.require(dtype in CODES, "needs i8, u8 or i16")
        self.require_zero("x_zero", dtype)
        self.require_zero("zero", dtype)
        self.require(self._largest_sum < 2**31, f"a sum of {self.window.taps:,} codes may overflow 32 bits")
        self.require(all(count.all() for count in self._counts), "a window holds nothing but padding")
        return TensorType((self.x.type.shape[0], *places, self.x.type.shape[-1]), dtype)

    @property
    def _largest_sum(self) -> int:
        return self.window.taps * reach(self.x.type.dtype, self.x_zero)

    @property
    def _counts(self) -> list[Array]:
        return self.window.counts(self.x.type.capacity[1:-1])

    def reciprocals(self) -> tuple[Array, Array]:
        """The multiplier and the shift for each place, [*places, 1]."""
        return reciprocal(reduce(np.multiply.outer, self._counts)[..., None])

    def beyond(self, unit: FixedPoint, integer_bits: int) -> str | None:
        if self._largest_sum < 2 ** (integer_bits - 1):
            return None
        return f"a sum of {self.window.taps} codes may overflow its contract's {integer_bits} bits"

    def reference(self, operands: Sequence[Array], rows: int) -> Array:
        taps = taps_of(operands[0].astype(np.int32) - self.x_zero, self.window)
        sums = taps.sum(tuple(range(-1 - len(self.window.size), -1)), np.int64)
        return np.asarray((scaled(sums, *self.reciprocals()) + self.zero).clip(*code_range(self.type.dtype)))

    def parts(self) -> tuple[Value]:
        sums = cast(Pool(centred(self.x, self.x_zero, DType.I32), "sum", self.window), DType.I64)
        multiplier, shift = self.reciprocals()
        power = integers(1 << shift, DType.I64)
        means = _floor_divided(sums * integers(multiplier, DType.I64) + power / 2, power)
        return (cast(clamped(means + self.zero, *code_range(self.type.dtype)), self.type.dtype),)

    def work(self, run: Run) -> Counts:
        return Counts(run.size(self) * prod(self.window.size))


def reach(dtype: DType, zero: int) -> int:
    """How far a code of this type can lie from its zero point."""
    low, high = code_range(dtype)
    return max(zero - low, high - zero)


def integers(values: Array, dtype: DType) -> Value:
    return Constant(Tensor.of(np.asarray(values, dtype.numpy)))


def centred(x: Value, zero: int, dtype: DType) -> Value:
    """x - zero, in a wider type."""
    return cast(x, dtype) - zero if zero else cast(x, dtype)


def clamped(x: Value, low: int, high: int) -> Value:
    return Minimum(*alike(Maximum(*alike(x, low)), high))


def _floor_divided(x: Value, power_of_two: Value) -> Value:
    """An arithmetic right shift. `Div` alone would round toward zero."""
    return And(x, -power_of_two) / power_of_two
