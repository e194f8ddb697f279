"""Models as they are stored: hub repositories, safetensors folders and GGUF files, behind one interface."""

import os
from pathlib import Path

from shims.checkpoints import hub
from shims.checkpoints.checkpoint import Checkpoint
from shims.checkpoints.errors import CheckpointError, reading
from shims.checkpoints.folder import open_folder
from shims.checkpoints.gguf import open_gguf
from shims.checkpoints.tokenizer import Tokenizer

__all__ = ["Checkpoint", "CheckpointError", "Tokenizer", "open_checkpoint"]


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Open a safetensors folder, a GGUF file, or `owner/repo` or `owner/repo/file.gguf` on the Hugging Face hub.

    Any part of a sharded or split checkpoint stands for the whole. Only headers are read.
    """
    name = os.fspath(source)
    if not name:
        raise CheckpointError("no model was named. Give a folder, a GGUF file or a hub id.")
    with reading(name):
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on an unknown user)
        if not path.exists():
            if not (isinstance(source, str) and hub.is_id(source)):
                raise CheckpointError(f"{name}: no such file or folder. A hub id has the form owner/repo.")
            path = hub.fetch(name)
        if path.is_dir() or path.suffix == ".safetensors":
            return open_folder(name, path)
        return open_gguf(name, path)
