"""The lane: the shipped chip."""

from shims.chips.lane.knobs import CudaKnobs, Knobs, Q8MatKind
from shims.chips.lane.shapes import GemvForm, Latent
from shims.chips.lane.shim import LaneShim

__all__ = ["CudaKnobs", "GemvForm", "Knobs", "LaneShim", "Latent", "Q8MatKind"]
