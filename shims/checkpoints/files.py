"""Reading files that may be damaged, or may change while we hold them."""

import json
import os
import re
import stat
import weakref
from math import prod
from pathlib import Path

import numpy as np

from numerics import Bytes, DType, ShimsError, Tensor, WeightFormat
from numerics.files import MAX_VALUES
from shims.checkpoints.errors import CheckpointError, reading
from shims.decoding import decoded

MAX_TEXT_BYTES = 256 << 20

_LFS_POINTER = b"version https://git-lfs"
_PART = re.compile(r"(?P<stem>.*)-[0-9]{5}-of-(?P<count>[0-9]{5})(?P<suffix>\.\w+)")


class Source:
    """An open file, read by position from any thread, and closed when the last tensor in it is dropped.

    It is not mapped: mapped pages count as the process's memory, and kill it if the file shrinks.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not hang us
            weakref.finalize(self, os.close, self._descriptor)
            status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise self.error("not a regular file")
        self.size = status.st_size
        self._real_path, self._written = os.path.realpath(path), status.st_mtime_ns
        if self.head(len(_LFS_POINTER)) == _LFS_POINTER:
            raise self.error("this is a Git LFS pointer, not the file it stands for. Run `git lfs pull`.")

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {cause}")

    def require(self, end: int, what: str) -> None:
        if not self.size:
            raise self.error("the file is empty")
        if end > self.size:
            raise self.error(f"truncated or damaged: {what} runs to byte {end:,}, but the file has {self.size:,}")

    def head(self, count: int) -> bytes:
        """The first bytes: fewer than `count` if the file is shorter."""
        return self.read(0, min(count, self.size)).tobytes()

    def read(self, offset: int, count: int) -> Bytes:
        out = np.empty(count, np.uint8)
        rest = out.data
        with reading(self.path):
            while rest and (done := os.preadv(self._descriptor, [rest[: 1 << 30]], offset)):
                rest, offset = rest[done:], offset + done
            status = os.fstat(self._descriptor)
        if rest or (status.st_size, status.st_mtime_ns) != (self.size, self._written):
            raise self.error("the file has changed since it was opened")
        return out

    def tensor(self, name: str, shape: tuple[int, ...], format: WeightFormat | DType, offset: int) -> Tensor:
        """A handle on the tensor stored at `offset`, once it is known to lie inside the file."""
        if prod(max(size, 1) for size in shape) > MAX_VALUES:
            raise self.error(f"tensor {name!r} has the impossible shape {shape}")

        def read(start: int, stop: int) -> Bytes:
            return self.read(offset + start * row_bytes, (stop - start) * row_bytes).reshape(stop - start, row_bytes)

        tensor = Tensor(shape, format, read, (self._real_path, self.size, self._written, offset))
        row_bytes = tensor.row_bytes
        if isinstance(format, WeightFormat) and tensor.width % format.block:
            raise self.error(f"tensor {name!r} has rows of {tensor.width}, but {format} blocks hold {format.block}")
        if tensor.nbytes:
            self.require(offset + tensor.nbytes, f"tensor {name!r}")
        return tensor


def parts(name: str) -> list[str]:
    """The names of all the files in a set like `model-00002-of-00003.gguf`, or the name alone."""
    if (part := _PART.fullmatch(name)) is None or not (count := int(part["count"])):
        return [name]
    return [f"{part['stem']}-{number:05}-of-{count:05}{part['suffix']}" for number in range(1, count + 1)]


def read_text(path: str | os.PathLike[str]) -> str:
    """A UTF-8 or UTF-16 file's text, with no byte order mark and with plain newlines."""
    source = Source(Path(path))
    if source.size > MAX_TEXT_BYTES:
        raise source.error(f"{source.size:,} bytes is over the limit of {MAX_TEXT_BYTES:,} for a text file")
    data = source.head(source.size)
    try:
        return decoded(data)
    except ShimsError as error:
        raise source.error(str(error)) from None


def read_json(path: str | os.PathLike[str]) -> dict[str, object]:
    """The object that a JSON file holds."""
    return parse_json(read_text(path), path)


def parse_json(text: str | bytes, source: object) -> dict[str, object]:
    if not text.strip():
        raise CheckpointError(f"{source}: empty where JSON was expected")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{source}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{source}: expected a JSON object, found {type(value).__name__}")
    return value
