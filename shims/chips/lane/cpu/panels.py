"""How the constant weights of convolutions and integer matmuls lie in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from numerics import Bytes, Tensor, WeightFormat
from shims.chips.lane.cpu.layouts import Interleaved

WORD = 4
SMALL = 64
"""Two bytes within this, each times any unsigned byte, add up to an i16."""


@dataclass(frozen=True)
class Filters:
    """A convolution's weights: an `Interleaved` matrix for each group, with a row for all the terms of an output."""

    matrices: Interleaved

    def __str__(self) -> str:
        return str(self.matrices)

    @property
    def nbytes(self) -> int:
        return self.matrices.nbytes

    def pieces(self, tensor: Tensor) -> Iterator[Bytes]:
        each, taps = self.matrices, prod(tensor.shape[1:-1])

        def read(start: int, stop: int) -> Bytes:
            return tensor.read(start * taps, stop * taps).reshape(stop - start, each.row_bytes)

        return each.pieces(Tensor((each.matrices, each.n, each.k), each.format, read))


@dataclass(frozen=True)
class Quads:
    """Bytes [n, k], four to a word and the last word padded with zeros, `Interleaved` as floats would be.

    One more byte follows: whether, taken as signed, they all lie within `SMALL`.
    """

    n: int
    k: int
    lanes: int

    def __str__(self) -> str:
        return f"bytes in groups of {self.lanes} rows"

    @property
    def matrices(self) -> Interleaved:
        return Interleaved(self.n, -(-self.k // WORD), WeightFormat.F32, self.lanes)

    @property
    def nbytes(self) -> int:
        return self.matrices.nbytes + 1

    def pieces(self, tensor: Tensor) -> Iterator[Bytes]:
        def read(start: int, stop: int) -> Bytes:
            return np.pad(tensor.read(start, stop), ((0, 0), (0, -self.k % WORD)))

        small = True
        for piece in self.matrices.pieces(Tensor((self.n, self.matrices.k), WeightFormat.F32, read)):
            small &= bool(piece.view(np.int8).min() >= -SMALL and piece.view(np.int8).max() <= SMALL)
            yield piece
        yield np.array([small], np.uint8)
