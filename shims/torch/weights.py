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
        self._address, self._digest = address_of(tensor), _digest(tensor)
        self._arm(tensor)

    def changed(self, tensor: torch.Tensor) -> bool:
        if address_of(tensor) != self._address:
            return True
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
        self._samples = [] if _is_sealed(tensor) and storage.resizable() else _samples(peek(tensor.detach()))
        self._marked = self._mark(tensor)

    def _mark(self, tensor: torch.Tensor) -> object:
        version = None if tensor.is_inference() else tensor._version
        return tensor.shape, version, _is_sealed(tensor), self._storage.seals, [x.tobytes() for x in self._samples]


def _samples(bits: Array) -> list[Array]:
    """A line along each axis, through the middle. Whatever changes a whole row, column or filter crosses one."""
    if bits.size <= WHOLE:
        return [bits]
    middle = [size // 2 for size in bits.shape]
    return [bits[*middle[:axis], :, *middle[axis + 1 :]] for axis, size in enumerate(bits.shape) if size > 1]


def _digest(tensor: torch.Tensor) -> object:
    data = np.ascontiguousarray(peek(tensor)).reshape(-1).view(np.uint8)
    return tensor.shape, hashlib.sha256(data.data).digest()
