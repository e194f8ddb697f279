"""Where torch takes a C++ back end for granted. Each patch replaces one Python name, and leaves other devices alone."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage, _tensor_str
from torch.utils import backend_registration

from shims.torch.device.errors import DeviceError
from shims.torch.device.guard import Engine
from shims.torch.device.storage import Storages


def patch(storages: Storages) -> None:
    _patch_storages(storages)
    _patch_printing(storages)
    torch.autograd.Variable._execution_engine = Engine()
    # Under the device's own name, attention layers would take it for a GPU, and call fused kernels that only GPUs have.
    backend_registration._privateuse1_backend_name = "privateuseone"


def _patch_storages(storages: Storages) -> None:
    """Torch would call the device's C++ allocator, which is a null pointer."""
    kind: Any = UntypedStorage
    construct, new, resize = kind.__new__, kind.new, kind.resize_

    def is_ours(device: Any) -> bool:
        return device is not None and torch.device(device).type == storages.device.type

    def constructed(cls: type, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(kwargs.get("device")):
            return construct(cls, *args, **kwargs)
        storages.check(kwargs.pop("device"))
        if len(args) == 1 and isinstance(args[0], int) and args[0] >= 0 and not kwargs:
            return storages.storage(args[0])
        values = construct(cls, *args, **kwargs)
        return storages.storage(values.nbytes()).copy_(values)

    def resized(storage: Any, nbytes: int) -> Any:
        if not is_ours(storage.device):
            return resize(storage, nbytes)
        if nbytes < storage.nbytes():
            raise DeviceError(f"a storage on {storage.device} cannot shrink, since tensors may still reach its end")
        storages.grow(storage, nbytes)
        return storage

    kind.__new__, kind.resize_ = staticmethod(constructed), resized
    kind.new = lambda storage: storages.storage(0) if is_ours(storage.device) else new(storage)


def _patch_printing(storages: Storages) -> None:
    """Torch would work out the widths of columns on the device, in float64."""
    printer: Any = _tensor_str
    text = printer._tensor_str

    def from_host(x: Tensor, indent: int) -> Any:
        return text(x.detach().cpu() if x.device == storages.device else x, indent)

    printer._tensor_str = from_host
