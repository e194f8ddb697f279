"""Gemma 2: a norm on each side of every block, a window in every other layer, and soft caps on scores and logits."""

from collections.abc import Callable

from registry.ir import Value, named
from registry.ops import Tanh
from registry.ops.activations import Activation
from shims.models.config import ACTIVATIONS, ActivationName, Positive, Size
from shims.models.layers import Angles, embedding, head, rotary
from shims.models.llama import Norm, attention, mlp
from shims.models.mistral import MistralConfig
from shims.models.scope import Chunk, Scope, scoped


class Gemma2Config(MistralConfig):
    head_dim: Size = 256
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = 50
    final_logit_softcapping: Positive | None = 30
    sliding_window_size: Size | None = None
    """The first releases repeat `sliding_window` under this name, which nothing reads."""

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.hidden_activation]

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0


def gemma2(root: Scope, c: Gemma2Config, chunk: Chunk) -> Value:
    angles = rotary(root / "model" / "rotary_emb", chunk, c.rotated_width, c.rope_theta, c.rope_scaling)
    return gemma(root, c, chunk, lambda _: angles, head_norm=None)


def gemma(
    root: Scope, c: Gemma2Config, chunk: Chunk, angles_of: Callable[[int], Angles], head_norm: Norm | None
) -> Value:
    s = root / "model"
    with named("embed_tokens"):
        x = embedding(s / "embed_tokens", chunk.tokens, c.vocab_size, c.hidden_size) * c.hidden_size**0.5
    for number in range(c.num_hidden_layers):
        x = layer(s / "layers" / number, c, chunk.within(c.window(number)), angles_of(number), x, head_norm)
    x = offset_norm(s / "norm", x, c.rms_norm_eps)
    logits = head(root / "lm_head", x, c.vocab_size, s / "embed_tokens" if c.tie_word_embeddings else None)
    with named("lm_head"):
        return Tanh(logits / cap) * cap if (cap := c.final_logit_softcapping) else logits


@scoped
def layer(s: Scope, c: Gemma2Config, chunk: Chunk, angles: Angles, x: Value, head_norm: Norm | None) -> Value:
    def norm(name: str, x: Value) -> Value:
        return offset_norm(s / f"{name}_layernorm", x, c.rms_norm_eps)

    scale, cap = c.query_pre_attn_scalar**-0.5, c.attn_logit_softcapping
    x = x + norm(
        "post_attention", attention(s / "self_attn", c, chunk, angles, norm("input", x), head_norm, scale, cap)
    )
    return x + norm("post_feedforward", mlp(s / "mlp", c, norm("pre_feedforward", x)))


@scoped
def offset_norm(s: Scope, x: Value, eps: float) -> Value:
    """The weight is the gain less one."""
    return s.b.rms_norm(x, s.tensor("weight", x.type.capacity[-1]) + 1, eps)
