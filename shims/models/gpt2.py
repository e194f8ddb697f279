"""GPT-2: learned positions, layer norms, and a bias on every matmul."""

from typing import Self

from pydantic import Field, model_validator

from registry.ir import Value, named
from shims.models.config import ACTIVATIONS, ActivationName, Config, Epsilon, Size
from shims.models.layers import cached_attention, embedding, head, layer_norm, linear
from shims.models.scope import Chunk, Scope, scoped


class Gpt2Config(Config):
    hidden_size: Size = Field(validation_alias="n_embd")
    num_hidden_layers: Size = Field(validation_alias="n_layer")
    max_position_embeddings: Size = Field(1024, validation_alias="n_positions")
    n_head: Size
    n_inner: Size | None = None
    activation_function: ActivationName = "gelu_new"
    layer_norm_epsilon: Epsilon = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    def scale(self, layer: int) -> float:
        by_width: float = (self.hidden_size // self.n_head) ** -0.5 if self.scale_attn_weights else 1
        return by_width / (layer + 1) if self.scale_attn_by_inverse_layer_idx else by_width

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.hidden_size % self.n_head:
            raise ValueError(f"n_embd is not a multiple of n_head, {self.n_head}")
        return self


def gpt2(s: Scope, c: Gpt2Config, chunk: Chunk) -> Value:
    x = embedding(s / "wte", chunk.tokens, c.vocab_size, c.hidden_size)
    with named("wpe"):
        x = x + embedding(s / "wpe", chunk.positions, c.max_position_embeddings, c.hidden_size)
    for number in range(c.num_hidden_layers):
        x = layer(s / "h" / number, c, chunk, c.scale(number), x)
    x = layer_norm(s / "ln_f", x, c.layer_norm_epsilon)
    return head(s / "lm_head", x, c.vocab_size, s / "wte" if c.tie_word_embeddings else None)


@scoped
def layer(s: Scope, c: Gpt2Config, chunk: Chunk, scale: float, x: Value) -> Value:
    x = x + attention(s / "attn", c, chunk, scale, layer_norm(s / "ln_1", x, c.layer_norm_epsilon))
    return x + mlp(s / "mlp", c, layer_norm(s / "ln_2", x, c.layer_norm_epsilon))


@scoped
def attention(s: Scope, c: Gpt2Config, chunk: Chunk, scale: float, x: Value) -> Value:
    heads = s.b.reshape(linear(s / "c_attn", x, 3 * c.hidden_size, bias=True), (chunk.rows, 3 * c.n_head, -1))
    queries, keys, values = (s.b.slice(heads, 1, part * c.n_head, (part + 1) * c.n_head) for part in range(3))
    return linear(s / "c_proj", cached_attention(s, chunk, queries, keys, values, scale), c.hidden_size, bias=True)


@scoped
def mlp(s: Scope, c: Gpt2Config, x: Value) -> Value:
    wide = linear(s / "c_fc", x, c.n_inner or 4 * c.hidden_size, bias=True)
    return linear(s / "c_proj", s.b.activate(wide, ACTIVATIONS[c.activation_function]), c.hidden_size, bias=True)
