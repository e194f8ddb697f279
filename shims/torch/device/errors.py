"""The device's errors. Each is also what torch would raise, so code that catches those goes on working."""

import torch

from numerics import ShimsError


class DeviceError(ShimsError, RuntimeError):
    """Something that the device cannot do as asked."""


class Refused(DeviceError, NotImplementedError):
    """An op that the chip cannot run, or that no graph can say."""

    def __init__(self, op: object, why: str) -> None:
        super().__init__(op, why)
        self.op, self.why = op, why

    def __str__(self) -> str:
        return f'{self.op}: {self.why.rstrip(".")}. To run it in torch, pass fallback="cpu" to register_device.'


class OutOfMemory(DeviceError, torch.OutOfMemoryError):
    """The chip's memory is full."""
