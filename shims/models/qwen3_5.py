"""Qwen3.5's text model: gated delta layers, with gated attention in place of every fourth."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from registry.ir import Value
from registry.ops import Sigmoid
from shims.models.config import Positive, Size
from shims.models.delta import DeltaConfig, gated_delta
from shims.models.gemma2 import offset_norm
from shims.models.layers import Angles, cached_attention, embedding, head, linear, rotary, rotated
from shims.models.scope import Chunk, Scope, scoped


class Qwen35Config(DeltaConfig):
    head_dim: Size = 256
    partial_rotary_factor: Annotated[Positive, Field(le=1)] = 0.25
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Size = 4
    attn_output_gate: Literal[True] = True

    def attends(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval == 0
        return self.layer_types[layer] == "full_attention"

    @field_validator("rope_scaling", mode="before")
    @classmethod
    def _one_axis(cls, scaling: object) -> object:
        """The pairs are shared out among time, height and width. In a text, all three are the position."""
        if not isinstance(scaling, dict):
            return scaling
        return {name: value for name, value in scaling.items() if name not in ("mrope_section", "mrope_interleaved")}

    @model_validator(mode="after")
    def _a_type_for_each_layer(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types names {len(self.layer_types)} layers, not {self.num_hidden_layers}")
        return self


def qwen3_5(root: Scope, c: Qwen35Config, chunk: Chunk) -> Value:
    s = root / "model"
    angles = rotary(s / "rotary_emb", chunk, c.rotated_width, c.rope_theta, c.rope_scaling)
    x = embedding(s / "embed_tokens", chunk.tokens, c.vocab_size, c.hidden_size)
    for number in range(c.num_hidden_layers):
        x = layer(s / "layers" / number, c, chunk, angles if c.attends(number) else None, x)
    x = offset_norm(s / "norm", x, c.rms_norm_eps)
    return head(root / "lm_head", x, c.vocab_size, s / "embed_tokens" if c.tie_word_embeddings else None)


@scoped
def layer(s: Scope, c: Qwen35Config, chunk: Chunk, angles: Angles | None, x: Value) -> Value:
    """One that has angles attends."""
    normed = offset_norm(s / "input_layernorm", x, c.rms_norm_eps)
    if angles:
        x = x + gated_attention(s / "self_attn", c, chunk, angles, normed)
    else:
        x = x + gated_delta(s / "linear_attn", c, chunk, normed)
    return x + c.feed_forward(s, offset_norm(s / "post_attention_layernorm", x, c.rms_norm_eps))


@scoped
def gated_attention(s: Scope, c: Qwen35Config, chunk: Chunk, angles: Angles, x: Value) -> Value:
    """Each query head comes with a gate for its result."""

    def heads(name: str, count: int, width: int = c.head_width) -> Value:
        return s.b.reshape(linear(s / name, x, count * width, c.attention_bias), (chunk.rows, count, width))

    def turned(norm: str, heads: Value) -> Value:
        return rotated(s, offset_norm(s / norm, heads, c.rms_norm_eps), angles)

    both = heads("q_proj", c.num_attention_heads, 2 * c.head_width)
    queries, gates = turned("q_norm", s.b.slice(both, 2, stop=c.head_width)), s.b.slice(both, 2, start=c.head_width)
    keys = turned("k_norm", heads("k_proj", c.key_heads))
    mixed = cached_attention(s, chunk, queries, keys, heads("v_proj", c.key_heads))
    return linear(s / "o_proj", mixed * Sigmoid(s.b.reshape(gates, mixed.type.shape)), c.hidden_size, c.output_bias)
