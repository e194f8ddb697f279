"""What `--knob` can set."""

from pydantic import BaseModel, ConfigDict, Field


class SimulatorKnobs(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    capacity: int = Field(default=2 << 30, gt=0, lt=1 << 62, description="Bytes of device memory.")
    timeout: float = Field(default=600, gt=0, le=1e6, description="Seconds after which a silent simulator is ended.")
