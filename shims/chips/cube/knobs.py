"""The cube's settings."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from shims import usable_cores

KIB = 1024


class CubeKnobs(BaseModel):
    """The cube's operand type and limits. The least that a buffer may be is one fractal."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    products: Literal["f16", "int8"] = Field(default="f16", description="f16 into f32, or int8 into int32")
    accumulator_bits: int = Field(default=32, ge=16, le=32, description="the width of an integer sum")
    left_bytes: int = Field(default=64 * KIB, ge=512, description="the cube unit's buffer for activations")
    right_bytes: int = Field(default=64 * KIB, ge=512, description="the cube unit's buffer for weights")
    sum_bytes: int = Field(default=128 * KIB, ge=KIB, description="the cube unit's buffer for sums")
    vector_bytes: int = Field(default=192 * KIB, ge=KIB, description="the vector unit's buffer")
    table_bytes: int = Field(default=16 * KIB * KIB, ge=0, description="the largest table that a gather can address")
    head_alignment: int = Field(default=16, ge=1, description="heads on the cube unit are a multiple of this wide")
    least_side: int = Field(default=2, ge=1, description="the least k and n of a product")
    int64: bool = Field(default=False, description="whether the vector unit has 64-bit integers")
    threads: int = Field(default_factory=usable_cores, ge=1, le=1024, description="host threads that play the chip")
