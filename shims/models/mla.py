"""Multi-head latent attention (MLA): it caches a latent row for each token, in place of every head's key and value."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from numerics import Tensor
from registry.ir import Value, named
from shims.models.config import Config, Epsilon, Size
from shims.models.layers import Angles, linear, rms_norm
from shims.models.rope import Default, Scaling, Theta, Yarn
from shims.models.scope import Chunk, Scope, scoped


class LatentConfig(Config):
    num_attention_heads: Size
    q_lora_rank: Size | None
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Annotated[Size, Field(multiple_of=2)]
    qk_head_dim: Size | None = None
    """transformers writes out the sum of the two above, and never reads it."""
    v_head_dim: Size
    attention_bias: bool = False
    latent_norm_eps: Epsilon = 1e-6
    rope_theta: Theta = 10000
    rope_scaling: Scaling = Default()
    rope_interleave: bool = True

    @property
    def scale(self) -> float:
        """Of the scores. Under YaRN, `mscale_all_dim` makes whole queries and keys larger."""
        yarn = self.rope_scaling
        growth = yarn.growth(yarn.mscale_all_dim or 0) if isinstance(yarn, Yarn) else 1
        return float(growth**2 * (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5)


@scoped
def latent_attention(s: Scope, c: LatentConfig, chunk: Chunk, angles: Angles, x: Value) -> Value:
    b, heads, plain, rank, rotated = s.b, c.num_attention_heads, c.qk_nope_head_dim, c.kv_lora_rank, c.qk_rope_head_dim

    def turned(part: Value, count: int) -> Value:
        """Interleaved pairs are parted first. Queries and keys are parted alike, so no score changes."""
        if c.rope_interleave:
            part = b.transpose(b.reshape(part, (chunk.rows, count, rotated // 2, 2)), (0, 1, 3, 2))
        return b.rotate(b.reshape(part, (chunk.rows, count, rotated)), *angles)

    if c.q_lora_rank is None:
        queries = linear(s / "q_proj", x, heads * (plain + rotated))
    else:
        low = linear(s / "q_a_proj", x, c.q_lora_rank, c.attention_bias)
        queries = linear(
            s / "q_b_proj", rms_norm(s / "q_a_layernorm", low, c.latent_norm_eps), heads * (plain + rotated)
        )
    queries = b.reshape(queries, (chunk.rows, heads, -1))
    queries = b.concat([b.slice(queries, 2, stop=plain), turned(b.slice(queries, 2, start=plain), heads)])

    both = linear(s / "kv_a_proj_with_mqa", x, rank + rotated, c.attention_bias)
    compressed = rms_norm(s / "kv_a_layernorm", b.slice(both, 1, stop=rank), c.latent_norm_eps)
    shared = b.reshape(turned(b.slice(both, 1, start=rank), 1), (chunk.rows, rotated))
    cache = b.state(f"{s.name}.latents", (chunk.capacity, rank + rotated), role="cache")
    latents = b.update(cache, b.scatter(cache, chunk.slots, b.concat([compressed, shared])))

    key_weight, value_weight = _halves(s, c)
    mixed = b.latent_attention(queries, latents, key_weight, value_weight, chunk.start, chunk.stop, c.scale)
    return linear(s / "o_proj", b.reshape(mixed, (chunk.rows, -1)), c.hidden_size, c.attention_bias)


def _halves(s: Scope, c: LatentConfig) -> tuple[Value, Value]:
    """The key weight and the value weight. Newer GGUF files have them apart; elsewhere they alternate, by head."""
    heads, plain, rank = c.num_attention_heads, c.qk_nope_head_dim, c.kv_lora_rank
    both = plain + c.v_head_dim
    if "k_b_proj.weight" in s:
        return s.tensor("k_b_proj.weight", heads * plain, rank), s.tensor("v_b_proj.weight", heads * c.v_head_dim, rank)
    whole = s.weights.take(s.key("kv_b_proj.weight"), (heads * both, rank))

    def half(name: str, start: int, stop: int) -> Value:
        rows = Tensor.stacked([whole.between(head * both + start, head * both + stop) for head in range(heads)])
        with named(s.key(f"kv_b_proj.{name}")):
            return s.b.constant(replace(rows, shape=(rows.rows, rank), identity=(whole, name)))

    return half("keys", 0, plain), half("values", plain, both)
