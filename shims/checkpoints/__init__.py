"""Models as they are stored: hub repositories, safetensors folders and GGUF files, behind one interface."""

import os
from collections.abc import Callable
from pathlib import Path

from shims.checkpoints import hub
from shims.checkpoints.checkpoint import Checkpoint
from shims.checkpoints.errors import CheckpointError, reading
from shims.checkpoints.folder import lone_config, open_folder, read_config
from shims.checkpoints.gguf import open_gguf
from shims.checkpoints.tokenizer import Tokenizer

__all__ = ["Checkpoint", "CheckpointError", "Tokenizer", "open_checkpoint", "open_config"]


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Open a safetensors folder, a GGUF file, or `owner/repo` or `owner/repo/file.gguf` on the Hugging Face hub.

    `owner/repo@revision` names a branch, a tag or a commit. Any part of a sharded or split checkpoint stands for the
    whole. Only headers are read.
    """
    return open_vetted(source, lambda config: None)


def open_vetted(source: str | os.PathLike[str], vet: Callable[[Checkpoint], object]) -> Checkpoint:
    """As `open_checkpoint`. Before safetensors weights are downloaded, `vet` sees the config alone, and may raise."""
    name = os.fspath(source)
    with reading(name):
        path = _found(source, lambda config: vet(Checkpoint(name, read_config(config), {})))
        if path.is_dir() or path.suffix.lower() == ".safetensors":
            return open_folder(name, path)
        return open_gguf(name, path)


def open_config(source: str | os.PathLike[str]) -> Checkpoint | None:
    """A checkpoint with no tensors, from a JSON file, a folder with no weights or `owner/repo/config.json`."""
    name = os.fspath(source)
    with reading(name):
        file = lone_config(_found(source) if name.lower().endswith(".json") else _local(name)) if name else None
        return None if file is None else Checkpoint(name, read_config(file), {})


def _local(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on an unknown user)


def _found(source: str | os.PathLike[str], vet: Callable[[Path], object] = lambda config: None) -> Path:
    name = os.fspath(source)
    if not name:
        raise CheckpointError("no model was named. Give a folder, a GGUF file or a hub id.")
    if (path := _local(name)).exists():
        return path
    if not (isinstance(source, str) and (id := hub.HubId.of(source))):
        raise CheckpointError(f"{name}: no such file or folder. A hub id has the form owner/repo.")
    return hub.fetch(id, vet)
