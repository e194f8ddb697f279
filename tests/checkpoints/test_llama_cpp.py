"""Our reading of GGUF's conventions, against llama.cpp's. Runs where llama-cpp-python is installed."""

import numpy as np
import pytest
import torch

from shims import ReferenceShim, load
from shims.checkpoints import open_checkpoint
from tests.checkpoints.raw_gguf import scalar
from tests.checkpoints.vocabularies import SMOLLM, TEXTS, copy_tokenizer, sentencepiece
from tests.models.oracle import relative_error
from tests.support.architectures import ARCHITECTURES
from tests.support.checkpoints import save_llama, write_gguf

llama_cpp = pytest.importorskip("llama_cpp")


def assert_same_ids(path):
    ours, theirs = open_checkpoint(path).tokenizer, llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    for text in TEXTS:
        assert ours.encode(text) == theirs.tokenize(text.encode(), special=True)


@pytest.mark.parametrize(
    "pre", ["default", "gpt-2", "smollm", "llama-bpe", "qwen2", "qwen35", "tekken", "deepseek-llm", "deepseek-v3"]
)
def test_byte_level_ids(tmp_path, pre):
    save_llama(tmp_path, vocab_size=50304, hidden_size=16, num_hidden_layers=1)
    copy_tokenizer("openai-community/gpt2" if pre != "smollm" else SMOLLM, tmp_path)
    assert_same_ids(write_gguf(tmp_path, tmp_path / "model.gguf", metadata={"tokenizer.ggml.pre": pre})[0])


def test_sentencepiece_ids(open_gguf):
    keys = {key: scalar(4, value) if isinstance(value, int) else value for key, value in sentencepiece()[1].items()}
    assert_same_ids(open_gguf(keys).name)


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "overrides",
    [
        {"attention_bias": True, "head_dim": 16},
        {"model_type": "qwen2", "tie_word_embeddings": True},
        {"rope_parameters": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    ],
    ids=str,
)
def test_the_files_we_test_with_mean_the_same_to_llama_cpp(tmp_path, overrides):
    save_llama(tmp_path, tokenizer=True, **overrides)
    path, model = write_gguf(tmp_path, tmp_path / "model.gguf")
    ids = list(range(10, 50))
    theirs = llama_cpp.Llama(str(path), n_ctx=64, n_threads=1, logits_all=True, type_k=0, type_v=0, verbose=False)
    theirs.eval(ids)
    expected = model(torch.tensor([ids])).logits[0].detach().numpy()
    np.testing.assert_allclose(theirs.scores[: len(ids)], expected, atol=1e-4)


GELU_IN_F16 = 8 * 2**-11
"""llama.cpp looks GELU up in a table of f16."""
GEMMA_27B = {"query_pre_attn_scalar": 8}
OTHERS = {
    **{name: {"model_type": name, **fields} for name, fields in ARCHITECTURES.items()},
    "deepseek lite": {"model_type": "deepseek_v2", **ARCHITECTURES["deepseek_v2"], "q_lora_rank": None},
    "gemma2 27b": {"model_type": "gemma2", **ARCHITECTURES["gemma2"], **GEMMA_27B, "num_hidden_layers": 46},
    "gemma3 27b": {"model_type": "gemma3_text", **ARCHITECTURES["gemma3_text"], **GEMMA_27B, "num_hidden_layers": 62},
}
OTHERS["mistral"]["sliding_window"] = None  # llama.cpp gives Mistral no window


@pytest.mark.parametrize("name", OTHERS)
def test_each_architecture_means_the_same_to_llama_cpp(tmp_path, name):
    model = save_llama(tmp_path, tokenizer=True, **OTHERS[name])
    if name.endswith("27b"):  # only the depth matters, and so many random layers would magnify any rounding
        for layer in model.model.layers[6:]:
            layer.post_attention_layernorm.weight.data[:] = layer.post_feedforward_layernorm.weight.data[:] = -1
        model.save_pretrained(tmp_path)
    path, _ = write_gguf(tmp_path, tmp_path / "model.gguf")
    ids = list(range(10, 50))
    theirs = llama_cpp.Llama(str(path), n_ctx=64, n_threads=1, logits_all=True, type_k=0, type_v=0, verbose=False)
    theirs.eval(ids)
    ours = load(path).decoder(ReferenceShim(), context=64).feed(ids, all_logits=True)
    error = relative_error(theirs.scores[: len(ids)], ours)
    print(f"\n{name}: relative error {error:.2g}")
    assert error < (GELU_IN_F16 if name.startswith(("gemma", "gpt2")) else 2e-5)
