"""Qwen3-Next: the layers of Qwen3.5, with joined projections, and MoE beside a gated shared expert."""

from itertools import accumulate, pairwise

from registry.ir import Value, named
from registry.ops import Sigmoid
from shims.models.config import Size
from shims.models.layers import gated_mlp, linear
from shims.models.moe import Routed, Routing, moe
from shims.models.qwen3_5 import Qwen35Config
from shims.models.scope import Scope


class Qwen3NextConfig(Routed, Qwen35Config):
    num_experts: Size = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    @property
    def routing(self) -> Routing:
        return Routing(self.num_experts, self.num_experts_per_tok, normalized=self.norm_topk_prob)

    def feed_forward(self, s: Scope, x: Value) -> Value:
        number, mlp = int(s.path[-1]), s / "mlp"
        if number in (self.mlp_only_layers or ()) or (number + 1) % self.decoder_sparse_step:
            return super().feed_forward(s, x)
        routed = moe(mlp, x, self.routing, self.moe_intermediate_size, self.activation)
        shared = gated_mlp(mlp / "shared_expert", x, self.shared_expert_intermediate_size, self.activation)
        with named(mlp.name):
            gate = (mlp / "shared_expert_gate").tensor("weight", 1, self.hidden_size, reencode=False)
            return routed + shared * Sigmoid(s.b.reduce(x * gate, "sum"))

    def delta_inputs(self, s: Scope, x: Value) -> list[Value]:
        if "in_proj_qkv.weight" in s:  # a GGUF file has them apart
            return super().delta_inputs(s, x)
        *qkv, gate = self._unjoined(s / "in_proj_qkvz", x, *[self.key_size] * 2, *[self.value_size] * 2)
        return [s.b.concat(qkv), gate]

    def delta_controls(self, s: Scope, x: Value) -> list[Value]:
        return self._unjoined(s / "in_proj_ba", x, *[self.linear_num_value_heads] * 2)

    def _unjoined(self, s: Scope, x: Value, *sizes: int) -> list[Value]:
        """Matmuls of these sizes, from a matrix that has each key head's share of all of them together."""
        rows, groups = x.type.shape[0], self.linear_num_key_heads
        joined = s.b.reshape(linear(s, x, sum(sizes)), (rows, groups, -1))
        edges = pairwise(accumulate((size // groups for size in sizes), initial=0))
        return [s.b.reshape(s.b.slice(joined, 2, *edge), (rows, -1)) for edge in edges]
