"""What readers and writers of files share."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from numerics.errors import ShimsError

MAX_VALUES = 1 << 48
"""A file that gives one tensor more is damaged."""


def require_writable(path: Path) -> None:
    """For long work to fail at its start, and not at its end."""
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ShimsError(f"cannot write {path}: it is a folder, or its folder does not exist or is read-only")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, and its permissions, once it has been written in full."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ShimsError(f"cannot write {path}: it is not a regular file")
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # there may be no older file, or no modes on this file system
                os.fchmod(file.fileno(), target.stat().st_mode & 0o777)
            yield file
        draft.replace(target)
    except OSError as error:
        raise ShimsError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            draft.unlink()
