"""GPT-2's safetensors files, brought into line with the others."""

import re
from collections.abc import Mapping
from functools import cache

import numpy as np

from numerics import Array, Bytes, Tensor

_MASK = re.compile(r"h\.[0-9]+\.attn\.(masked_)?bias")
_MATMUL_WEIGHT = re.compile(r"h\.[0-9]+\.\w+\.c_\w+\.weight")


def regular(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Names lose the `transformer.` that only some files have, causal masks go, and matrices become [out, in]."""
    tensors = {}
    for theirs, tensor in stored.items():
        name = theirs if (short := theirs.removeprefix("transformer.")) in stored else short
        if not _MASK.fullmatch(name):
            is_matrix = _MATMUL_WEIGHT.fullmatch(name) and len(tensor.shape) == 2 and tensor.nbytes
            tensors[name] = _transposed(tensor) if is_matrix else tensor
    return tensors


def _transposed(matrix: Tensor) -> Tensor:
    """Each piece needs all the stored rows, so they are held until the last piece has been read."""

    @cache
    def whole() -> Array:
        return np.ascontiguousarray(matrix.read(0, matrix.rows)).view(f"u{matrix.row_bytes // matrix.width}")

    def read(start: int, stop: int) -> Bytes:
        rows = np.ascontiguousarray(whole()[:, start:stop].T)
        if stop == matrix.width:
            whole.cache_clear()
        return rows.view(np.uint8)

    return Tensor(matrix.shape[::-1], matrix.format, read, (matrix, "transposed"))
