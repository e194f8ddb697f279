import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

from shims.checkpoints import CheckpointError, open_checkpoint, open_config
from tests.support.checkpoints import save_llama, write_gguf


class FakeHub:
    """Serves one folder as `owner/repo`, into a cache laid out like the library's."""

    def __init__(self, folder, cache):
        self.folder, self.cache, self.online, self.listings, self.downloads = folder, cache, True, 0, []
        self.root = cache / "models--owner--repo"
        self.snapshot = self.root / "snapshots" / ("0" * 40)

    def model_info(self, repo, timeout):
        self.listings += 1
        if not self.online or repo != "owner/repo":
            raise OSError("404" if self.online else "no route")
        files = [path.relative_to(self.folder) for path in self.folder.rglob("*.*")]
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=str(file)) for file in files])

    def hf_hub_download(self, repo, file):
        if not (path := self.snapshot / file).exists():
            self.downloads.append(file)
            for folder in path.parent, self.root / "refs":
                folder.mkdir(parents=True, exist_ok=True)
            (self.root / "refs" / "main").write_text(self.snapshot.name)
            shutil.copy(self.folder / file, path)
        return str(path)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    save_llama(folder, tokenizer=True, max_shard_size="300KB")
    write_gguf(folder, folder / "q8" / "tiny.gguf", "q8_0", tensors_per_part=12)
    for unwanted in "pytorch_model.bin", "consolidated.safetensors":
        (folder / unwanted).touch()
    return folder


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    hub = FakeHub(repository, tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(huggingface_hub, "model_info", hub.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    monkeypatch.chdir(tmp_path)
    return hub


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    for _ in range(2):
        checkpoint = open_checkpoint("owner/repo")
        assert (checkpoint.name, len(checkpoint.tensors), checkpoint.end_ids) == ("owner/repo", 21, {2})
    needed = [*hub.folder.glob("*.json"), *hub.folder.glob("model-*")]
    assert (hub.listings, sorted(hub.downloads)) == (1, sorted(path.name for path in needed))


def test_a_config_alone(hub):
    for _ in range(2):
        assert open_config("owner/repo/config.json").config["model_type"] == "llama"
    assert (hub.listings, hub.downloads) == (1, ["config.json"])
    assert len(open_checkpoint("owner/repo").tensors) == 21


def test_a_split_gguf_file(hub):
    for _ in range(2):
        assert len(open_checkpoint("owner/repo/q8/tiny-00002-of-00002.gguf").tensors) == 21
    assert (hub.listings, hub.downloads) == (1, ["q8/tiny-00001-of-00002.gguf", "q8/tiny-00002-of-00002.gguf"])


@pytest.mark.parametrize("file", ["model-00002-of-00002.safetensors", "config.json", "tokenizer.json"])
def test_a_partial_snapshot_is_completed(hub, file):
    open_checkpoint("owner/repo")
    (hub.snapshot / file).unlink()
    hub.downloads.clear()
    assert open_checkpoint("owner/repo").tokenizer is not None
    assert hub.downloads == [file]


def test_offline_the_weights_are_enough(hub):
    open_checkpoint("owner/repo")
    hub.online = False
    (hub.snapshot / "tokenizer.json").unlink()
    assert open_checkpoint("owner/repo").tokenizer is None
    (hub.snapshot / "model-00001-of-00002.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"owner/repo: .*no route"):
        open_checkpoint("owner/repo")


def test_what_the_hub_lacks(hub):
    with pytest.raises(CheckpointError, match=r"owner/typo: no such file or folder here, and .* hub .*404"):
        open_checkpoint("owner/typo")
    with pytest.raises(CheckpointError, match=r"no file typo\.gguf on the hub\. Its GGUF files: q8/tiny-00001"):
        open_checkpoint("owner/repo/typo.gguf")


@pytest.mark.parametrize(
    "source",
    [
        "typo",
        "./a/c",
        "../b",
        "/no/such",
        "~/no such",
        "~no-one/b",
        "a/b.gguf",
        "a/b/c",
        "a/b/c.gguf",
        Path("c/d"),
        "\0",
    ],
)
def test_a_mistyped_path_never_reaches_the_hub(hub, source):
    Path("a/b").mkdir(parents=True)
    with pytest.raises(CheckpointError, match="no such file or folder"):
        open_checkpoint(source)
    assert hub.listings == 0


def test_a_warm_start_imports_nothing_slow(hub):
    open_checkpoint("owner/repo")
    script = "import sys, shims.checkpoints as c; c.open_checkpoint('owner/repo'); print(*sys.modules)"
    environment = os.environ | {"HF_HUB_CACHE": str(hub.cache), "HF_HUB_OFFLINE": "1"}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert not {"tokenizers", "jinja2", "huggingface_hub.hf_api", "huggingface_hub.file_download"} & {
        *run.stdout.split()
    }
