"""Noticing, at next to no cost a call, that a weight is no longer what was packed.

Torch counts in-place updates, but not those made through `.data`. So a weight's storage is also *sealed*: marked
copy-on-write with no second owner, which copies nothing, and which torch undoes at the first access that could write.
A broken seal may be a false alarm, and a digest decides. Memory that torch does not own cannot be sealed, and NumPy
writes past a seal. There each call compares a sample that crosses every row and every column.
"""

import hashlib
import weakref
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

import numpy as np
import torch

from numerics import Array
from numerics.locks import fork_safe_lock
from shims.torch.tensors import address_of, peek

_is_sealed = torch._C._is_cow_tensor  # type: ignore[attr-defined]
WHOLE = 4096
"""A weight of up to this many elements is its own sample."""

_watches: weakref.WeakSet["Watch"] = weakref.WeakSet()
_sealing = fork_safe_lock()


class Watch:
    """What some tensors held when the watch began. It keeps their memory alive, but not them."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._data = [tensor.detach() for tensor in tensors]
        self._addresses = list(map(address_of, tensors))
        self._digests = list(map(_digest, tensors))
        self._storages = [tensor.untyped_storage()._cdata for tensor in tensors]
        self._counted = [place for place, tensor in enumerate(tensors) if not tensor.is_inference()]
        self._doubted: set[int] = set()
        self._arm(tensors)

    def changed(self, tensors: Sequence[torch.Tensor]) -> set[int]:
        """The places of some that differ now. Unless there are none, the watch is of no further use."""
        if (addresses := list(map(address_of, tensors))) != self._addresses:  # and samples may lie in freed memory
            return set(_differing(range(len(tensors)), addresses, self._addresses))
        if (marks := self._marks(tensors)) == self._marked and not self._doubted:
            return set()
        owners = range(len(tensors)), self._counted, self._sampled
        suspects = self._doubted.union(*map(_differing, owners, marks, self._marked))
        if not (changed := {place for place in suspects if _digest(tensors[place]) != self._digests[place]}):
            self._arm(tensors)
        return changed

    def _arm(self, tensors: Sequence[torch.Tensor]) -> None:
        with _sealing:
            sealed = {storage for storage, tensor in zip(self._storages, tensors, strict=True) if _seal(tensor)}
            for other in _watches:  # a new seal would hide from it whatever broke the old one
                other._doubted |= {place for place, storage in enumerate(other._storages) if storage in sealed}
            self._doubted = set()
            _watches.add(self)
        samples = [(place, sample) for place, data in enumerate(self._data) for sample in _samples(data)]
        self._sampled, self._samples = [place for place, _ in samples], [sample for _, sample in samples]
        self._marked = self._marks(tensors)

    def _marks(self, tensors: Sequence[torch.Tensor]) -> tuple[list[object], ...]:
        """A model has hundreds of weights, and the caches are cold, so no Python runs for each."""
        return (
            list(map(_is_sealed, tensors)),
            list(map(attrgetter("_version"), map(tensors.__getitem__, self._counted))),
            list(map(np.ndarray.tobytes, self._samples)),
        )


def _differing(places: Sequence[int], now: Sequence[object], then: Sequence[object]) -> list[int]:
    return [place for place, new, old in zip(places, now, then, strict=True) if new != old]


def _seal(tensor: torch.Tensor) -> bool:
    """Whether it was open, and is sealed now."""
    if not _is_sealed(tensor) and not tensor.is_shared():  # type: ignore[no-untyped-call]
        with suppress(RuntimeError):
            tensor.detach()._lazy_clone()
            return True
    return False


def _samples(tensor: torch.Tensor) -> list[Array]:
    """A line along each axis, through the middle. Whatever changes a whole row, column or filter crosses one."""
    if _is_sealed(tensor) and tensor.untyped_storage().resizable():  # it is not, once NumPy has seen it
        return []
    if (bits := peek(tensor)).size <= WHOLE:
        return [bits]
    middle = [size // 2 for size in bits.shape]
    return [bits[*middle[:axis], :, *middle[axis + 1 :]] for axis, size in enumerate(bits.shape) if size > 1]


def _digest(tensor: torch.Tensor) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(peek(tensor)).reshape(-1).view(np.uint8).data).digest()
