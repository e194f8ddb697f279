"""Checkpoints on the Hugging Face hub. A whole copy in the hub's cache is used without touching the network."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from shims.checkpoints.errors import CheckpointError, library_call
from shims.checkpoints.files import parts
from shims.checkpoints.folder import CONFIG, INDEX, OPTIONAL, unindexed_weights
from shims.checkpoints.safetensors import read_index

_ID = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<repo>\w[\w.-]*)(/(?P<file>(\w[^/]*/)*[^/]+\.gguf|config\.json))?", re.ASCII)


def is_id(source: str) -> bool:
    """Whether `source`, which names no file, reads as a hub id rather than as a mistyped path."""
    match = _ID.fullmatch(source)
    if match is None:
        return False
    if match["file"]:
        return not Path(match["owner"], match["repo"]).exists()
    return not source.endswith((".gguf", ".safetensors"))


def fetch(source: str) -> Path:
    """The folder, GGUF file or config.json that a hub id names, downloaded if need be."""
    owner, name, *rest = source.split("/", 2)
    repo, only = f"{owner}/{name}", "".join(rest)
    cached = _cached_snapshot(repo)
    if cached is None or not _has_weights(cached, only):
        return _download(source, repo, only) / only
    if not only and not all((cached / file).exists() or _absence(cached, file).exists() for file in OPTIONAL):
        # Another program may have fetched the weights alone. Out of reach of the hub, they are still of use.
        with suppress(CheckpointError):
            return _download(source, repo, only)
    return cached / only


def _cached_snapshot(repo: str) -> Path | None:
    # The cache's layout is documented, and the library's own look-up takes a third of a second to import.
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
    try:
        return root / "snapshots" / (root / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None


def _absence(snapshot: Path, file: str) -> Path:
    """The empty file by which the cache records that a revision has no such file."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / file


def _has_weights(snapshot: Path, only: str) -> bool:
    try:
        needed = parts(only) if only else [CONFIG, *_shards(snapshot, snapshot, [f.name for f in snapshot.iterdir()])]
    except (CheckpointError, OSError):
        return False
    return all((snapshot / file).exists() for file in needed)


def _shards(source: object, snapshot: Path, files: Collection[str]) -> list[str]:
    return sorted(set(read_index(snapshot / INDEX).values())) if INDEX in files else unindexed_weights(source, files)


def _download(source: str, repo: str, only: str) -> Path:
    """Fetch what the cache lacks, under the library's progress bars, and give the snapshot's folder."""
    from huggingface_hub import hf_hub_download, model_info

    with library_call(f"{source}: no such file or folder here, and the Hugging Face hub did not give it"):
        files = {file.rfilename for file in model_info(repo, timeout=20).siblings or ()}

    def get(file: str) -> Path:
        if file not in files:
            ggufs = ", ".join(sorted(name for name in files if name.endswith(".gguf"))) or "none"
            raise CheckpointError(f"{repo}: no file {file} on the hub. Its GGUF files: {ggufs}.")
        with library_call(f"{repo}: could not download {file}"):
            return Path(hf_hub_download(repo, file)).parents[file.count("/")]

    if only:
        return [get(part) for part in parts(only)][-1]
    snapshot = get(CONFIG)
    for file in *OPTIONAL, INDEX:
        if file in files:
            get(file)
        else:
            with suppress(OSError):
                _absence(snapshot, file).parent.mkdir(parents=True, exist_ok=True)
                _absence(snapshot, file).touch()
    for shard in _shards(repo, snapshot, files):
        get(shard)
    return snapshot
