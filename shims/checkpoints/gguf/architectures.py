"""What llama.cpp's converter does to each architecture's tensors, undone."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from numerics.dtypes import Array, Bytes
from numerics.formats import WeightFormat
from numerics.tensor import Tensor
from shims.checkpoints.gguf.config import Settings, attention_shape, decoder_config
from shims.checkpoints.gguf.metadata import Metadata


@dataclass(frozen=True)
class Architecture:
    model_type: str
    pairs_adjacent: bool = False
    """Query and key rows are reordered so that the two of each rotated pair are neighbours."""


ARCHITECTURES = {
    "llama": Architecture("llama", pairs_adjacent=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
}

_MODEL_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_NAME = re.compile(r"(blk\.(?P<layer>[0-9]+)\.)?(?P<module>\w+)\.(?P<kind>weight|bias)")
_ROTATED = re.compile(r"blk\.[0-9]+\.attn_(?P<which>[qk])\.(weight|bias)")


def translate(metadata: Metadata, stored: Mapping[str, Tensor]) -> tuple[dict[str, object], dict[str, Tensor]]:
    """The config and the tensors. An architecture that we don't know gets only its name as `model_type`."""
    name = metadata.need("general.architecture", str)
    if (architecture := ARCHITECTURES.get(name)) is None:
        return {"model_type": name}, dict(stored)
    settings = Settings(metadata, name)
    heads, key_heads, width, rotated = attention_shape(settings)

    tensors: dict[str, Tensor] = {}
    for theirs, tensor in stored.items():
        if architecture.pairs_adjacent and (match := _ROTATED.fullmatch(theirs)):
            count = heads if match["which"] == "q" else key_heads
            if len(tensor.shape) > 2 or tensor.shape[:1] != (count * width,):
                raise metadata.error(f"tensor {theirs!r} of shape {tensor.shape} is not {count} heads of {width}")
            if len(tensor.shape) == 1 and isinstance(tensor.format, WeightFormat) and tensor.format.quantized:
                raise metadata.error(f"tensor {theirs!r} is a vector stored as {tensor.format}; it must be float")
            tensor = _pairs_apart(tensor, width, rotated)
        if tensors.setdefault(ours := _renamed(theirs), tensor) is not tensor:
            raise metadata.error(f"two tensors stand for {ours!r}")
    return {"model_type": architecture.model_type, **decoder_config(settings, tensors)}, tensors


def _renamed(name: str) -> str:
    if match := _NAME.fullmatch(name):
        layer, module, kind = match.group("layer", "module", "kind")
        if layer is None and module in _MODEL_NAMES:
            return f"{_MODEL_NAMES[module]}.{kind}"
        if layer is not None and module in _LAYER_NAMES:
            return f"model.layers.{layer}.{_LAYER_NAMES[module]}.{kind}"
    return name


def _pairs_apart(tensor: Tensor, width: int, rotated: int) -> Tensor:
    """Within each head, the first of every rotated pair, then the second of every pair, then the rest."""

    def reordered(rows: Array, count: int) -> Bytes:
        """`count` whole heads."""
        heads = rows.reshape(count, width, rows.size // (count * width))
        return np.hstack([heads[:, 0:rotated:2], heads[:, 1:rotated:2], heads[:, rotated:]]).reshape(rows.shape)

    def read(start: int, stop: int) -> Bytes:
        if start == stop or not tensor.nbytes:
            return tensor.read(start, stop)
        if len(tensor.shape) == 1:
            return reordered(tensor.read(0, 1), tensor.width // width)
        first, last = start // width, -(-stop // width)
        rows = reordered(tensor.read(first * width, last * width), last - first)
        return rows[start - first * width : stop - first * width]

    return Tensor(tensor.shape, tensor.format, read)
