"""GGUF's NVFP4 matrices, whose scale for the tensor is a tensor of its own, as rows of our format."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from numerics import Array, Bytes, DType, Tensor, WeightFormat
from numerics.scaled_weights import nvfp4_stored
from shims.checkpoints.files import Source
from shims.checkpoints.gguf.metadata import Metadata

BLOCK, BLOCK_BYTES, SCALES = 64, 36, 4
"""A block is four e4m3 scales, then eight bytes of codes for each, with the first eight codes in the low nibbles."""
_NAN = 0x7F
"""As a scale, llama.cpp reads it as zero."""


@dataclass(frozen=True)
class _Stored:
    """The identity of such a tensor, from which it can be made again with its scale."""

    blocks: Tensor
    scale: Tensor | None = None

    def tensor(self) -> Tensor:
        *leading, row_bytes = self.blocks.shape
        shape = (*leading, row_bytes // BLOCK_BYTES * BLOCK)
        return Tensor(shape, WeightFormat.NVFP4, self._read, self, bits=8 * BLOCK_BYTES / BLOCK)

    def _read(self, start: int, stop: int) -> Bytes:
        blocks = self.blocks.read(start, stop).reshape(-1, BLOCK_BYTES)
        if not blocks.size:
            return np.empty((stop - start, self.tensor().row_bytes), np.uint8)
        by_matrix = np.ones(1) if self.scale is None else self.scale.values().ravel()
        by_row = by_matrix[np.arange(start, stop) * len(by_matrix) // self.blocks.rows]
        scales, runs = blocks[:, :SCALES] & 0x7F, blocks[:, SCALES:].reshape(stop - start, -1, 8)
        codes: Array = np.concatenate([runs & 15, runs >> 4], axis=2).reshape(stop - start, -1)
        return nvfp4_stored(by_row, np.where(scales == _NAN, 0, scales), codes)


def unscaled(source: Source, name: str, shape: tuple[int, ...], offset: int) -> Tensor:
    """The tensor stored at `offset`, with 1 as its scale."""
    if not shape or shape[-1] % BLOCK:
        raise source.error(f"tensor {name!r} has the shape {shape}, but nvfp4 blocks hold {BLOCK}")
    return _Stored(source.tensor(name, (*shape[:-1], shape[-1] // BLOCK * BLOCK_BYTES), DType.U8, offset)).tensor()


def with_scales(metadata: Metadata, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each matrix takes in its `.scale`. Its `.input_scale` is for activations, whose format the chip chooses."""
    tensors = dict(stored)
    for name, tensor in stored.items():
        if isinstance(tensor.identity, _Stored):
            module = name.removesuffix(".weight")
            tensors.pop(f"{module}.input_scale", None)
            if scale := tensors.pop(f"{module}.scale", None):
                if scale.shape not in ((), (1,), tensor.shape[:-2]) or not scale.dtype.is_float:
                    raise metadata.error(f"tensor '{module}.scale' is not one float for each matrix of {name!r}")
                tensors[name] = _Stored(tensor.identity.blocks, scale).tensor()
    return tensors
