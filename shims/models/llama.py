"""Llama, and the models that share its shape, such as SmolLM and TinyLlama."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from registry.node import Value
from registry.ops.composite import Activation
from shims.models.config import Config, Positive, Size
from shims.models.layers import cached_attention, embedding, head, linear, rms_norm, rotary
from shims.models.rope import Default, Scaling
from shims.models.scope import Chunk, Scope, scoped

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class LlamaConfig(Config):
    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Literal["silu", "swish", "relu", "gelu", "gelu_new", "gelu_pytorch_tanh"] = "silu"
    rms_norm_eps: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1e-6
    rope_theta: Annotated[Positive, Field(gt=1)] = 10000
    rope_scaling: Scaling = Default()
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.num_attention_heads % self.key_heads:
            raise ValueError(f"num_attention_heads is not a multiple of num_key_value_heads, {self.key_heads}")
        if not self.head_width or self.head_width % 2:
            raise ValueError(f"head_dim is {self.head_width}, but rotation needs an even width")
        return self


def llama(root: Scope, c: LlamaConfig, chunk: Chunk) -> Value:
    s = root / "model"
    angles = rotary(s / "rotary_emb", chunk, c.head_width, c.rope_theta, c.rope_scaling)
    x = embedding(s / "embed_tokens", chunk.tokens, c.vocab_size, c.hidden_size)
    for number in range(c.num_hidden_layers):
        x = layer(s / "layers" / number, c, chunk, angles, x)
    x = rms_norm(s / "norm", x, c.rms_norm_eps)
    return head(root / "lm_head", x, c.vocab_size, s / "embed_tokens" if c.tie_word_embeddings else None)


@scoped
def layer(s: Scope, c: LlamaConfig, chunk: Chunk, angles: tuple[Value, Value], x: Value) -> Value:
    x = x + attention(s / "self_attn", c, chunk, angles, rms_norm(s / "input_layernorm", x, c.rms_norm_eps))
    return x + mlp(s / "mlp", c, rms_norm(s / "post_attention_layernorm", x, c.rms_norm_eps))


@scoped
def attention(s: Scope, c: LlamaConfig, chunk: Chunk, angles: tuple[Value, Value], x: Value) -> Value:
    def heads(name: str, count: int) -> Value:
        return s.b.reshape(linear(s / name, x, count * c.head_width, c.attention_bias), (chunk.rows, count, -1))

    queries = s.b.rotate(heads("q_proj", c.num_attention_heads), *angles)
    keys = s.b.rotate(heads("k_proj", c.key_heads), *angles)
    mixed = cached_attention(s, chunk, queries, keys, heads("v_proj", c.key_heads))
    return linear(s / "o_proj", mixed, c.hidden_size, c.attention_bias)


@scoped
def mlp(s: Scope, c: LlamaConfig, x: Value) -> Value:
    gate, up = (linear(s / name, x, c.intermediate_size, c.mlp_bias) for name in ("gate_proj", "up_proj"))
    return linear(s / "down_proj", s.b.activate(gate, ACTIVATIONS[c.hidden_act]) * up, c.hidden_size, c.mlp_bias)
