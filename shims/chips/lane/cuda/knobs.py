"""The CUDA lane's settings."""

from typing import Literal

from pydantic import Field

from shims.chips.lane.knobs import LaneKnobs


class CudaKnobs(LaneKnobs):
    """The lane on an NVIDIA GPU. Planning needs neither the GPU nor the `cuda` extra."""

    chip: Literal["rtx3060", "rtx4090", "a100", "h100", "detect"] = Field(
        default="rtx3060", description="the profile to plan for, or that of the GPU that is present"
    )
    simulate: bool = Field(default=False, description="run the same kernels on the CPU, slowly")
