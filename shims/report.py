"""What the commands write: versioned JSON."""

import json

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A part of a report."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")


class Report(Record):
    """A whole JSON document. Its version rises when a field goes or changes its meaning."""

    version: int = 1

    def to_json(self) -> str:
        """In ASCII, so that it survives any encoding."""
        return json.dumps(json.loads(self.model_dump_json()), indent=2)
