"""The cube: a model of an Ascend-style NPU. Like a chip from outside, it uses only the public names of `shims`."""

from shims.chips.cube.knobs import CubeKnobs
from shims.chips.cube.shim import CubeShim

__all__ = ["CubeKnobs", "CubeShim"]
