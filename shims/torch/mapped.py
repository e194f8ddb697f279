"""Weights that still lie in their checkpoint's mapping, as `from_pretrained` leaves them, move to torch's memory.

Only there can they be sealed. The mapping is private, so nothing but the tensor itself could have written to them.
"""

import ctypes
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from shims.torch.tensors import address_of

_MAPS = Path("/proc/self/maps")
_PRIVATE_FILE = re.compile(rb"^(\w+)-(\w+) rw-p 0+ \S+ [1-9]", re.MULTILINE)
_CHECKPOINT = re.compile(rb"PK\x03\x04|.{8}\{", re.DOTALL)
"""How the files of `torch.save` and of safetensors begin. Any other mapping may be NumPy's, which could still write."""


def adopt(weights: Sequence[torch.Tensor]) -> None:
    """Where the system does not list its mappings, they all stay."""
    candidates = [weight for weight in weights if _is_alone_in_foreign_memory(weight)]
    files = _private_files() if candidates and _MAPS.exists() else []
    for weight in candidates:
        if any(address_of(weight) in file and _CHECKPOINT.match(ctypes.string_at(file.start, 9)) for file in files):
            storage: Any = weight.untyped_storage()
            storage.mapping = storage.clone()
            storage._swap_data_ptr_(storage.mapping)  # which stays mapped, since another thread may be reading it


def _is_alone_in_foreign_memory(weight: torch.Tensor) -> bool:
    """A second tensor of the storage might be the base of an array, which would not follow."""
    storage = weight.untyped_storage()
    return weight.is_cpu and not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) == 2


def _private_files() -> list[range]:
    return [range(int(start, 16), int(stop, 16)) for start, stop in _PRIVATE_FILE.findall(_MAPS.read_bytes())]
