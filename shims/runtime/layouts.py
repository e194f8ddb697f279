"""The plain way for a value to lie in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from numerics import Array, Bytes, DType, Tensor
from registry.ir import Rows, TensorType


@dataclass(frozen=True)
class Plain:
    """Row-major elements of `dtype`, with the strides of the largest row count. A layout, and a packing too.

    A quantized value is held as the numbers that it reads back as.
    """

    type: TensorType
    dtype: DType

    @staticmethod
    def of(type: TensorType) -> "Plain":
        return Plain(type, type.dtype)

    def __str__(self) -> str:
        return f"plain {self.dtype}"

    @property
    def nbytes(self) -> int:
        return self.type.size * self.dtype.itemsize

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        capacity = self.type.capacity
        return tuple(prod(capacity[axis + 1 :]) for axis in range(len(capacity)))

    def extent(self, rows: int) -> int:
        return self._extent(self.type.at(rows))

    def pack(self, values: Array) -> Bytes:
        with np.errstate(over="ignore"):
            if not any(isinstance(dim, Rows) for dim in self.type.shape[1:]):
                return np.ascontiguousarray(values, self.dtype.numpy).reshape(-1).view(np.uint8)
            data = np.zeros(self._extent(values.shape), np.uint8)
            self._view(data, values.shape)[...] = values
        return data

    def unpack(self, data: Bytes, rows: int) -> Array:
        """A view of `data`, not a copy."""
        return self._view(data, self.type.at(rows))

    def pieces(self, tensor: Tensor) -> Iterator[Bytes]:
        if self.type.quant is not None:
            yield self.pack(self.type.quant.round(tensor.values()))
        elif self.nbytes:
            yield from (self.pack(tensor.decoded(start, stop)) for start, stop in tensor.pieces())

    def _extent(self, shape: tuple[int, ...]) -> int:
        last = sum((size - 1) * stride for size, stride in zip(shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if self.nbytes else 0

    def _view(self, data: Bytes, shape: tuple[int, ...]) -> Array:
        if not self.nbytes:
            return np.empty(shape, self.dtype.numpy)
        return np.ndarray(shape, self.dtype.numpy, data, strides=[step * self.dtype.itemsize for step in self.strides])
