"""Tensors over the chip's memory: making them, resizing them, and moving their values to and from the host."""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from numerics import Bytes
from shims.torch.device import private
from shims.torch.device.errors import DeviceError
from shims.torch.device.memory import Lease, Memory
from shims.torch.tensors import as_array


class Storages:
    """Transfers are arranged on the host, so they need no kernel and take every dtype."""

    def __init__(self, memory: Memory, name: str) -> None:
        self.memory, self._name = memory, name

    @cached_property
    def device(self) -> torch.device:
        return torch.device(self._name, 0)

    def check(self, device: torch.device | str | int | None) -> None:
        index = device if isinstance(device, int | None) else torch.device(device).index
        if index not in (None, -1, 0):
            raise DeviceError(f"there is no {self._name}:{index}: the only one is {self.device}")

    def storage(self, nbytes: int) -> UntypedStorage:
        return self.over(self.memory.lease(nbytes), nbytes)

    def over(self, lease: Lease, nbytes: int) -> UntypedStorage:
        storage: Any = private.storage_at(lease.address, self.device, nbytes)
        storage.lease = lease  # torch keeps a storage's attributes for as long as any tensor uses it
        return storage  # type: ignore[no-any-return]

    def empty(self, size: Sequence[int], *, memory_format: torch.memory_format | None = None, **options: Any) -> Tensor:
        if memory_format in (None, torch.contiguous_format):
            return self.empty_strided(size, (), **options)
        return self.empty_strided(size, _strides(size, memory_format), **options)

    def empty_strided(
        self,
        size: Sequence[int],
        stride: Sequence[int],
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        layout: object = None,
        pin_memory: object = None,
    ) -> Tensor:
        self.check(device)
        dtype = dtype or torch.get_default_dtype()
        return private.tensor_over(self.storage(span(size, stride) * dtype.itemsize), dtype, size, stride)

    def point(
        self, x: Tensor, storage: UntypedStorage, offset: int, size: Sequence[int], stride: Sequence[int] = ()
    ) -> Tensor:
        """As on the CPU, a storage that is too small grows."""
        if storage.device != self.device:
            raise DeviceError(f"a tensor on {self.device} cannot take a storage on {storage.device}")
        length = span(size, stride)
        if length and (nbytes := (offset + length) * x.itemsize) > storage.nbytes():
            self.grow(storage, nbytes)
        private.point(x, storage, offset, size, stride)
        return x

    def resize(self, x: Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None) -> Tensor:
        if memory_format is None and tuple(size) == x.shape:
            return x
        return self.point(x, x.untyped_storage(), int(x.storage_offset()), size, _strides(size, memory_format))

    def grow(self, storage: Any, nbytes: int) -> None:
        larger: Any = self.storage(nbytes)
        if storage.nbytes():
            self.memory.upload(larger.data_ptr(), self.memory.download(storage.data_ptr(), storage.nbytes()))
        private.repoint(storage, larger)
        storage.lease = larger.lease

    def to_host(self, x: Tensor) -> Tensor:
        """A copy with the same strides."""
        if not x.numel():
            return torch.empty(x.shape, dtype=x.dtype, device="cpu")
        data = self.memory.download(x.data_ptr(), span(x.shape, x.stride()) * x.itemsize)
        return _flagged(_viewed(data, x), x)

    def write(self, x: Tensor, values: Tensor) -> None:
        """`values` are on the host. Whatever lies between the elements of `x` stays."""
        if not x.numel():
            return
        length = span(x.shape, x.stride())
        with self.memory.context.lock:  # another thread may be writing what lies between
            if is_flagged(x):
                image = _flagged(self.to_host(x).copy_(values), x)
            elif x.is_contiguous() and (values.dtype, values.shape, values.is_contiguous()) == (x.dtype, x.shape, True):
                image = values.detach().resolve_conj().resolve_neg()
            elif length == x.numel():
                image = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu").copy_(values)
            else:
                image = self.to_host(x).copy_(values)
            self.memory.upload(x.data_ptr(), as_array(image.as_strided((length,), (1,)).view(torch.uint8)))

    def from_host(self, values: Tensor) -> Tensor:
        x = self.empty_strided(values.shape, (), dtype=values.dtype)
        self.write(x, values)
        return x


def span(size: Sequence[int], stride: Sequence[int]) -> int:
    """Elements from the first to the last. No strides stand for contiguous ones."""
    if min((*size, *stride), default=0) < 0:
        raise DeviceError(f"a tensor cannot have the sizes {list(size)} and the strides {list(stride)}")
    if not stride or 0 in size:
        return prod(size)
    return 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))


def is_flagged(x: Tensor) -> bool:
    """Whether it stands for the conjugates or the negatives of what its memory holds."""
    return x.is_conj() or x.is_neg()


def _flagged(x: Tensor, like: Tensor) -> Tensor:
    """A view with each flag toggled that `like` has."""
    x = x.conj() if like.is_conj() else x
    return x._neg_view() if like.is_neg() else x


def _strides(size: Sequence[int], format: torch.memory_format | None) -> Sequence[int]:
    return torch.empty(size, memory_format=format, device="meta").stride()


def _viewed(data: Bytes, like: Tensor) -> Tensor:
    aligned = data if data.flags.writeable and data.ctypes.data % like.itemsize == 0 else data.copy()
    return torch.from_numpy(aligned).view(like.dtype).as_strided(like.shape, like.stride())
