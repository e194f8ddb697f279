"""Mixtral: Mistral with a mixture of experts for each MLP."""

from registry.ir import Value
from shims.models.config import Epsilon, Size
from shims.models.mistral import MistralConfig
from shims.models.moe import Routed, Routing, moe
from shims.models.rope import Theta
from shims.models.scope import Scope


class MixtralConfig(Routed, MistralConfig):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2
    sliding_window: Size | None = None
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: Theta = 1_000_000

    @property
    def routing(self) -> Routing:
        return Routing(self.num_local_experts, self.num_experts_per_tok, normalized=True)

    def feed_forward(self, s: Scope, x: Value) -> Value:
        module = "mlp" if "mlp.gate.weight" in s else "block_sparse_moe"
        return moe(s / module, x, self.routing, self.intermediate_size, self.activation)
