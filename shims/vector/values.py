"""The values that kernels handle, as numba types: vectors, pointers, and what is known at compile time."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import imputils, types
from numba.core.typeconv import Conversion
from numba.extending import models, register_model, typeof_impl

from numerics import DType
from shims.target import Static
from shims.vector.frontend import Numba

Vec: TypeAlias = Any
"""In a routine: some rows of SIMD lanes. One row, or a plain number, broadcasts against many."""
Ptr: TypeAlias = Any
"""In a routine: a pointer to elements of one dtype. It takes `p + n`, `p[i]` and `p[i] = x`."""
Number: TypeAlias = Any
"""In a routine: one element, of whatever dtype its vector or pointer has."""

LANES = 16
"""Lanes of a vector unless stated. LLVM splits it over as many registers as the target needs."""


@dataclass(frozen=True)
class Known:
    """Any value that a primitive needs at compile time."""

    value: Hashable


BOOL, I8, U8, I16, I32, I64 = map(Known, (DType.BOOL, DType.I8, DType.U8, DType.I16, DType.I32, DType.I64))
E4M3, BF16, F16, F32 = map(Known, (DType.E4M3, DType.BF16, DType.F16, DType.F32))
ONE = Static(1)

SCALARS = {
    DType.BOOL: types.boolean,
    DType.I8: types.int8,
    DType.U8: types.uint8,
    DType.I16: types.int16,
    DType.I32: types.int32,
    DType.I64: types.int64,
    DType.F32: types.float32,
}
"""The types that a lane may have."""
NARROW_FLOATS = (DType.F16, DType.BF16, DType.E4M3)
"""These exist only in memory."""


def lane_dtype(stored: DType) -> DType:
    return DType.F32 if stored in NARROW_FLOATS else stored


def in_register(dtype: DType) -> Numba:
    return ir.FloatType() if dtype is DType.F32 else ir.IntType(1 if dtype is DType.BOOL else 8 * dtype.itemsize)


def in_memory(dtype: DType) -> Numba:
    return ir.FloatType() if dtype is DType.F32 else ir.IntType(8 * dtype.itemsize)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: DType, lanes: int = LANES, rows: int = 1) -> None:
        if element not in SCALARS:
            raise TypeError(f"a lane cannot hold {element}")
        self.element, self.lanes, self.rows = element, lanes, rows
        super().__init__(f"vector_{element}_{rows}x{lanes}")

    @property
    def row(self) -> Numba:
        return ir.VectorType(in_register(self.element), self.lanes)

    def of(self, element: DType) -> "VectorType":
        return VectorType(element, self.lanes, self.rows)

    def joined(self, builder: Numba, rows: list[Numba]) -> Numba:
        value = ir.ArrayType(self.row, self.rows)(ir.Undefined)
        for number, row in enumerate(rows):
            value = builder.insert_value(value, row, number)
        return value


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: DType) -> None:
        if lane_dtype(element) not in SCALARS:
            raise TypeError(f"kernels cannot point to {element}")
        self.element = element
        super().__init__(f"pointer_{element}")


class KnownType(types.Opaque):  # type: ignore[misc]
    def __init__(self, value: Hashable) -> None:
        self.literal_value = value
        super().__init__(f"known_{value}")


class StaticType(types.Integer):  # type: ignore[misc]
    """An int64 whose value is part of its type. Unlike numba's literals, it stays so when passed to a routine."""

    def __init__(self, value: int) -> None:
        self.literal_value = value
        super().__init__("int64")  # numba finds a number's NumPy type by its name

    @property
    def key(self) -> int:
        return self.literal_value

    @property
    def mangling_args(self) -> tuple[str, tuple[int]]:
        return "static", (self.literal_value,)

    def can_convert_to(self, context: Numba, other: Numba) -> Numba:
        conversion = context.can_convert(types.int64, other)
        return conversion and max(conversion, Conversion.promote)

    def unify(self, context: Numba, other: Numba) -> Numba:
        return context.unify_pairs(types.int64, types.int64 if isinstance(other, StaticType) else other)


def known(type: Numba, default: Hashable = None) -> Any:
    """The value of a compile-time argument, or `default` if it was left out."""
    if type is not None and not hasattr(type, "literal_value"):
        raise TypeError(f"needs a value known at compile time, not {type}")
    return default if type is None else type.literal_value


register_model(VectorType)(lambda manager, v: models.PrimitiveModel(manager, v, ir.ArrayType(v.row, v.rows)))
register_model(PointerType)(lambda manager, p: models.PrimitiveModel(manager, p, in_memory(p.element).as_pointer()))
register_model(KnownType)(models.OpaqueModel)
register_model(StaticType)(models.IntegerModel)
typeof_impl.register(Known)(lambda value, _: KnownType(value.value))
typeof_impl.register(Static)(lambda value, _: StaticType(value.value))
imputils.lower_constant(KnownType)(lambda context, builder, type, value: context.get_dummy_value())
imputils.lower_constant(StaticType)(lambda context, builder, type, value: ir.IntType(64)(type.literal_value))
