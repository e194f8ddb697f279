"""Checkpoints on the Hugging Face hub. A whole copy in the hub's cache is used without touching the network."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from time import sleep
from typing import TYPE_CHECKING, Self

from numerics import ShimsError
from numerics.files import replacing
from shims.checkpoints.errors import CheckpointError, library_call
from shims.checkpoints.files import parts
from shims.checkpoints.folder import CONFIG, INDEX, OPTIONAL, WEIGHTS, refuse_adapter, shard_index, unindexed_weights

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

PAUSES = 0.5, 2, 5
"""Seconds before each new try at a listing, while the hub says that it is busy."""

_BUSY = 429, 500, 502, 503, 504
_COMMIT = re.compile("[0-9a-f]{40}")
_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>refs/pr/[0-9]+|\w[\w.-]*))?"
    r"(/(?P<file>(\w[^/]*/)*[^/]+\.(?i:gguf)|config\.json))?",
    re.ASCII,
)


@dataclass(frozen=True)
class HubId:
    source: str
    repo: str
    revision: str
    file: str
    """Empty for a whole model in safetensors."""

    @classmethod
    def of(cls, source: str) -> Self | None:
        """`None` if `source`, which names no file, reads as a mistyped path rather than as a hub id."""
        if (match := _ID.fullmatch(source)) is None:
            return None
        mistyped = Path(match["repo"]).exists() if match["file"] else source.lower().endswith((".gguf", ".safetensors"))
        return None if mistyped else cls(source, match["repo"], match["revision"] or "main", match["file"] or "")

    @property
    def cache(self) -> Path:
        # The cache's layout is documented, and the library's own look-up takes a third of a second to import.
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, "models--" + self.repo.replace("/", "--"))


def fetch(id: HubId, vet: Callable[[Path], object] = lambda config: None) -> Path:
    """The folder, GGUF file or config.json, downloaded if need be. `vet` may refuse a folder by its config.json."""
    cached = _cached_snapshot(id)
    if cached is None or not _has_weights(cached, id.file):
        return _download(id, vet) / id.file
    if not id.file and not all((cached / file).exists() or _absence(cached, file).exists() for file in OPTIONAL):
        # Another program may have fetched the weights alone. Out of reach of the hub, they are still of use.
        with suppress(CheckpointError):
            return _download(replace(id, revision=cached.name), vet)
    return cached / id.file


def _cached_snapshot(id: HubId) -> Path | None:
    try:
        commit = id.revision if _COMMIT.fullmatch(id.revision) else (id.cache / "refs" / id.revision).read_text()
    except (OSError, ValueError):
        return None
    return id.cache / "snapshots" / commit.strip()


def _absence(snapshot: Path, file: str) -> Path:
    """The empty file by which the cache records that a revision has no such file."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / file


def _has_weights(snapshot: Path, only: str) -> bool:
    try:
        files = [file.name for file in snapshot.iterdir()]
        if not (_absence(snapshot, WEIGHTS).exists() and _absence(snapshot, INDEX).exists()):
            # Another program may have fetched only the copy in Mistral's own layout.
            files = [name for name in files if not name.startswith("consolidated")]
        needed = parts(only) if only else [CONFIG, *_shards(snapshot, snapshot, files)]
    except (CheckpointError, OSError):
        return False
    return all((snapshot / file).exists() for file in needed)


def _shards(source: object, snapshot: Path, files: Collection[str]) -> list[str]:
    return sorted(set(shard_index(snapshot, files).values())) or unindexed_weights(source, files)


def _download(id: HubId, vet: Callable[[Path], object]) -> Path:
    """Fetch what the cache lacks, all from one commit, under the library's progress bars. Gives the snapshot."""
    from huggingface_hub import hf_hub_download

    with library_call(f"{id.source}: no such file or folder here, and the Hugging Face hub did not give it"):
        listing = _listing(id)
    files = {file.rfilename for file in listing.siblings or ()}

    def get(file: str) -> Path:
        if file not in files:
            ggufs = ", ".join(sorted(name for name in files if name.endswith(".gguf"))) or "none"
            raise CheckpointError(f"{id.repo}: no file {file} on the hub. Its GGUF files: {ggufs}.")
        with library_call(f"{id.repo}: could not download {file}"):
            return Path(hf_hub_download(id.repo, file, revision=listing.sha or id.revision)).parents[file.count("/")]

    if id.file:
        snapshot = [get(part) for part in parts(id.file)][-1]
    else:
        refuse_adapter(id.repo, files)
        snapshot = get(CONFIG)
        vet(snapshot / CONFIG)
        for file in files.intersection([*OPTIONAL, INDEX]):
            get(file)
        for file in {*OPTIONAL, INDEX, WEIGHTS} - files:
            _record(_absence(snapshot, file))
        for shard in _shards(id.repo, snapshot, files):
            get(shard)
    if id.revision != snapshot.name:  # the library records a branch's commit only when it is asked for the branch
        _record(id.cache / "refs" / id.revision, snapshot.name)
    return snapshot


def _listing(id: HubId) -> "ModelInfo":
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    pauses = iter(PAUSES)
    while True:
        try:
            return HfApi().model_info(id.repo, revision=None if id.revision == "main" else id.revision, timeout=20)
        except HfHubHTTPError as error:
            if error.response.status_code not in _BUSY or (pause := next(pauses, None)) is None:
                raise
            sleep(pause)


def _record(path: Path, text: str = "") -> None:
    """A cache that cannot be written only costs a listing the next time."""
    with suppress(OSError, ShimsError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(text.encode())
