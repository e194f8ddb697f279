"""What the commands write: versioned JSON, and files that appear whole or not at all."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, ConfigDict

from numerics.errors import ShimsError


class Record(BaseModel):
    """A part of a report."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")


class Report(Record):
    """A whole JSON document. Its version rises when a field goes or changes its meaning."""

    version: int = 1

    def to_json(self) -> str:
        """In ASCII, so that it survives any encoding."""
        return json.dumps(json.loads(self.model_dump_json()), indent=2)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it has been written in full."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ShimsError(f"cannot write {path}: it is not a regular file")
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            yield file
        draft.replace(target)
    except OSError as error:
        raise ShimsError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            draft.unlink()
