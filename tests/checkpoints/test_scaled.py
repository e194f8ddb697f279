"""Checkpoints in fp8 and NVFP4, quantized and dequantized by transformers, torchao and the gguf package."""

import json
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torchao.quantization import Float8Tensor, PerRow, PerTensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from shims import ReferenceShim, ShimsError, load, plan
from shims.checkpoints import fp8, open_checkpoint
from shims.checkpoints.files import Source
from tests.support.architectures import ARCHITECTURES
from tests.support.checkpoints import save_llama, write_gguf

TOKENS = np.arange(5, 12)
FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"}
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": FLOAT8}}}


def in_blocks(block, **fields):
    """Gives the config, and a function from a named matrix to its stored tensors and the values that they stand for."""
    config = transformers.FineGrainedFP8Config(weight_block_size=block, **fields)
    quantizer = SimpleNamespace(quantization_config=config)

    def quantize(name, weight):  # transformers takes only whole blocks, so ragged ones are padded for it
        rows, width = weight.shape
        padded = torch.nn.functional.pad(weight, (0, -width % block[1], 0, -rows % block[0]))
        (_, codes), (key, scales) = Fp8Quantize(quantizer).convert({name: padded}).items()
        values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        return {name: codes[:rows, :width].contiguous(), key: scales}, values[:rows, :width]

    return config.to_dict(), quantize


def by_torchao(config, granularity, shape, dtype=torch.float8_e4m3fn):
    def quantize(name, weight):
        theirs = Float8Tensor.from_hp(weight, dtype, granularity)
        beside = {f"{name}_scale": theirs.scale.reshape(shape), name.replace(".weight", ".input_scale"): torch.ones(1)}
        return {name: theirs.qdata, **beside}, theirs.dequantize()

    return config, quantize


def save_quantized(folder, scheme, model_type="llama", edit=lambda tensors: None):
    """Gives transformers' model of the values that the checkpoint stands for, and those values."""
    save_llama(folder, model_type=model_type, **{**ARCHITECTURES.get(model_type, {}), "num_hidden_layers": 2})
    (stated, quantize), file = scheme, folder / "model.safetensors"
    stored, values = safetensors.torch.load_file(file), safetensors.torch.load_file(file)
    for name in [name for name in values if ("_proj" in name or ".experts." in name) and values[name].ndim == 2]:
        tensors, values[name] = quantize(name, values[name].clone())
        stored |= tensors
    safetensors.torch.save_file({name: x.contiguous() for name, x in values.items()}, folder / "plain.safetensors")
    (folder / "plain.safetensors").replace(file)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    edit(stored)
    safetensors.torch.save_file(stored, folder / "quantized.safetensors")
    (folder / "quantized.safetensors").replace(file)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))
    return oracle, values


def assert_same_logits(model, oracle):
    made = plan(model.graph(len(TOKENS), context=8, all_logits=True), ReferenceShim())
    logits = made.run({"tokens": TOKENS, "positions": np.arange(7), "slots": np.arange(7)})["logits"]
    np.testing.assert_allclose(logits, oracle(torch.tensor(TOKENS)[None]).logits[0].detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "scheme", "format"),
    [
        ("qwen3", in_blocks((32, 32)), "fp8"),
        ("llama", in_blocks((48, 64)), "fp8"),
        ("llama", in_blocks((128, 128), scale_fmt="ue8m0"), "fp8"),
        ("llama", in_blocks((16, 24)), "f32"),
        ("qwen3_moe", in_blocks((24, 32)), "fp8"),
        ("deepseek_v3", in_blocks((32, 32)), "fp8"),
        ("llama", by_torchao(COMPRESSED, PerRow(), (-1, 1)), "fp8"),
        ("llama", by_torchao(COMPRESSED, PerTensor(), (1,)), "fp8"),
        ("mixtral", by_torchao({"quant_method": "fp8"}, PerTensor(), ()), "fp8"),
        ("llama", by_torchao({"quant_method": "fbgemm_fp8"}, PerRow(), (-1,), torch.float8_e5m2), "f32"),
    ],
    ids=lambda each: each if isinstance(each, str) else each[0]["quant_method"],
)
def test_fp8_matrices_are_their_codes_times_their_scales(tmp_path, model_type, scheme, format):
    oracle, values = save_quantized(tmp_path, scheme, model_type)
    tensors = fp8.with_scales(open_checkpoint(tmp_path)).tensors
    assert tensors.keys() == values.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(tensor.values(), values[name])
        if len(tensor.shape) == 2 and tensor.rows > 3:
            np.testing.assert_array_equal(tensor.decoded(3, tensor.rows), values[name][3:])
    assert tensors["model.layers.0.self_attn.o_proj.weight"].format == format
    assert_same_logits(load(tmp_path), oracle)


def test_a_stack_of_experts_has_its_own_scales_for_each(tmp_path):
    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 32))
    quantizer = SimpleNamespace(quantization_config=config)
    stored = Fp8Quantize(quantizer).convert({"experts.down_proj": torch.randn(3, 32, 64)})
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config.to_dict()}))
    (tensor,) = fp8.with_scales(open_checkpoint(tmp_path)).tensors.values()
    expected = Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)
    np.testing.assert_array_equal(tensor.values(), expected)
    np.testing.assert_array_equal(tensor.at(2).values(), expected[2])


@pytest.mark.parametrize("block", [(32, 32), (16, 24)])
def test_nothing_is_read_to_count_them_at_their_stored_size(tmp_path, monkeypatch, block):
    save_quantized(tmp_path, in_blocks(block))
    stored = sum(tensor.nbytes for tensor in open_checkpoint(tmp_path).tensors.values())
    read = Source.read

    def headers_only(source, offset, count):
        assert offset <= 8, "a tensor was read"
        return read(source, offset, count)

    monkeypatch.setattr(Source, "read", headers_only)
    tables = 2 * 8 * 4 * 4  # of RoPE
    assert plan(load(tmp_path).graph(1, context=8), ReferenceShim()).memory.weights == pytest.approx(
        stored + tables, abs=8
    )


def test_a_config_alone_is_sized_as_its_checkpoint(tmp_path):
    save_quantized(tmp_path, by_torchao(COMPRESSED, PerRow(), (-1, 1)))
    config = tmp_path / "config.json"
    whole, alone = (plan(load(each).graph(1, context=8), ReferenceShim()).memory for each in (tmp_path, config))
    assert alone == whole
    config.write_text(config.read_text().replace("compressed-tensors", "awq"))
    with pytest.raises(ShimsError, match="the quant_method 'awq'"):
        load(config)
    assert plan(load(config, "q4_0").graph(1, context=8), ReferenceShim()).memory.weights < whole.weights


DOWN = "model.layers.1.mlp.down_proj.weight_scale_inv"


@pytest.mark.parametrize(
    ("stated", "edit", "why"),
    [
        ({}, lambda tensors: tensors.pop(DOWN), f"its scale, '{DOWN}' or .* is missing"),
        ({}, lambda tensors: tensors.update({DOWN: torch.ones(2, 5)}), rf"'{DOWN}' is f32\[2, 5\], which is not"),
        ({"weight_block_size": [0, 32]}, len, "weight_block_size"),
        ({"quant_method": "awq"}, len, "the quant_method 'awq'"),
        (COMPRESSED | {"config_groups": {"g": {"weights": {"type": "int", "num_bits": 4}}}}, len, "'int' in 4 bits"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, len, "sparse-24-bitmask"),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, stated, edit, why):
    config, quantize = in_blocks((32, 32))
    save_quantized(tmp_path, (config | stated, quantize), edit=edit)
    with pytest.raises(ShimsError, match=why):
        load(tmp_path)


def test_gguf_nvfp4_takes_in_the_scale_of_each_matrix(tmp_path):
    rng, kind = np.random.default_rng(0), gguf.GGMLQuantizationType.NVFP4
    stored = rng.integers(0, 256, (3, 16, 2, 36), np.uint8)
    stored[..., :4] = np.arange(stored[..., :4].size).reshape(3, 16, 2, 4) % 128
    stored, scales = stored.reshape(3, 16, 72), np.float32([0.3, 1e-4, 7])
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "other")
    writer.add_tensor("plain.weight", stored[0], raw_dtype=kind)
    writer.add_tensor("experts.weight", stored, raw_dtype=kind)
    writer.add_tensor("experts.scale", scales)
    writer.add_tensor("experts.input_scale", scales)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    plain, experts = open_checkpoint(tmp_path / "model.gguf").tensors.values()
    np.testing.assert_array_equal(plain.values(), gguf.dequantize(stored[0], kind))
    np.testing.assert_allclose(experts.values(), gguf.dequantize(stored, kind) * scales[:, None, None], rtol=2**-22)
    assert experts.chip_bytes == stored.nbytes


def test_a_gguf_model_in_nvfp4_gives_the_logits_of_its_decoded_weights(tmp_path):
    save_llama(tmp_path, intermediate_size=128)
    file, oracle = write_gguf(tmp_path, tmp_path / "model.gguf", "nvfp4")
    assert_same_logits(load(file), oracle)
