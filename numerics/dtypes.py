"""Element types, and rounding to the float ones."""

from enum import StrEnum
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from numerics.errors import ShimsError, unknown
from numerics.floats import Floats

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]


class DType(StrEnum):
    BOOL = "bool"
    I8 = "i8"
    U8 = "u8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    E4M3 = "e4m3"
    BF16 = "bf16"
    F16 = "f16"
    F32 = "f32"
    F64 = "f64"
    TF32 = "tf32"
    E5M2 = "e5m2"
    E4M3FNUZ = "e4m3fnuz"
    E5M2FNUZ = "e5m2fnuz"
    E2M1 = "e2m1"
    E2M3 = "e2m3"
    E3M2 = "e3m2"
    E8M0 = "e8m0"

    @staticmethod
    def of(spec: "DType | DTypeLike") -> "DType":
        """The type for one of our names ("f16") or anything NumPy takes as a dtype."""
        if isinstance(spec, str) and spec in _SPECS:
            return DType(spec)
        try:
            return _OURS[np.dtype(spec).name]
        except (KeyError, TypeError, ValueError, SyntaxError):
            raise ShimsError(unknown("dtype", str(spec), DType)) from None

    @property
    def numpy(self) -> np.dtype[Any]:
        """tf32 has no type of its own, and is held in float32."""
        return _numpy(self)

    @property
    def itemsize(self) -> int:
        """The bytes of an element of `numpy`."""
        return -(-self.bits // 8)

    @property
    def bits(self) -> int:
        """What an element takes on a chip, which packs those that are smaller than a byte."""
        return _SPECS[self][1]

    @property
    def is_float(self) -> bool:
        return self in _FLOATS

    @property
    def is_integer(self) -> bool:
        return self is not DType.BOOL and self not in _FLOATS

    @property
    def floats(self) -> Floats:
        """The fraction bits, exponents and special values of a float type."""
        if self not in _FLOATS:
            raise ShimsError(f"{self} is not a float type")
        return _FLOATS[self]

    @property
    def unit_roundoff(self) -> float:
        """The largest relative error of rounding a normal number to nearest."""
        return 0.5 / (1 << self.floats.fraction_bits)

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.floats.least_exponent

    @property
    def largest(self) -> float:
        return self.floats.largest

    def round(self, values: Array) -> Array:
        """The nearest values of this float type, ties to even, as float64.

        A type with no NaN saturates, but NaN and infinity still come back as NaN.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            if self in ROUNDED_BY_ARITHMETIC:
                return self.floats.round(np.asarray(values, np.float64))
            return np.asarray(values).astype(self.numpy).astype(np.float64)


_SPECS: dict[str, tuple[str, int]] = {
    DType.BOOL: ("bool", 8),
    DType.I8: ("int8", 8),
    DType.U8: ("uint8", 8),
    DType.I16: ("int16", 16),
    DType.I32: ("int32", 32),
    DType.I64: ("int64", 64),
    DType.E4M3: ("float8_e4m3fn", 8),
    DType.BF16: ("bfloat16", 16),
    DType.F16: ("float16", 16),
    DType.F32: ("float32", 32),
    DType.F64: ("float64", 64),
    DType.TF32: ("float32", 32),
    DType.E5M2: ("float8_e5m2", 8),
    DType.E4M3FNUZ: ("float8_e4m3fnuz", 8),
    DType.E5M2FNUZ: ("float8_e5m2fnuz", 8),
    DType.E2M1: ("float4_e2m1fn", 4),
    DType.E2M3: ("float6_e2m3fn", 6),
    DType.E3M2: ("float6_e3m2fn", 6),
    DType.E8M0: ("float8_e8m0fnu", 8),
}
"""NumPy's name for each, and its bits."""
_OURS = {theirs: DType(ours) for ours, (theirs, _) in _SPECS.items() if ours is not DType.TF32}
_FLOATS = {
    DType.F64: Floats(52, -1022, (2 - 2**-52) * 2.0**1023),
    DType.F32: Floats(23, -126, (2 - 2**-23) * 2.0**127),
    DType.TF32: Floats(10, -126, (2 - 2**-10) * 2.0**127),
    DType.BF16: Floats(7, -126, (2 - 2**-7) * 2.0**127),
    DType.F16: Floats(10, -14, 65504.0),
    DType.E5M2: Floats(2, -14, 57344.0),
    DType.E4M3: Floats(3, -6, 448.0, infinity=False),
    DType.E4M3FNUZ: Floats(3, -7, 240.0, infinity=False, negative_zero=False),
    DType.E5M2FNUZ: Floats(2, -15, 57344.0, infinity=False, negative_zero=False),
    DType.E3M2: Floats(2, -2, 28.0, infinity=False, nan=False),
    DType.E2M3: Floats(3, 0, 7.5, infinity=False, nan=False),
    DType.E2M1: Floats(1, 0, 6.0, infinity=False, nan=False),
    DType.E8M0: Floats(0, -127, 2.0**127, infinity=False, signed=False),
}

COMMON_DTYPES = tuple(DType)[: tuple(DType).index(DType.TF32)]
"""Any chip may meet these. Its kernels are given another type only if its contract names it: they may be older."""
ROUNDED_BY_ARITHMETIC = frozenset(_FLOATS) - {DType.F64, DType.F32, DType.F16, DType.BF16}
"""For these a cast is slow, or there is none, or it turns NaN into a number."""


@cache
def _numpy(dtype: DType) -> np.dtype[Any]:
    """Some releases of ml_dtypes take over a second to import, so it waits until one of its types is needed."""
    name = _SPECS[dtype][0]
    return np.dtype(getattr(np if hasattr(np, name) else import_module("ml_dtypes"), name))  # type: ignore[no-any-return]
