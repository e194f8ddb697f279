"""How the lane's quantized activations and packed weights lie in memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from numerics.dtypes import Array, Bytes, DType
from numerics.formats import Fields, WeightFormat
from numerics.quant import QuantFormat
from numerics.tensor import Tensor
from registry.types import TensorType
from shims.planner.arena import aligned
from shims.runtime.layouts import Plain

BLOCK = 32
PAIRED = [0, 2, 1, 3]
"""Two-word codes are stored with these exchanged in each four: a lane's even bytes first, then its odd ones."""


@dataclass(frozen=True)
class Words:
    """One record for each block of 32 values: the codes (i8, or i16 for two words), an f32 scale, their i32 sum."""

    type: TensorType
    format: QuantFormat

    def __str__(self) -> str:
        return f"{self.format} records"

    @property
    def record(self) -> np.dtype[np.void]:
        return np.dtype([("codes", f"i{self.format.words}", BLOCK), ("scale", "f4"), ("sum", "i4")])

    @property
    def nbytes(self) -> int:
        return self._bytes.nbytes

    def extent(self, rows: int) -> int:
        return self._bytes.extent(rows)

    def pack(self, values: Array) -> Bytes:
        blocks = np.asarray(values, np.float64).reshape(*values.shape[:-1], values.shape[-1] // BLOCK, BLOCK)
        records = np.zeros(blocks.shape[:-1], self.record)
        with np.errstate(all="ignore"):
            scale = self.format.scales(blocks)[..., :1] if blocks.size else blocks[..., :1]
            codes = np.rint(np.nan_to_num(self.format.round(blocks) / scale) * self.format.refinement)
            records["scale"] = np.where(np.isfinite(scale), scale, np.nan)[..., 0]
        records["codes"], records["sum"] = codes[..., self._order], codes.sum(-1)
        return self._bytes.pack(records.view(np.uint8))

    def unpack(self, data: Bytes, rows: int) -> Array:
        records = np.ascontiguousarray(self._bytes.unpack(data, rows)).reshape(-1).view(self.record)
        with np.errstate(invalid="ignore"):
            steps = records["scale"].astype(np.float64)[:, None] / self.format.refinement
            return np.asarray(records["codes"][:, self._order] * steps).reshape(self.type.at(rows))

    def pieces(self, tensor: Tensor) -> Iterator[Bytes]:
        yield self.pack(tensor.values())

    @property
    def _bytes(self) -> Plain:
        width = self.type.capacity[-1] // BLOCK * self.record.itemsize
        return Plain.of(TensorType((*self.type.shape[:-1], width), DType.U8))

    @property
    def _order(self) -> Array:
        order = np.arange(BLOCK)
        return order.reshape(-1, 4)[:, PAIRED].ravel() if self.format.words == 2 else order


@dataclass(frozen=True)
class Family:
    """Codes of `bits` bits, less `zero`. A `nested` block's scale is a small integer times that of eight blocks."""

    bits: int
    zero: int
    nested: bool = False


FAMILIES: Mapping[WeightFormat, Family] = {
    WeightFormat.Q8_0: Family(8, 0),
    WeightFormat.Q5_0: Family(5, 16),
    WeightFormat.Q4_0: Family(4, 8),
    WeightFormat.Q4_K: Family(4, 0, nested=True),
    WeightFormat.Q6_K: Family(6, 32, nested=True),
}


@dataclass(frozen=True)
class Interleaved:
    """A weight matrix [n, k] in groups of `lanes` rows, a row to a lane, so that a product needs no sum across lanes.

    Rows are padded with zeros to a multiple of 32. Floats lie as [group, k, lane], in their stored type. Blocks
    lie as [group, block], and nothing is lost. A *unit* is four bytes for each lane; a *quad* is four codes of
    a row. A block is:

    - half a unit of scales: an f16 for each lane or, if nested, two planes of i8 (Q4_K: the scale and the
      floor; Q6_K: the scales of its two halves);
    - for 8 bits, a unit for each quad; otherwise unit u has quad 2u in its low nibbles and 2u + 1 in its high;
    - for 5 bits, a unit with bit j of each byte for quad j; for 6 bits, two units, with two bits for each quad.

    Before each eight nested blocks comes a unit with their two f16 factors, each as a plane.
    """

    n: int
    k: int
    format: WeightFormat
    lanes: int

    def __str__(self) -> str:
        return f"{self.format} in groups of {self.lanes} rows"

    @property
    def dtype(self) -> DType:
        """What a kernel's pointer to it points to."""
        return DType.U8 if self.format.quantized else DType(self.format)

    @property
    def row_bytes(self) -> int:
        if family := FAMILIES.get(self.format):
            return self.k // BLOCK * (2 + 4 * family.bits) + family.nested * (self.k // (8 * BLOCK) * 4)
        return self.format.nbytes(self.k)

    @property
    def nbytes(self) -> int:
        return aligned(self.n, BLOCK) * self.row_bytes

    def pieces(self, tensor: Tensor) -> Iterator[Bytes]:
        for start, stop in tensor.pieces(BLOCK) if self.nbytes else ():
            stored = tensor.read(start, stop)
            if len(stored) % BLOCK:
                stored = np.pad(stored, ((0, -len(stored) % BLOCK), (0, 0)))
            if self.format.quantized:
                yield self._blocks(self.format.fields(stored), len(stored)).reshape(-1)
            else:
                yield self._across_lanes(stored, len(stored), 1, self.dtype.itemsize).reshape(-1)

    def _blocks(self, fields: Fields, rows: int) -> Bytes:
        family, blocks = FAMILIES[self.format], self.k // BLOCK
        if fields.sub_scale is None:
            scales = self._across_lanes(fields.scale, rows, blocks, 2)
        else:
            pairs = fields.sub_scale if fields.sub_floor is None else np.stack([fields.sub_scale, fields.sub_floor], -1)
            scales = self._across_lanes(pairs, rows, blocks, 1)
        quads = np.ascontiguousarray(fields.codes).view(np.uint32).reshape(-1, 8)
        packed = np.concatenate([scales, self._across_lanes(_units(quads, family.bits), rows, blocks, 4)], axis=2)
        if not family.nested:
            return packed
        factors = np.hstack([fields.scale, np.zeros_like(fields.scale) if fields.floor is None else fields.floor])
        eights = packed.reshape(len(packed), blocks // 8, -1)
        return np.concatenate([self._across_lanes(factors, rows, blocks // 8, 2), eights], axis=2)

    def _across_lanes(self, data: Array, rows: int, blocks: int, run: int) -> Bytes:
        """Bytes [group, block, ...], in which the lanes take turns, `run` bytes at a time."""
        items = np.ascontiguousarray(data).view(f"u{run}").reshape(rows // self.lanes, self.lanes, blocks, -1)
        turned = np.ascontiguousarray(items.transpose(0, 2, 3, 1))
        return turned.reshape(*turned.shape[:2], prod(turned.shape[2:])).view(np.uint8)


def _units(quads: Array, bits: int) -> Array:
    """[blocks, 8] quads, a code to a byte, as [blocks, bits] units."""
    if bits == 8:
        return quads
    nibbles = quads & 0x0F0F0F0F
    units = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    if extra := bits - 4:
        tops = ((quads ^ nibbles) >> 4).reshape(-1, extra, 8 // extra) << np.arange(0, 8, extra, dtype=np.uint32)
        units = np.hstack([units, np.bitwise_or.reduce(tops, axis=2)])
    return np.asarray(units)
