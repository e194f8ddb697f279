"""Tiny random Llamas against transformers."""

import gguf
import numpy as np
import pytest
import torch

from registry.rewrites.fusion import FUSION
from shims import Knobs, LaneShim, ReferenceShim, load, plan
from tests.models.oracle import logits_of, random_tokens, relative_error, rounded_to
from tests.support.checkpoints import save_llama, write_gguf

F32_ERROR = 2e-5
"""Of the largest logit. The oracle itself computes in f32, its rotary angles included."""

CHIPS = {"reference": ReferenceShim, "lane": lambda: LaneShim(Knobs(activations="dequant", cache_precision="f32"))}

TRAINED = {"original_max_position_embeddings": 32, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
SHAPES = {
    "grouped heads": {},
    "tied head": {"tie_word_embeddings": True},
    "awkward sizes": {
        "vocab_size": 101,
        "hidden_size": 42,
        "intermediate_size": 53,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
    },
    "stated head_dim": {"head_dim": 22, "num_attention_heads": 4, "num_key_value_heads": 1},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "linear scaling": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    "yarn scaling": {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "factor": 8.0, **TRAINED}},
}
FOLDER_ONLY = {
    "llama3 scaling": {"head_dim": 16, "rope_parameters": LLAMA3},
    **{act: {"hidden_act": act} for act in ("relu", "gelu", "gelu_pytorch_tanh")},
}


@pytest.fixture(params=CHIPS)
def shim(request):
    return CHIPS[request.param]()


def assert_agrees(decoder, oracle, bound=F32_ERROR):
    """Fed whole, then in chunks that each give their last row, some of them single tokens."""
    tokens = random_tokens(oracle, 41)
    expected = logits_of(oracle, tokens)
    assert relative_error(expected, decoder.feed(tokens, all_logits=True)) < bound
    decoder.reset()
    stops = np.array([1, 3, 20, 21, 22, 27, 41])
    got = np.stack([decoder.feed(chunk) for chunk in np.split(tokens, stops[:-1])])
    assert relative_error(expected[stops - 1], got) < bound


@pytest.mark.parametrize("shape", SHAPES | FOLDER_ONLY)
def test_a_safetensors_folder(tmp_path, shim, shape):
    oracle = save_llama(tmp_path, **(SHAPES | FOLDER_ONLY)[shape])
    assert_agrees(load(tmp_path).decoder(shim, context=47), oracle)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_gguf_file(tmp_path, shim, shape):
    save_llama(tmp_path, **SHAPES[shape])
    file, oracle = write_gguf(tmp_path, tmp_path / "model.gguf")
    assert_agrees(load(file).decoder(shim, context=47), oracle)


def test_llama3_scaling_stored_as_rope_freqs(tmp_path):
    save_llama(tmp_path, head_dim=16, rope_parameters=LLAMA3)
    file, oracle = write_gguf(tmp_path, tmp_path / "model.gguf")
    assert "rope_freqs.weight" in [tensor.name for tensor in gguf.GGUFReader(file).tensors]
    assert_agrees(load(file).decoder(ReferenceShim()), oracle)


def test_sharded_bf16_weights(tmp_path, shim):
    oracle = save_llama(tmp_path, dtype=torch.bfloat16, max_shard_size="40kB")
    assert_agrees(load(tmp_path).decoder(shim), oracle)


def mixed(name):
    kinds = {"q_proj": "q4_k", "k_proj": "q4_k", "v_proj": "q6_k", "gate_proj": "q4_0", "down_proj": "q5_0"}
    return kinds.get(name.split(".")[-2], "q8_0")


@pytest.mark.parametrize("types", ["f16", "bf16", "q8_0", "q4_0", "q5_0", "q4_k", "q6_k", mixed])
def test_every_stored_format(tmp_path, shim, types):
    save_llama(tmp_path, hidden_size=256, intermediate_size=96 if types is mixed else 256, num_hidden_layers=1)
    file, oracle = write_gguf(tmp_path, tmp_path / "model.gguf", types)
    assert_agrees(load(file).decoder(shim), oracle)


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "f16", "bf16"])
def test_weights_are_encoded_on_request(tmp_path, shim, format):
    oracle = save_llama(tmp_path, intermediate_size=53, attention_bias=True, tie_word_embeddings=True)
    assert_agrees(load(tmp_path, weights=format).decoder(shim), rounded_to(oracle, format))


@pytest.mark.parametrize("count", [256, 257, 515])
def test_a_prompt_longer_than_the_wide_plan(tmp_path, shim, count):
    oracle = save_llama(tmp_path, max_position_embeddings=515, num_hidden_layers=1)
    tokens = random_tokens(oracle, count)
    decoder, expected = load(tmp_path).decoder(shim), logits_of(oracle, tokens)
    assert relative_error(expected[-1], decoder.feed(tokens)) < F32_ERROR
    decoder.reset()
    assert relative_error(expected, decoder.feed(tokens, all_logits=True)) < F32_ERROR


@pytest.mark.parametrize("rule", [rule.name for rule in FUSION] + [own.name for _, own in LaneShim().rules()])
def test_with_each_rule_held(tmp_path, rule):
    oracle = rounded_to(save_llama(tmp_path, attention_bias=True, head_dim=16), "q8_0")
    model = load(tmp_path, weights="q8_0")
    assert_agrees(model.decoder(CHIPS["lane"](), held=[rule]), oracle)
    # Quantized activations and an f16 cache round to 2**-11 at worst, a few times in each of two layers.
    decoder = model.decoder(LaneShim(), held=[rule])
    assert_agrees(decoder, oracle, bound=8 * 2**-11)
    assert not any(d.subject == rule and d.outcome == "fired" for p in decoder.plans.values() for d in p.decisions)


def test_greedy_tokens_are_transformers(tiny, shim):
    folder, oracle = tiny
    prompt = random_tokens(oracle, 9)
    expected = oracle.generate(torch.tensor(prompt)[None], max_new_tokens=40, do_sample=False, eos_token_id=None)
    assert list(load(folder).decoder(shim).generate_ids(prompt, 40, end_ids=())) == expected[0, 9:].tolist()


def test_rows_may_be_different_sequences(tiny):
    folder, oracle = tiny
    a, b = random_tokens(oracle, 3), random_tokens(oracle, 4)
    both = plan(load(folder).graph(rows=7, context=32, all_logits=True), ReferenceShim())
    feed = {"tokens": [*a, *b], "positions": [0, 1, 2, 0, 1, 2, 3], "slots": [20, 21, 22, 5, 6, 7, 8]}
    expected = np.concatenate([logits_of(oracle, a), logits_of(oracle, b)])
    assert relative_error(expected, both.run(feed)["logits"]) < F32_ERROR


def test_unwritten_cache_slots_are_never_read(tiny, shim):
    folder, oracle = tiny
    decoder = load(folder).decoder(shim)
    narrow = decoder.plans["narrow"]
    for state in narrow.graph.states:
        narrow.set_state(state.key, np.full(state.type.capacity, np.nan))
    assert_agrees(decoder, oracle)
