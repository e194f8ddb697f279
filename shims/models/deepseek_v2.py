"""DeepSeek-V2: MLA, a few dense layers, and then MoE layers with shared experts."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from registry.ir import Value
from shims.models.config import ACTIVATIONS, ActivationName, Epsilon, Positive, Size
from shims.models.layers import Angles, embedding, gated_mlp, head, rms_norm, rotary
from shims.models.mla import LatentConfig, latent_attention
from shims.models.moe import Routing, moe
from shims.models.scope import Chunk, Scope, scoped

Count = Annotated[int, Field(ge=0, lt=1 << 31, strict=True)]


class DeepseekV2Config(LatentConfig):
    tie_word_embeddings: bool = False
    intermediate_size: Size
    hidden_act: ActivationName = "silu"
    rms_norm_eps: Epsilon = 1e-6
    mlp_bias: bool = False
    first_k_dense_replace: Count = 0
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Size
    n_routed_experts: Size
    n_shared_experts: Count | None
    num_experts_per_tok: Size
    n_group: Size | None = None
    topk_group: Size | None = None
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "greedy"
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    norm_topk_prob: bool = False
    routed_scaling_factor: Positive = 1

    @property
    def routing(self) -> Routing:
        groups = 1 if self.topk_method == "greedy" else self.n_group or 1
        biased = self.topk_method == "noaux_tc"
        return Routing(
            self.n_routed_experts,
            self.num_experts_per_tok,
            self.scoring_func,
            biased=biased,
            groups=groups,
            kept_groups=1 if groups == 1 else self.topk_group or groups,
            group_leaders=2 if biased else 1,
            normalized=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
        )

    @model_validator(mode="after")
    def _routable(self) -> Self:
        if self.routing.normalized and self.scoring_func == "softmax":
            raise ValueError("norm_topk_prob is not supported with softmax scores: implementations differ on it")
        return self


def deepseek(root: Scope, c: DeepseekV2Config, chunk: Chunk) -> Value:
    s = root / "model"
    angles = rotary(s / "rotary_emb", chunk, c.qk_rope_head_dim, c.rope_theta, c.rope_scaling)
    x = embedding(s / "embed_tokens", chunk.tokens, c.vocab_size, c.hidden_size)
    for number in range(c.num_hidden_layers):
        x = layer(s / "layers" / number, c, chunk, angles, x, dense=number < c.first_k_dense_replace)
    x = rms_norm(s / "norm", x, c.rms_norm_eps)
    return head(root / "lm_head", x, c.vocab_size, s / "embed_tokens" if c.tie_word_embeddings else None)


@scoped
def layer(s: Scope, c: DeepseekV2Config, chunk: Chunk, angles: Angles, x: Value, dense: bool) -> Value:
    x = x + latent_attention(s / "self_attn", c, chunk, angles, rms_norm(s / "input_layernorm", x, c.rms_norm_eps))
    normed, activation = rms_norm(s / "post_attention_layernorm", x, c.rms_norm_eps), ACTIVATIONS[c.hidden_act]
    if dense:
        return x + gated_mlp(s / "mlp", normed, c.intermediate_size, activation, c.mlp_bias)
    if shared := c.moe_intermediate_size * (c.n_shared_experts or 0):
        x = x + gated_mlp(s / "mlp" / "shared_experts", normed, shared, activation, c.mlp_bias)
    return x + moe(s / "mlp", normed, c.routing, c.moe_intermediate_size, activation)
