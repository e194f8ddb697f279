"""Element types, and rounding to the float ones."""

from enum import StrEnum
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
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
        if isinstance(spec, str) and spec in _NUMPY:
            return DType(spec)
        try:
            return _OURS[np.dtype(spec).newbyteorder("=")]
        except (KeyError, TypeError):
            raise ShimsError(unknown("dtype", str(spec), DType)) from None

    @property
    def numpy(self) -> np.dtype[Any]:
        return _NUMPY[self]

    @property
    def itemsize(self) -> int:
        return _NUMPY[self].itemsize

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


_NUMPY: dict[str, np.dtype[Any]] = {
    DType.BOOL: np.dtype(np.bool_),
    DType.I8: np.dtype(np.int8),
    DType.U8: np.dtype(np.uint8),
    DType.I16: np.dtype(np.int16),
    DType.I32: np.dtype(np.int32),
    DType.I64: np.dtype(np.int64),
    DType.E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    DType.BF16: np.dtype(ml_dtypes.bfloat16),
    DType.F16: np.dtype(np.float16),
    DType.F32: np.dtype(np.float32),
    DType.F64: np.dtype(np.float64),
}
_OURS = {theirs: DType(ours) for ours, theirs in _NUMPY.items()}
_FLOATS = frozenset({DType.E4M3, DType.BF16, DType.F16, DType.F32, DType.F64})


@cache
def _limits(dtype: DType) -> tuple[float, float, float]:
    info = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call, unused-ignore]
    return float(info.eps) / 2, float(info.smallest_normal), float(info.max)
