"""`shims warm` and `shims cache`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from shims import GraphBuilder, LaneShim, load, ops, warm
from shims.runtime import packed, store
from shims.runtime.machine import cache_folder, cache_limit
from tests.support.checkpoints import save_llama

SERVE = """
import sys
import shims, shims.runtime.cache, numerics.formats

def never(*args, **kwargs):
    sys.exit("it compiled a kernel, or encoded a weight")

shims.runtime.cache.object_code = numerics.formats.WeightFormat.encode = never
decoder = shims.load(sys.argv[1], "q8_0").decoder(shims.LaneShim())
print([list(answer) for answer in decoder.generate_ids([[1, 5, 7], [2, 9]], 3, end_ids=())])
print(decoder.feed([3, 4], all_logits=True).argmax(-1))
"""
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, but for the kernels, which take long to compile."""
    kernels, folder = cache_folder() / "kernels", tmp_path / "cache"
    kernels.mkdir(parents=True, exist_ok=True)
    folder.mkdir()
    (folder / "kernels").symlink_to(kernels)
    monkeypatch.setenv("SHIMS_CACHE", str(folder))
    return folder


@pytest.fixture
def wide(tmp_path):
    save_llama(tmp_path / "wide", vocab_size=256, **SIZES)
    return tmp_path / "wide"


def logits(folder, weights="q8_0"):
    return load(folder, weights).decoder(LaneShim()).feed([1, 5, 7])


def test_after_warm_a_new_process_neither_compiles_nor_packs(shims, cache, wide):
    serve = [sys.executable, "-c", SERVE, wide]
    assert "it compiled a kernel, or encoded" in subprocess.run(serve, capture_output=True, text=True).stderr
    report = json.loads(shims("warm", wide, "--weights", "q8_0", "--json").out)
    assert report["weights"]["count"] == len(list((cache / "weights").iterdir())) > 0 < report["kernels"]["count"]
    assert report["unkept"] == 2 * 256 * 32 * 4  # the rotary tables
    served = subprocess.run(serve, capture_output=True, text=True)
    assert (served.returncode, served.stderr) == (0, "")


def test_kept_weights_are_never_stale_or_wrong(shims, cache, wide, monkeypatch):
    monkeypatch.setattr(packed, "BLOCK", 5000)
    before, other = logits(wide), logits(wide, "q4_0")
    assert shims("warm", wide, "--weights", "q8_0").status == 0
    np.testing.assert_array_equal(logits(wide), before)
    np.testing.assert_array_equal(logits(wide, "q4_0"), other)

    sound = {file: file.read_bytes() for file in (cache / "weights").iterdir()}
    for number, (file, data) in enumerate(sound.items()):
        file.write_bytes([data[:7000], data[:12000] + b"\xff" * 9 + data[12009:], b""][number % 3])
    np.testing.assert_array_equal(logits(wide), before)
    assert shims("warm", wide, "--weights", "q8_0").status == 0
    assert {file: file.read_bytes() for file in sound} == sound

    one, another, *_ = sorted(sound, key=lambda file: len(sound[file]))
    one.write_bytes(sound[another])
    np.testing.assert_array_equal(logits(wide), before)

    stored = bytearray((file := wide / "model.safetensors").read_bytes())
    stored[-400_000:] = bytes(400_000)
    file.write_bytes(stored)
    changed = logits(wide)
    assert shims("cache", "clear", "weights").status == 0
    assert not np.array_equal(changed, before)
    np.testing.assert_array_equal(changed, logits(wide))


def test_warm_says_when_the_cache_cannot_keep_the_model(shims, wide, tmp_path, monkeypatch):
    monkeypatch.setenv("SHIMS_CACHE", str(wide / "config.json"))
    assert "Set SHIMS_CACHE" in shims("warm", wide).err
    monkeypatch.setenv("SHIMS_CACHE", str(tmp_path / "small"))
    monkeypatch.setenv("SHIMS_CACHE_LIMIT", "20 kB")
    refused = shims("warm", wide)
    assert refused.status == 1 and "the cache's limit is 20" in refused.err


def test_warm_says_which_weights_it_cannot_keep(cache):
    b = GraphBuilder()
    graph = b.build({"y": ops.Linear(b.input("x", (1, 128)), b.constant(np.ones((128, 128), np.float32)))})
    assert "not kept 65.5 kB, packed at each start" in str(warm(graph, LaneShim()))


def put(shelf, digit, used):
    with store.writing(shelf, digit * 40) as file:
        file.write(bytes(1000))
    os.utime(cache_folder() / shelf / (digit * 40), (used, used))


def test_what_was_used_longest_ago_goes_first_and_no_other_file(shims, tmp_path, monkeypatch):
    monkeypatch.setenv("SHIMS_CACHE", str(tmp_path))
    monkeypatch.setenv("SHIMS_CACHE_LIMIT", "2500")
    for used, (shelf, digit) in enumerate([("kernels", "a"), ("weights", "b"), ("kernels", "c"), ("weights", "d")]):
        put(shelf, digit, used)
    (mine := tmp_path / "weights" / "mine.bin").write_bytes(bytes(9000))
    with store.reading("kernels", "a" * 40):
        store.trim()
    assert {file.name[0] for file in tmp_path.glob("*s/*")} == {"a", "d", "m"}

    shown = json.loads(shims("cache", "--json").out)
    assert (shown["limit"], shown["kernels"], shown["weights"]["count"]) == (2500, {"count": 1, "nbytes": 1000}, 1)
    assert "kernels  1.0 kB in 1 file" in shims("cache", "clear", "weights").out
    assert shims("cache", "clear").status == 0
    assert list(tmp_path.glob("*s/*")) == [mine]


@pytest.mark.parametrize(("text", "nbytes"), [("0", 0), ("1.5 GB", 15 * 10**8), ("2gib", 2**31), ("500M", 5 * 10**8)])
def test_a_limit_is_a_size(text, nbytes, monkeypatch):
    monkeypatch.setenv("SHIMS_CACHE_LIMIT", text)
    assert cache_limit() == nbytes


def test_bad_words_are_named(shims, monkeypatch):
    assert "unknown action 'purge'" in shims("cache", "purge").err
    monkeypatch.setenv("SHIMS_CACHE_LIMIT", "lots")
    assert "SHIMS_CACHE_LIMIT is 'lots'" in shims("cache").err
