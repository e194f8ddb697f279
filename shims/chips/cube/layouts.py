"""How values lie in the cube's memory: plain or in FRACTAL_NZ, and as numbers or as int8 codes."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import TypeVar

import numpy as np

from shims import Array, Bytes, DType, Plain, QuantFormat, Tensor, TensorType

T = TypeVar("T")

NZ = "nz"
M0 = 16
"""The rows of a fractal."""

HALVES = QuantFormat(cast=DType.F16)
CODES = QuantFormat(scale_by="row")


def n0(dtype: DType) -> int:
    """The columns of a fractal."""
    return 32 if dtype.itemsize == 1 else 16


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def at_least_2d(shape: tuple[T, ...]) -> tuple[T | int, ...]:
    return (1,) * (2 - len(shape)) + shape


@dataclass(frozen=True)
class Fractal:
    """FRACTAL_NZ: [..., M, N] is padded with zeros and stored as [..., ceil(N / N0), ceil(M / 16), 16, N0].

    A vector is one row. Below the largest row count the strides stay, and only the fractals in use are padded.
    """

    type: TensorType
    dtype: DType

    def __str__(self) -> str:
        return f"{NZ} {self.dtype}"

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, rows, width = at_least_2d(self.type.capacity)
        return *leading, -(-width // n0(self.dtype)), -(-rows // M0), M0, n0(self.dtype)

    @property
    def strides(self) -> tuple[int, ...]:
        """Of `shape`, in elements."""
        return tuple(prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def extent(self, rows: int) -> int:
        return self.nbytes

    def pack(self, values: Array) -> Bytes:
        *leading, panels, bands, _, columns = self.shape
        padded = np.zeros((*leading, bands * M0, panels * columns), self.dtype.numpy)
        with np.errstate(over="ignore"):
            padded[tuple(map(slice, at_least_2d(values.shape)))] = values
        by_panel = padded.reshape(*leading, bands * M0, panels, columns).swapaxes(-3, -2)
        return by_panel.ravel().view(np.uint8)

    def unpack(self, data: Bytes, rows: int) -> Array:
        *leading, panels, bands, _, columns = self.shape
        by_panel = data.view(self.dtype.numpy).reshape(*leading, panels, bands * M0, columns)
        padded = by_panel.swapaxes(-3, -2).reshape(*leading, bands * M0, panels * columns)
        shape = self.type.at(rows)
        return padded[tuple(map(slice, at_least_2d(shape)))].reshape(shape)

    def pieces(self, tensor: Tensor) -> Iterator[Bytes]:
        """One piece, since a panel takes a few columns of every row."""
        if self.nbytes:
            with np.errstate(over="ignore"):
                rows = [tensor.decoded(start, stop).astype(self.dtype.numpy) for start, stop in tensor.pieces()]
            yield self.pack(np.concatenate(rows).reshape(tensor.shape))


@dataclass(frozen=True)
class Coded:
    """int8 codes, then an f32 scale for each row."""

    codes: Plain | Fractal

    def __str__(self) -> str:
        return f"{self.codes} with row scales"

    @property
    def scales(self) -> Plain:
        return Plain.of(TensorType((*self.codes.type.shape[:-1], 1), DType.F32))

    @property
    def scales_at(self) -> int:
        return round_up(self.codes.nbytes, DType.F32.itemsize)

    @property
    def nbytes(self) -> int:
        return self.scales_at + self.scales.nbytes

    def extent(self, rows: int) -> int:
        return self.nbytes

    def pack(self, values: Array) -> Bytes:
        return self._joined(*_coded(values))

    def unpack(self, data: Bytes, rows: int) -> Array:
        codes = self.codes.unpack(data[: self.codes.nbytes], rows).astype(np.float64)
        with np.errstate(invalid="ignore"):
            return np.reshape(codes * self.scales.unpack(data[self.scales_at :], rows), codes.shape)

    def pieces(self, tensor: Tensor) -> Iterator[Bytes]:
        if self.codes.nbytes:
            codes, scales = zip(*(_coded(tensor.decoded(start, stop)) for start, stop in tensor.pieces()), strict=True)
            yield self._joined(np.concatenate(codes).reshape(tensor.shape), np.concatenate(scales))

    def _joined(self, codes: Array, scales: Array) -> Bytes:
        data = np.zeros(self.nbytes, np.uint8)
        scales = scales.reshape(*codes.shape[:-1], 1)
        for at, part in (0, self.codes.pack(codes)), (self.scales_at, self.scales.pack(scales)):
            data[at : at + part.nbytes] = part
        return data


def _coded(values: Array) -> tuple[Array, Array]:
    """A row that is not all finite has the scale NaN."""
    rows = np.atleast_1d(values).astype(np.float64)
    with np.errstate(all="ignore"):
        scales = DType.F32.round(np.abs(rows).max(-1, keepdims=True, initial=0) / CODES.top)
        scales[np.isinf(scales)] = np.nan
        steps = np.where(scales > 0, rows / scales, 0)
    return np.rint(steps.clip(-CODES.top, CODES.top)).astype(np.int8).reshape(values.shape), scales


def elements_of(type: TensorType) -> Plain | Fractal:
    """How its numbers lie, or its codes."""
    dtype = type.dtype if type.quant is None else type.quant.cast or DType.I8
    return Fractal(type, dtype) if type.layout == NZ else Plain(type, dtype)


def layout_of(type: TensorType) -> Plain | Fractal | Coded:
    return Coded(elements_of(type)) if type.quant == CODES else elements_of(type)
