"""Whatever a file holds, using it gives either sound results or a `CheckpointError`."""

import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shims.checkpoints import CheckpointError, open_checkpoint
from tests.checkpoints.raw_gguf import LLAMA, f32, gguf_bytes
from tests.support.checkpoints import save_llama

fuzz = settings(
    max_examples=300, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

KEYS = LLAMA | {
    "general.alignment": 32,
    "split.count": 1,
    "llama.attention.head_count_kv": 1,
    "llama.attention.key_length": 4,
    "llama.rope.dimension_count": 4,
    "llama.rope.scaling.type": "yarn",
    "llama.rope.scaling.factor": 2.0,
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "a", "b", "ab", "▁", "<0xC3>"],
    "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 1, 6],
    "tokenizer.ggml.scores": [0.0] * 8,
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.ggml.unknown_token_id": 0,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
}
TENSORS = [
    f32("blk.0.attn_q.bias", np.ones(8)),
    ("blk.0.attn_k.weight", (4, 32), 2, bytes(72)),
    ("counts", (2, 1, 2), 26, bytes(16)),
]

models = st.sampled_from(["gpt2", "llama"])
texts = st.sampled_from(["", " ", "a", "b", "ab", "a b", "é a", " a", "a b c", "<s>", "{{", "gpt2", "llama", "\0"])
integers = st.integers(-1, 9) | st.sampled_from([32, 2**31, 2**32, 2**63 - 1, -(2**63)])
scalars = [st.booleans(), integers, st.floats(width=32), texts | st.text(max_size=3)]
arrays = [st.lists(kind, min_size=size, max_size=8) for kind in scalars for size in (0, 8)]
values = st.one_of(st.none(), *scalars, *arrays, st.lists(st.one_of(arrays), max_size=2))
edits = st.lists(st.tuples(st.integers(0, 1 << 16), st.integers(0, 8), st.binary(max_size=8)), min_size=1, max_size=3)


def use(path):
    """Does all that a caller can do. Says whether all of it worked."""
    try:
        checkpoint = open_checkpoint(path)
        for tensor in checkpoint.tensors.values():
            assert tensor.values().shape == tensor.shape
            assert tensor.read(0, min(tensor.rows, 1)).shape == (min(tensor.rows, 1), tensor.row_bytes)
        if tokenizer := checkpoint.tokenizer:
            assert all(token >= 0 for token in tokenizer.encode("ab é<s> a"))
            assert tokenizer.decode(range(12)).encode().decode() == "".join(tokenizer.stream(range(12)))
            assert all(token >= 0 for token in tokenizer.chat([{"role": "user", "content": "ab"}]))
        assert all(isinstance(token, int) for token in checkpoint.end_ids)
    except CheckpointError as error:
        assert str(path if path.is_dir() else path.parent) in str(error)
        return False
    return True


def use_gguf(folder, contents):
    (folder / "model.gguf").write_bytes(contents)
    return use(folder / "model.gguf")


def edited(data, edits):
    data = bytearray(data)
    for at, removed, inserted in edits:
        at %= len(data) + 1
        data[at : at + (removed if removed > 6 else len(inserted))] = inserted
    return bytes(data)


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_the_file_that_is_damaged_starts_out_sound(tmp_path, model):
    assert use_gguf(tmp_path, gguf_bytes(KEYS | {"tokenizer.ggml.model": model}, TENSORS))


@fuzz
@given(models, edits)
def test_gguf_with_bytes_changed(tmp_path, model, edits):
    use_gguf(tmp_path, edited(gguf_bytes(KEYS | {"tokenizer.ggml.model": model}, TENSORS), edits))


@fuzz
@given(models, st.dictionaries(st.sampled_from(sorted(KEYS)), values, min_size=1, max_size=2))
def test_gguf_with_values_changed(tmp_path, model, changes):
    use_gguf(tmp_path, gguf_bytes(KEYS | {"tokenizer.ggml.model": model} | changes, TENSORS))


@fuzz
@given(models, st.lists(texts, max_size=8), st.lists(texts, max_size=2), st.lists(st.integers(0, 7), min_size=8))
def test_gguf_with_any_vocabulary(tmp_path, model, tokens, merges, kinds):
    vocabulary = {
        "model": model,
        "tokens": tokens,
        "merges": merges,
        "token_type": kinds[: len(tokens)],
        "scores": None,
    }
    use_gguf(tmp_path, gguf_bytes(KEYS | {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}))


@fuzz
@given(
    st.sampled_from(["blk.0.attn_q.weight", "blk.0.attn_k.bias", "token_embd.weight", "other"]),
    st.lists(st.sampled_from([0, 1, 4, 8, 32, 256, 2**32, 2**64 - 1]), max_size=5),
    st.sampled_from([0, 1, 2, 6, 8, 12, 14, 16, 24, 28, 30, 99]),
)
def test_gguf_with_any_tensor(tmp_path, name, shape, kind):
    use_gguf(tmp_path, gguf_bytes(KEYS, [(name, shape, kind, bytes(range(256)) * 32)]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    save_llama(folder, tokenizer=True, num_hidden_layers=0, hidden_size=16)
    assert use(folder)
    return folder


@fuzz
@given(st.sampled_from(["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]), edits)
def test_a_folder_with_bytes_changed(folder, name, edits):
    sound = (folder / name).read_bytes()
    (folder / name).write_bytes(edited(sound[:1500], edits) + sound[1500:])
    try:
        use(folder)
    finally:
        (folder / name).write_bytes(sound)


@fuzz
@given(st.sampled_from(["eos_token", "bos_token", "add_bos_token", "chat_template"]), values)
def test_a_folder_with_any_tokenizer_setting(folder, key, value):
    sound = (path := folder / "tokenizer_config.json").read_text()
    path.write_text(json.dumps(json.loads(sound) | {key: value}))
    try:
        use(folder)
    finally:
        path.write_text(sound)
