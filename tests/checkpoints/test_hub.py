import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, hf_hub_download

from shims import load
from shims.checkpoints import CheckpointError, open_checkpoint, open_config
from shims.checkpoints import hub as client
from tests.support.checkpoints import save_llama, write_gguf

FIRST, SECOND = "1" * 40, "2" * 40


class MockHub(HTTPServer):
    """Serves folders as the commits of `owner/repo`, on loopback, to the library's own client."""

    def __init__(self, folder, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.cache, self.listings, self.downloads = folder, cache, 0, []
        self.commits, self.refs = {FIRST: folder}, {"main": FIRST}
        self.failures = []
        """The statuses of the next listings."""
        self.after_listing = lambda: None
        self.snapshot = cache / "models--owner--repo" / "snapshots" / FIRST

    def commit(self, folder, **config):
        """A second commit, with other fields in its config."""
        self.commits[SECOND] = shutil.copytree(self.folder, folder)
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
        return SECOND


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        listing = re.fullmatch("/api/models/owner/repo(/revision/(?P<revision>.+))?", path)
        asked = listing or re.fullmatch("/owner/repo/resolve/(?P<revision>[^/]+)/(?P<file>.+)", path)
        revision = asked and unquote(asked["revision"] or "main")
        commit = hub.refs.get(revision, revision)
        hub.listings += path.startswith("/api/models")
        if listing and hub.failures:
            return self.reply(hub.failures.pop(0))
        if (folder := hub.commits.get(commit)) is None:
            return self.reply(404)
        if listing:
            files = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*.*")]
            hub.after_listing()
            return self.reply(200, json.dumps({"id": "owner/repo", "sha": commit, "siblings": files}).encode())
        if self.command == "GET":
            hub.downloads.append(asked["file"])
        data = (folder / asked["file"]).read_bytes()
        return self.reply(200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, data=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    save_llama(folder, tokenizer=True, max_shard_size="300KB")
    write_gguf(folder, folder / "q8" / "tiny.gguf", "q8_0", tensors_per_part=12)
    for unwanted in "pytorch_model.bin", "consolidated.safetensors":
        (folder / unwanted).write_text(unwanted)
    return folder


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    with MockHub(repository, tmp_path / "cache") as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(client, "PAUSES", (0, 0, 0))
        monkeypatch.chdir(tmp_path)
        Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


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
    (hub.snapshot / file).resolve().unlink()
    (hub.snapshot / file).unlink()
    hub.downloads.clear()
    assert open_checkpoint("owner/repo").tokenizer is not None
    assert hub.downloads == [file]


def test_offline_the_weights_are_enough(hub, monkeypatch):
    open_checkpoint("owner/repo")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (hub.snapshot / "tokenizer.json").unlink()
    assert open_checkpoint("owner/repo").tokenizer is None
    (hub.snapshot / "model-00001-of-00002.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"owner/repo: .*offline"):
        open_checkpoint("owner/repo")


def test_a_cached_copy_in_mistrals_layout_is_not_taken_for_the_model(hub):
    for file in "consolidated.safetensors", *(path.name for path in hub.folder.glob("[cgt]*.json")):
        hf_hub_download("owner/repo", file)
    assert len(open_checkpoint("owner/repo").tensors) == 21


def test_a_config_is_refused_before_any_weight_is_downloaded(hub, tmp_path):
    hub.refs["main"] = hub.commit(tmp_path / "second", model_type="mamba")
    with pytest.raises(CheckpointError, match="owner/repo: unknown architecture 'mamba'"):
        load("owner/repo")
    assert hub.downloads == ["config.json"]


def test_an_adapter_is_refused_before_anything_is_downloaded(hub, tmp_path):
    hub.commits[FIRST] = tmp_path
    for name in "adapter_config.json", "adapter_model.safetensors":
        (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match="owner/repo: this is a PEFT adapter"):
        load("owner/repo")
    assert hub.downloads == []


def test_a_busy_hub_is_asked_again_but_not_for_ever(hub):
    hub.failures = [503] * 4 + [429, 503]
    with pytest.raises(CheckpointError, match="503"):
        open_checkpoint("owner/repo")
    assert len(open_checkpoint("owner/repo").tensors) == 21
    assert hub.listings == 7


@pytest.mark.parametrize("revision", ["v1.1", "refs/pr/7", SECOND])
def test_a_revision_can_be_named(hub, tmp_path, revision):
    hub.refs["v1.1"] = hub.refs["refs/pr/7"] = hub.commit(tmp_path / "second", note="second")
    assert "note" not in open_checkpoint("owner/repo").config
    for _ in range(2):
        assert open_checkpoint(f"owner/repo@{revision}").config["note"] == "second"
    assert open_config(f"owner/repo@{revision}/config.json").config["note"] == "second"
    assert "note" not in open_checkpoint("owner/repo").config
    assert hub.listings == 2


def test_all_files_come_from_one_commit(hub, tmp_path):
    second = hub.commit(tmp_path / "second", note="second")
    hub.after_listing = lambda: hub.refs.update(main=second)
    assert "note" not in open_checkpoint("owner/repo").config
    (hub.snapshot / "tokenizer.json").unlink()
    assert open_checkpoint("owner/repo").tokenizer is not None
    assert list(hub.snapshot.parent.iterdir()) == [hub.snapshot]


def test_what_the_hub_lacks(hub):
    with pytest.raises(CheckpointError, match=r"owner/typo: no such file or folder here, and .* hub .*404"):
        open_checkpoint("owner/typo")
    with pytest.raises(CheckpointError, match=r"owner/repo@typo: .*404"):
        open_checkpoint("owner/repo@typo")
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
