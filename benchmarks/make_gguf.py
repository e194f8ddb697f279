"""Convert a Hugging Face model to a Q8_0 or Q4_0 GGUF file that llama.cpp loads.

    python benchmarks/make_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct q8_0 smollm2-135m-q8_0.gguf

The gguf and safetensors packages do the reading, naming, quantizing and writing, so the result also tests our reader.
"""

import argparse
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, TypeAlias

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

from numerics.dtypes import Array
from numerics.errors import ShimsError
from shims.checkpoints import hub
from shims.checkpoints.files import read_json, read_text

Store: TypeAlias = Callable[[str, Array], tuple[Array, Type]]
"""From a tensor's Hugging Face name and f32 values, with a matrix as [out, in], its stored rows and their type."""

Json: TypeAlias = Mapping[str, Any]

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "gpt2": gguf.MODEL_ARCH.GPT2,
}


def make_gguf(source: str | Path, format: Literal["q8_0", "q4_0"], path: Path) -> Path:
    """Matrices take `format`, except that the output head stays Q8_0. Vectors and learned positions stay F32."""
    folder = Path(source)
    if isinstance(source, str) and not folder.exists() and hub.is_id(source):
        folder = hub.fetch(source)
    tied = read_json(folder / "config.json").get("tie_word_embeddings", True)
    head = ("embed_tokens.weight", "wte.weight") if tied else ("lm_head.weight",)

    def store(name: str, values: Array) -> tuple[Array, Type]:
        if values.ndim == 1 or name.endswith("wpe.weight"):
            return values, Type.F32
        kind = Type.F16 if values.shape[1] % 32 else Type.Q8_0 if name.endswith(head) else Type[format.upper()]
        return gguf.quantize(values, kind), kind

    label = gguf.LlamaFileType[f"MOSTLY_{format.upper()}"]
    return convert(folder, path, store, metadata={"general.file_type": int(label)})


def convert(folder: Path, path: Path, store: Store, metadata: Json | None = None, tensors_per_part: int = 0) -> Path:
    """Write `folder` as GGUF, with its tokenizer if it has one. Gives the file, or the first of the parts."""
    config: Json = read_json(folder / "config.json")
    if (model_type := config.get("model_type")) not in ARCHITECTURES:
        raise ShimsError(f"{folder}: only {', '.join(ARCHITECTURES)} models can be converted, not {model_type}")
    architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[model_type]]
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as scratch:
        writer = gguf.GGUFWriter(Path(scratch, path.name), architecture, split_max_tensors=tensors_per_part)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        (_add_gpt2_config if model_type == "gpt2" else _add_config)(writer, config)
        _add_tokenizer(writer, folder, config["vocab_size"])
        for key, value in (metadata or {}).items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        _add_tensors(writer, folder, config, store)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        written = [part.replace(path.parent / part.name) for part in sorted(Path(scratch).iterdir())]
    return written[0]


def _head_width(config: Json) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _add_gpt2_config(writer: gguf.GGUFWriter, config: Json) -> None:
    _require(config, activation_function="gelu_new", scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
    writer.add_block_count(config["n_layer"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])


def _require(config: Json, **assumed: object) -> None:
    """GGUF has no keys for these settings."""
    for name, value in assumed.items():
        if config.get(name, value) != value:
            raise ShimsError(f"{name} = {config[name]!r} cannot be converted: GGUF's readers assume {value!r}")


def _add_gemma_config(writer: gguf.GGUFWriter, config: Json) -> None:
    second, layers = config["model_type"] == "gemma2", config["num_hidden_layers"]
    period, is_27b = (2, layers == 46) if second else (6, layers == 62)
    _require(
        config,
        query_pre_attn_scalar=config["hidden_size"] // config["num_attention_heads"] if is_27b else _head_width(config),
        layer_types=["sliding_attention" if (n + 1) % period else "full_attention" for n in range(layers)],
    )
    if second:
        writer.add_attn_logit_softcapping(config["attn_logit_softcapping"] or 0)
    else:
        local = config.get("rope_parameters", {}).get("sliding_attention", {})
        _require(local, rope_type="default")
        writer.add_rope_freq_base_swa(local.get("rope_theta") or config.get("rope_local_base_freq", 10000.0))
    writer.add_final_logit_softcapping(config.get("final_logit_softcapping") or 0)


def _add_config(writer: gguf.GGUFWriter, config: Json) -> None:
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(_head_width(config))
    writer.add_value_length(_head_width(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(_head_width(config))
    _require(config, use_sliding_window=False)
    if config.get("sliding_window") and not config["model_type"].startswith("qwen"):
        writer.add_sliding_window(config["sliding_window"])
    if config["model_type"].startswith("gemma"):
        _add_gemma_config(writer, config)

    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = rope.get("full_attention", rope)
    _require({**config, **rope}, partial_rotary_factor=1)
    theta = rope.get("rope_theta") or config.get("rope_theta", 10000.0)
    writer.add_rope_freq_base(theta)
    match scheme := rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            pass
        case "linear" | "yarn":
            writer.add_rope_scaling_type(gguf.RopeScalingType(scheme))
            writer.add_rope_scaling_factor(rope["factor"])
            if scheme == "yarn":
                writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        case "llama3":
            writer.add_tensor("rope_freqs.weight", _llama3_divisors(rope, theta, _head_width(config)))
        case _:
            raise ShimsError(f"rotary scaling {scheme!r} cannot be converted")


def _llama3_divisors(rope: Json, theta: float, width: int) -> Array:
    """Pairs that turn seldom within the trained context are slowed by `factor`; those that turn often are not."""
    turns = rope["original_max_position_embeddings"] * theta ** (-np.arange(0, width, 2) / width) / (2 * np.pi)
    share = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    return np.asarray(1 / share, np.float32)


def _add_tensors(writer: gguf.GGUFWriter, folder: Path, config: Json, store: Store) -> None:
    architecture = ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config.get("num_hidden_layers") or config["n_layer"])
    for shard in sorted(folder.glob("*.safetensors")):
        for name, values in load_file(shard).items():
            if name.endswith((".attn.bias", ".attn.masked_bias")):  # GPT-2's causal mask
                continue
            if (theirs := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
                raise ShimsError(f"{shard}: GGUF has no name for {name}")
            rows, kind = store(name, np.ascontiguousarray(values.T if ".c_" in name else values, np.float32))
            if config["model_type"].startswith("gemma") and name.endswith("norm.weight"):
                rows = rows + 1
            if architecture is gguf.MODEL_ARCH.LLAMA and (".q_proj." in name or ".k_proj." in name):
                # llama.cpp rotates neighbours, where transformers rotates row i of a head with row i + half.
                half = _head_width(config) // 2
                rows = rows[np.arange(len(rows)).reshape(-1, 2, half).transpose(0, 2, 1).ravel()]
            writer.add_tensor(theirs, rows, raw_dtype=kind)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    if not (folder / "tokenizer.json").exists():
        writer.add_tokenizer_model("no_vocab")
        return
    spec: Json = read_json(folder / "tokenizer.json")
    config: Json = read_json(folder / "tokenizer_config.json")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer_name(folder, spec))

    entries = [(f"[PAD{id}]", gguf.TokenType.UNUSED) for id in range(size)]
    for token, id in spec["model"]["vocab"].items():
        entries[id] = token, gguf.TokenType.NORMAL
    for added in spec["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = added["content"], kind
    tokens = [token for token, _ in entries]
    writer.add_token_list(tokens)
    writer.add_token_types([kind for _, kind in entries])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in spec["model"]["merges"]])

    for role, add in ("bos", writer.add_bos_token_id), ("eos", writer.add_eos_token_id):
        if token := config.get(f"{role}_token"):
            add(tokens.index(token if isinstance(token, str) else token["content"]))
    writer.add_add_bos_token(config.get("add_bos_token", '"SpecialToken"' in json.dumps(spec["post_processor"])))
    separate = folder / "chat_template.jinja"
    if template := read_text(separate) if separate.exists() else config.get("chat_template"):
        writer.add_chat_template(template)


def _pre_tokenizer_name(folder: Path, spec: Json) -> str:
    """The common byte-level tokenizers differ in how they cut digits."""
    steps = json.dumps(spec["pre_tokenizer"])
    marks = {'"Digits"': "smollm", r"|\\p{N}{1,3}|": "llama-bpe", r"|\\p{N}|": "qwen2"}
    known = [name for mark, name in marks.items() if mark in steps]
    if '"ByteLevel"' not in steps or (not known and '"Sequence"' in steps):
        raise ShimsError(f"{folder}: only the tokenizers of GPT-2, SmolLM, Llama 3 and Qwen2 can be converted")
    return known[0] if known else "gpt-2"


def main() -> None:
    parser = argparse.ArgumentParser(description="Convert a Hugging Face model to GGUF.")
    parser.add_argument("source", help="a folder or a hub id")
    parser.add_argument("format", choices=["q8_0", "q4_0"])
    parser.add_argument("path", type=Path, help="the file to write")
    arguments = parser.parse_args()
    try:
        print(make_gguf(arguments.source, arguments.format, arguments.path))
    except ShimsError as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
