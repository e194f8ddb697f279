import json
import shutil

import pytest

from shims import ReferenceShim, load
from tests.support.checkpoints import save_llama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama with a tokenizer, and the same model in transformers."""
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_llama(folder, tokenizer=True)


@pytest.fixture
def decoder(tiny):
    return load(tiny[0]).decoder(ReferenceShim(), context=64)


@pytest.fixture
def edited(tiny, tmp_path):
    """Makes a copy of the tiny Llama with other config fields. A field set to `...` is removed."""

    def copy(**fields):
        folder = shutil.copytree(tiny[0], tmp_path / "edited", dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text()) | fields
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
        return folder

    return copy
