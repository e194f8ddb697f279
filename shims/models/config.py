"""The settings that every decoder-only model has, and what becomes of those that we don't know."""

import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, model_validator

from registry.ops.activations import Activation

Size: TypeAlias = Annotated[int, Field(gt=0, lt=1 << 31, strict=True)]
Positive: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Epsilon: TypeAlias = Annotated[float, Field(ge=0, allow_inf_nan=False)]
ActivationName: TypeAlias = Literal["silu", "swish", "relu", "gelu", "gelu_new", "gelu_pytorch_tanh"]

ACTIVATIONS: Mapping[ActivationName, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

_ARITHMETIC = re.compile(
    r"(^|_)(rope|rotary|alibi|attn|attention|window|qk|qkv|act|activation|norm|layernorm|bias|residual|logits?"
    r"|softcapping|clip|scale|scaling|scalar|multiplier|experts?|moe|quantization|quant|compression|lora)(_|$)"
)
"""Tools leave all kinds of notes in a config. A field with one of these words in its name is no mere note."""

_HARMLESS = re.compile(
    r"dropout|pdrop|implementation|upcast|^output_|^summary_|flash|memory_efficient|^max_window_layers$"
)
_NEUTRAL_AT_ONE = re.compile(r"factor|multiplier|scale|scaling")


class Config(BaseModel):
    """Fields are named as in config.json. One that we don't know is refused if it may change the result."""

    model_config = ConfigDict(frozen=True, extra="allow")

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Size
    max_position_embeddings: Size = 2048
    tie_word_embeddings: bool = True

    @model_validator(mode="after")
    def _refuse_unknown_arithmetic(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if _changes_result(name, value):
                raise ValueError(f"{name} = {reprlib.repr(value)} may change the result, and is not supported")
        return self


def _changes_result(name: str, value: object) -> bool:
    if name == "layer_types" and isinstance(value, list):
        return any(kind != "full_attention" for kind in value)
    if name == "is_causal":
        return value is False
    neutral = value is None or value is False or (value == 1 and _NEUTRAL_AT_ONE.search(name))
    return bool(_ARITHMETIC.search(name)) and not neutral and not _HARMLESS.search(name)
