"""Qwen3-MoE: Qwen3 with a mixture of experts for the MLP of all its layers, or of some."""

from typing import Literal

from registry.ir import Value
from shims.models.config import Size
from shims.models.mistral import MistralConfig
from shims.models.moe import Routed, Routing, moe
from shims.models.scope import Scope


class Qwen3MoeConfig(Routed, MistralConfig):
    use_sliding_window: bool = False
    num_experts: Size = 128
    num_local_experts: Size | None = None
    """transformers 5 saves `num_experts` under this name."""
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] | None = None
    use_qk_norm: Literal[True] = True
    shared_expert_intermediate_size: Literal[0] | None = None
    """Qwen3-Coder's config states these two, which say what the architecture does anyway."""

    @property
    def routing(self) -> Routing:
        experts = self.num_local_experts or self.num_experts
        return Routing(experts, self.num_experts_per_tok, normalized=self.norm_topk_prob)

    def is_sparse(self, layer: int) -> bool:
        return layer not in (self.mlp_only_layers or ()) and (layer + 1) % self.decoder_sparse_step == 0

    def window(self, layer: int) -> int | None:
        return super().window(layer) if self.use_sliding_window else None

    def feed_forward(self, s: Scope, x: Value) -> Value:
        if not self.is_sparse(int(s.path[-1])):
            return super().feed_forward(s, x)
        return moe(s / "mlp", x, self.routing, self.moe_intermediate_size, self.activation)
