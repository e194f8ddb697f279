import itertools
import re

import gguf
import numpy as np
import pytest
import torch

from numerics import WeightFormat
from shims import ReferenceShim, load
from shims.checkpoints import CheckpointError, open_checkpoint
from tests.checkpoints.raw_gguf import LLAMA, f32, gguf_bytes
from tests.models.oracle import relative_error
from tests.support.architectures import ARCHITECTURES
from tests.support.checkpoints import save_llama, write_gguf


def assert_holds(checkpoint, model):
    weights = dict(model.named_parameters())
    assert checkpoint.tensors.keys() == weights.keys()
    for name, weight in weights.items():
        np.testing.assert_array_equal(checkpoint.tensors[name].values(), weight.detach().numpy(), name, strict=True)


def converted(folder, types="f32", **overrides):
    save_llama(folder, **overrides)
    path, model = write_gguf(folder, folder / "model.gguf", types)
    return open_checkpoint(path), model


@pytest.mark.parametrize("format", [each for each in WeightFormat if each is not WeightFormat.FP8])  # GGUF has none
def test_query_and_key_rows_come_back_in_order_in_every_format(tmp_path, format):
    checkpoint, model = converted(tmp_path, format, hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    assert_holds(checkpoint, model)
    assert checkpoint.tensors["model.layers.0.self_attn.k_proj.weight"].format is format


@pytest.mark.parametrize(
    "overrides",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"head_dim": 12},
        {"num_key_value_heads": 8},
        {"tie_word_embeddings": True},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500000.0}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    ],
    ids=str,
)
def test_a_gguf_file_and_its_folder_are_the_same_checkpoint(tmp_path, overrides):
    checkpoint, model = converted(tmp_path, **overrides)
    assert_holds(checkpoint, model)
    original = open_checkpoint(tmp_path).config
    assert checkpoint.config == {key: original[key] for key in checkpoint.config}
    assert {"head_dim", "rope_theta", "rope_scaling", "rms_norm_eps", "tie_word_embeddings"} < checkpoint.config.keys()


def test_qwen_rows_are_left_alone(tmp_path):
    checkpoint, model = converted(tmp_path, model_type="qwen2")
    assert checkpoint.config["model_type"] == "qwen2"
    assert_holds(checkpoint, model)


def test_any_range_of_reordered_rows(tmp_path):
    checkpoint, model = converted(tmp_path, "q4_0")
    name = "model.layers.1.self_attn.k_proj.weight"
    tensor, expected = checkpoint.tensors[name], model.get_parameter(name).detach().numpy()
    for start in range(tensor.rows + 1):
        for stop in range(start, tensor.rows + 1):
            np.testing.assert_array_equal(tensor.decoded(start, stop), expected[start:stop], strict=True)


def test_only_the_rotated_part_of_a_head_is_reordered(open_gguf):
    keys = LLAMA | {"llama.attention.head_count": 1, "llama.rope.dimension_count": 4}
    checkpoint = open_gguf(keys, [f32("blk.0.attn_q.bias", range(8))])
    assert checkpoint.config["partial_rotary_factor"] == 0.5
    assert checkpoint.tensors["model.layers.0.self_attn.q_proj.bias"].values().tolist() == [0, 2, 1, 3, 4, 5, 6, 7]


def test_each_tensors_own_type_counts_whatever_the_label(tmp_path):
    def q4_k_m(name):
        return "q5_0" if "down_proj" in name else "q6_k" if "v_proj" in name else "q4_k"

    save_llama(tmp_path, hidden_size=256, num_hidden_layers=1)
    path, model = write_gguf(tmp_path, tmp_path / "model.gguf", q4_k_m, metadata={"general.file_type": 15})
    checkpoint = open_checkpoint(path)
    assert_holds(checkpoint, model)
    assert all(t.format == (q4_k_m(name) if t.rows > 1 else "f32") for name, t in checkpoint.tensors.items())


def test_names_we_do_not_translate_are_kept(open_gguf):
    names = ["rope_freqs.weight", "blk.0.novel.weight", "blk.0.output.weight", "attn_q.weight"]
    assert list(open_gguf(LLAMA, [f32(name, [1, 2]) for name in names]).tensors) == names


def test_an_unknown_architecture_comes_through_untranslated(open_gguf):
    checkpoint = open_gguf({"general.architecture": "mamba", "mamba.ssm.state_size": 16}, [f32("output.weight", [1])])
    assert (checkpoint.config, list(checkpoint.tensors)) == ({"model_type": "mamba"}, ["output.weight"])
    assert (checkpoint.tokenizer, checkpoint.end_ids) == (None, frozenset())


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {"num_key_value_heads": 2, "head_dim": 4, "rope_theta": 10000.0, "rope_scaling": None}),
        ({"attention.head_count_kv": [1, 1, 1]}, {"num_key_value_heads": 1}),
        ({"attention.sliding_window": 16}, {"sliding_window": 16}),
        ({"expert_count": 8, "expert_used_count": 2}, {"num_local_experts": 8, "num_experts_per_tok": 2}),
        ({"expert_count": 0, "attention.causal": True}, {"num_local_experts": None}),
        ({"rope.scale_linear": 2.0}, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 2.0}, {"rope_scaling": None}),
        ({"block_count": 3, "nextn_predict_layers": 1}, {"num_hidden_layers": 2}),
        ({"vocab_size": None}, {"vocab_size": 5}),
    ],
    ids=str,
)
def test_settings_are_translated(open_gguf, keys, expected):
    keys = LLAMA | {f"llama.{key}": value for key, value in keys.items()}
    config = open_gguf(keys, [f32("token_embd.weight", np.ones((5, 8)))]).config
    assert {key: config.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("logit_scale", 0.5),
        ("attention.causal", False),
        ("attention.max_alibi_bias", 8.0),
        ("rope.scaling.attn_factor", 1.2),
        ("rope.scaling.type", "longrope"),
        ("rope.dimension_count", 6),
        ("rope.freq_base", float("nan")),
        ("attention.value_length", 2),
        ("attention.head_count", 0),
        ("attention.head_count_kv", [1, 2]),
        ("attention.layer_norm_rms_epsilon", None),
        ("block_count", None),
        ("block_count", -1),
        ("nextn_predict_layers", 1),
        ("rope.scaling.yarn_ext_factor", 0.5),
        ("embedding_length", "8"),
    ],
)
def test_a_setting_we_cannot_honour_is_refused_by_name(open_gguf, key, value):
    with pytest.raises(CheckpointError, match=rf"model\.gguf: .*{re.escape(key)}"):
        open_gguf(LLAMA | {f"llama.{key}": value})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"prism.hadamard.version": 1}, r"prism\.hadamard\.version = 1 may change the result"),
        ({"novel.names": ["a"]}, r"novel\.names = \['a'\] may change the result"),
        ({"general.type": "adapter", "adapter.lora.alpha": 16.0}, "a LoRA adapter"),
    ],
)
def test_so_is_one_outside_the_architectures_own(open_gguf, keys, cause):
    with pytest.raises(CheckpointError, match=cause):
        open_gguf(LLAMA | keys)


def test_notes_are_not_settings(open_gguf):
    notes = {"publisher.quantized_on": "a laptop", "quantize.imatrix.chunks_count": 9, "general.sampling.top_k": 20}
    assert open_gguf(LLAMA | notes).config == open_gguf(LLAMA).config


@pytest.mark.parametrize(
    ("keys", "fields"),
    [
        ({"yarn_truncate": False}, {"truncate": False}),
        ({"yarn_attn_factor": 1.5, "yarn_ext_factor": 1.0}, {"attention_factor": 1.5}),
        ({"yarn_attn_factor": 0.875}, {"attn_factor": 0.875}),
        ({"yarn_attn_factor": 1.0}, {}),
    ],
    ids=str,
)
def test_yarns_keys(open_gguf, keys, fields):
    keys = {f"llama.rope.scaling.{key}": value for key, value in (keys | {"type": "yarn", "factor": 4.0}).items()}
    plain = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    assert open_gguf(LLAMA | keys).config["rope_scaling"] == plain | fields


FUSIONS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


@pytest.mark.parametrize(
    ("fields", "fused"),
    [
        ({"attention_bias": True, "head_dim": 16}, ["attn_qkv"]),
        ({"model_type": "qwen3_5_text", **ARCHITECTURES["qwen3_5_text"]}, FUSIONS),
        ({"model_type": "qwen3_next", **ARCHITECTURES["qwen3_next"]}, ["attn_qkv"]),
    ],
    ids=["llama", "qwen35", "qwen3next"],
)
def test_fused_matrices_draft_blocks_and_listed_recurrent_layers(tmp_path, open_gguf, fields, fused):
    """`make llama-cpp-files` does the same with the converter that writes these."""
    save_llama(tmp_path, **fields)
    path, model = write_gguf(tmp_path, tmp_path / "plain.gguf", "q8_0")
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    prefix = keys["general.architecture"]
    keys |= {f"{prefix}.block_count": 3, f"{prefix}.nextn_predict_layers": 1}
    if "layer_types" in fields:
        keys |= {f"{prefix}.attention.recurrent_layers": [True, False, False], f"{prefix}.full_attention_interval": 4}

    stored = {t.name: ([*t.shape[::-1]], t.tensor_type, t.data.tobytes()) for t in reader.tensors}
    for whole, layer, kind in itertools.product(fused, range(2), ["weight", "bias"]):
        names = [f"blk.{layer}.{part}.{kind}" for part in FUSIONS[whole]]
        if stored.keys() >= {*names}:
            shapes, types, data = zip(*map(stored.pop, names), strict=True)
            shape = [sum(each[0] for each in shapes), *shapes[0][1:]]
            stored[f"blk.{layer}.{whole}.{kind}"] = shape, types[0], b"".join(data)
    assert {*fused} <= {name.split(".")[-2] for name in stored}
    drafts = [f32(f"blk.2.{name}.weight", [1]) for name in ("attn_qkv", "attn_output", "nextn.enorm")]
    checkpoint = open_gguf(keys, [*((name, *rest) for name, rest in stored.items()), *drafts])

    ids = list(range(10, 20))
    logits = load(checkpoint.name).decoder(ReferenceShim(), context=16).feed(ids, all_logits=True)
    assert relative_error(logits, model(torch.tensor([ids])).logits[0].detach().numpy()) < 2e-5
    assert checkpoint.tensors["model.layers.1.self_attn.v_proj.weight"].format == "q8_0"


def test_a_fused_matrix_that_is_too_small_is_refused(open_gguf):
    with pytest.raises(CheckpointError, match=r"attn_qkv\.weight' of shape \(16, 8\) cannot hold attn_q, attn_k"):
        open_gguf(LLAMA, [f32(f"blk.0.{name}.weight", np.ones((16, 8))) for name in ("attn_qkv", "attn_output")])


def test_queries_that_are_not_whole_heads_are_refused(open_gguf):
    with pytest.raises(CheckpointError, match=r"attn_q\.weight' of shape \(6, 8\) is not 2 heads of 4"):
        open_gguf(LLAMA, [f32("blk.0.attn_q.weight", np.ones((6, 8)))])


def test_a_split_file_opens_from_any_part_and_a_missing_part_is_named(tmp_path):
    save_llama(tmp_path, tokenizer=True)
    _, model = write_gguf(tmp_path, tmp_path / "tiny.gguf", "q8_0", tensors_per_part=8)
    first, second, third = parts = sorted(tmp_path.glob("*.gguf"))
    for part in parts:
        checkpoint = open_checkpoint(part)
        assert_holds(checkpoint, model)
        assert checkpoint.tokenizer.has_chat_template

    second.rename(tmp_path / "renamed.gguf")
    with pytest.raises(CheckpointError, match=r"missing 1 of 3 parts: tiny-00002-of-00003\.gguf"):
        open_checkpoint(first)
    with pytest.raises(CheckpointError, match=r"renamed\.gguf: one of 3 parts"):
        open_checkpoint(tmp_path / "renamed.gguf")
    second.write_bytes(third.read_bytes())
    with pytest.raises(CheckpointError, match=r"00002-of-00003\.gguf: .* part 2 of 3"):
        open_checkpoint(first)


@pytest.mark.parametrize(
    ("second", "cause"), [([], "should hold 2 tensors, but hold 1"), ([f32("a", [2])], "'a' is also in an earlier")]
)
def test_parts_that_do_not_belong_together(tmp_path, second, cause):
    for number, tensors in enumerate([[f32("a", [1])], second]):
        keys = LLAMA | {"split.no": number, "split.count": 2, "split.tensors.count": 2}
        (path := tmp_path / f"m-0000{number + 1}-of-00002.gguf").write_bytes(gguf_bytes(keys, tensors))
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(path)
