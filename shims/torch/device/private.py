"""The parts of torch that are not its public interface, and the releases with which they are known to work."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

from shims.torch.device.errors import DeviceError

OLDEST, NEWEST = (2, 13), (2, 14)
KEY, AUTOGRAD_KEY = "PrivateUse1", "AutogradPrivateUse1"

_C: Any = torch._C
_CPU = _C.DispatchKeySet(_C.DispatchKey.CPU)


def check_torch() -> None:
    if not OLDEST <= tuple(map(int, torch.__version__.split(".")[:2])) <= NEWEST:
        known = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        raise DeviceError(f"the device uses private parts of torch {known}, but this is torch {torch.__version__}")
    if (taken := _C._get_privateuse1_backend_name()) != "privateuseone":
        raise DeviceError(f"torch has room for one added device in a process, and {taken!r} has it")


def set_up(name: str, module: object, device_type: property) -> object:
    """Name the dispatch key, and give it hooks, a module and a guard. The guard must be kept alive."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    guard = type("Guard", (_C._acc.DeviceGuard,), {"type_": device_type})()
    accelerator = _C._accelerator_getAccelerator()
    _setup_privateuseone_for_python_backend(name, module, device_guard=guard)
    _C._accelerator_getAccelerator = lambda: accelerator  # or CPU code would pin memory and fork seeds through us
    return guard


def as_on_cpu(op: OpOverload) -> Callable[..., Any]:
    """The CPU's kernel, for ops that change only sizes and strides, or that are made of other ops."""
    return partial(op._handle.redispatch_boxed, _CPU)


def composite(op: OpOverload) -> Callable[..., Any]:
    """Torch's own definition of an op by other ops, which autograd sees through."""
    return partial(op._op_dk, _C.DispatchKey.CompositeImplicitAutograd)


def is_composite(op: OpOverload) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op._name, "CompositeImplicitAutograd"))


def is_dispatched(op: OpOverload) -> bool:
    """Some overloads, such as the sum of two integers, exist only for TorchScript."""
    return bool(_C._dispatch_has_kernel(op._name))


def is_bare(keys: Any) -> bool:
    """Whether nothing, such as a mode or a tensor subclass, waits between autograd and the device."""
    return bool((keys & _C._after_autograd_keyset).highestPriorityTypeId() == _C.DispatchKey.PrivateUse1)


def library(namespace: str) -> Any:
    """Its kernels last for as long as it does."""
    return torch.library.Library(namespace, "IMPL")  # type: ignore[no-untyped-call]


def storage_at(address: int, device: torch.device, nbytes: int) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = _C._construct_storage_from_data_pointer(address, device, nbytes)
    return storage


def repoint(storage: Any, other: torch.UntypedStorage) -> None:
    """Give a storage the memory of another, so that all its views follow. Only an empty one may change size."""
    storage._swap_data_ptr_(storage_at(0, storage.device, 0))
    storage._swap_data_ptr_(other)


point = as_on_cpu(torch.ops.aten.set_.source_Storage_storage_offset)
"""point(tensor, storage, offset, shape, strides)"""


def tensor_over(
    storage: torch.UntypedStorage, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    """With no strides it is contiguous."""
    tensor: torch.Tensor = _C._acc.create_empty_tensor((0,), dtype)
    point(tensor, storage, 0, shape, strides)
    return tensor
