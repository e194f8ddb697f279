"""Element types, and rounding to the float ones."""

from enum import StrEnum
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from numerics.errors import ShimsError, unknown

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
        return _numpy(self)

    @property
    def itemsize(self) -> int:
        return _SPECS[self][1]

    @property
    def is_float(self) -> bool:
        return self in _FLOATS

    @property
    def is_integer(self) -> bool:
        return self is not DType.BOOL and self not in _FLOATS

    @property
    def unit_roundoff(self) -> float:
        """The largest relative error of rounding a normal number to nearest."""
        return _limits(self)[0]

    @property
    def smallest_normal(self) -> float:
        return _limits(self)[1]

    @property
    def largest(self) -> float:
        return _limits(self)[2]

    def round(self, values: Array) -> Array:
        """The nearest values of this float type, ties to even, as float64."""
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(values).astype(self.numpy).astype(np.float64)


_SPECS: dict[str, tuple[str, int]] = {
    DType.BOOL: ("bool", 1),
    DType.I8: ("int8", 1),
    DType.U8: ("uint8", 1),
    DType.I16: ("int16", 2),
    DType.I32: ("int32", 4),
    DType.I64: ("int64", 8),
    DType.E4M3: ("float8_e4m3fn", 1),
    DType.BF16: ("bfloat16", 2),
    DType.F16: ("float16", 2),
    DType.F32: ("float32", 4),
    DType.F64: ("float64", 8),
}
"""NumPy's name for each, and its size."""
_OURS = {theirs: DType(ours) for ours, (theirs, _) in _SPECS.items()}
_FLOATS = frozenset({DType.E4M3, DType.BF16, DType.F16, DType.F32, DType.F64})


@cache
def _library(dtype: DType) -> ModuleType:
    """Some releases of ml_dtypes take over a second to import, so it waits until one of its types is needed."""
    return import_module("ml_dtypes") if dtype in (DType.E4M3, DType.BF16) else np


@cache
def _numpy(dtype: DType) -> np.dtype[Any]:
    return np.dtype(getattr(_library(dtype), _SPECS[dtype][0]))  # type: ignore[no-any-return]


@cache
def _limits(dtype: DType) -> tuple[float, float, float]:
    info = _library(dtype).finfo(dtype.numpy)
    return float(info.eps) / 2, float(info.smallest_normal), float(info.max)
