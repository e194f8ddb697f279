"""`torch.lane`: what `torch.cuda` is to a GPU."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import TypeAlias

import torch

from shims.torch.device.session import Session

Which: TypeAlias = torch.device | str | int | None


@dataclass(frozen=True)
class Fallback:
    """An op that ran in torch, how often, and why the chip did not run it."""

    op: str
    count: int
    reason: str

    def __str__(self) -> str:
        return f"{self.op} ({self.count:,} times): {self.reason}"


class DeviceModule(ModuleType):
    """There is one device, and each op has finished when its call returns."""

    _initialized = True  # or `checkpoint` would not keep the state of the generator

    def __init__(self, session: Session) -> None:
        super().__init__(f"torch.{session.name}", self.__doc__)
        self._session = session

    def report(self) -> list[Fallback]:
        """The ops that fell back to the CPU, the most frequent first."""
        return [Fallback(op, count, why) for (op, why), count in self._session.fallbacks.most_common()]

    def reset_report(self) -> None:
        self._session.fallbacks.clear()

    def plan_stats(self) -> dict[str, int]:
        """How many plans were made, and how many signatures are cached now."""
        return {"made": self._session.planned, "cached": len(self._session.plans)}

    def memory_allocated(self, device: Which = None) -> int:
        """Bytes in the blocks that tensors hold."""
        return self._session.memory.allocated

    def max_memory_allocated(self, device: Which = None) -> int:
        return self._session.memory.peak

    def memory_reserved(self, device: Which = None) -> int:
        """Those, and the idle blocks that are kept for reuse."""
        return self._session.memory.reserved

    def memory_stats(self, device: Which = None) -> dict[str, int]:
        """Under the names that `torch.cuda.memory_stats` uses."""
        return {
            "allocated_bytes.all.current": self.memory_allocated(),
            "allocated_bytes.all.peak": self.max_memory_allocated(),
            "reserved_bytes.all.current": self.memory_reserved(),
            "allocation.all.allocated": self._session.memory.allocations,
        }

    def reset_peak_memory_stats(self, device: Which = None) -> None:
        self._session.memory.reset_peak()

    def empty_cache(self) -> None:
        self._session.memory.trim()

    def manual_seed(self, seed: int) -> None:
        self._session.generator.manual_seed(int(seed))

    manual_seed_all = manual_seed

    def initial_seed(self) -> int:
        return self._session.generator.initial_seed()

    def get_rng_state(self, device: Which = None) -> torch.Tensor:
        return self._session.generator.get_state()

    def set_rng_state(self, new_state: torch.Tensor, device: Which = None) -> None:
        self._session.generator.set_state(new_state.cpu())

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        """None: the chip's contract says how it rounds, so autocast warns and stays off."""
        return []

    def get_device_name(self, device: Which = None) -> str:
        return self._session.context.chip.name

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def set_device(self, device: Which) -> None:
        self._session.storages.check(device)

    def device(self, device: Which) -> AbstractContextManager[None]:
        self.set_device(device)
        return nullcontext()

    def synchronize(self, device: Which = None) -> None:
        self.set_device(device)

    def _is_in_bad_fork(self) -> bool:
        return False
