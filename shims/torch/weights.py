"""Noticing, at next to no cost a call, that a weight is no longer what was packed.

Torch counts in-place updates, but not those made through `.data`. So a weight's storage is also *sealed*: marked
copy-on-write with no second owner, which copies nothing, and which torch undoes at the first access that could write.
A broken seal may be a false alarm, and a digest decides. Memory that torch does not own (a mapped checkpoint) cannot
be sealed, and NumPy writes past a seal. There each call compares a sample that crosses every row and every column.
"""

import hashlib
import weakref
from contextlib import suppress

import numpy as np
import torch

from numerics.dtypes import Array
from shims.torch.tensors import address_of, peek

_is_sealed = torch._C._is_cow_tensor  # type: ignore[attr-defined]
WHOLE = 4096
"""A weight of up to this many elements is its own sample."""


class _Storage:
    """Counts its seals, so that one watch does not hide a write from another by sealing it again."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage, self.seals = storage, 0


_storages: weakref.WeakValueDictionary[int, _Storage] = weakref.WeakValueDictionary()


class Watch:
    """What a tensor held when the watch began. It does not keep the tensor alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._digest = _digest(tensor)
        self._arm(tensor)

    def changed(self, tensor: torch.Tensor) -> bool:
        if self._mark(tensor) == self._marked:
            return False
        if _digest(tensor) != self._digest:
            return True
        self._arm(tensor)
        return False

    def _arm(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self._storage = _storages.setdefault(storage._cdata, _Storage(storage))
        if not _is_sealed(tensor) and not storage.is_shared():
            with suppress(RuntimeError):
                tensor.detach()._lazy_clone()
                self._storage.seals += 1
        self._counted = not tensor.is_inference()
        self._sampled = None if _is_sealed(tensor) and storage.resizable() else _sampled(tensor)
        self._marked = self._mark(tensor)

    def _mark(self, tensor: torch.Tensor) -> object:
        address, sample = address_of(tensor), None
        if self._sampled and address == self._sampled[0]:
            _, elements, places = self._sampled
            sample = (elements if places is None else elements.take(places)).tobytes()
        version = self._counted and not tensor.is_inference() and tensor._version
        return address, tensor.shape, version, _is_sealed(tensor), self._storage.seals, sample


def _sampled(tensor: torch.Tensor) -> tuple[int, Array, Array | None]:
    """Its address, its memory, and the places to look at: a diagonal that wraps around the shorter side."""
    data = tensor.detach()
    if data.numel() <= WHOLE:
        return address_of(data), peek(data), None
    sizes, strides = data.shape, data.stride()
    rows = sizes[0] if len(sizes) > 2 and sizes[0] > 1 else sizes[:-1].numel()
    width = data.numel() // rows
    steps = np.arange(max(rows, width))
    places = np.dot(strides, np.unravel_index(steps % rows * width + steps % width, sizes))
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return address_of(data), peek(data.as_strided((span,), (1,))), np.sort(places)


def _digest(tensor: torch.Tensor) -> object:
    data = np.ascontiguousarray(peek(tensor)).reshape(-1).view(np.uint8)
    return tensor.shape, hashlib.sha256(data.data).digest()
