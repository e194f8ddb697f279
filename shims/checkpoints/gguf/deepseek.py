"""DeepSeek-V2 and V3, which GGUF calls `deepseek2`. Newer files part `kv_b_proj` into two stacks of heads."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from numerics import Bytes, Tensor, WeightFormat
from shims.checkpoints.gguf.config import Fields, Settings, decoder_frame

MODULES = {
    "blk.{}.attn_q_a": "model.layers.{}.self_attn.q_a_proj",
    "blk.{}.attn_q_a_norm": "model.layers.{}.self_attn.q_a_layernorm",
    "blk.{}.attn_q_b": "model.layers.{}.self_attn.q_b_proj",
    "blk.{}.attn_kv_a_mqa": "model.layers.{}.self_attn.kv_a_proj_with_mqa",
    "blk.{}.attn_kv_a_norm": "model.layers.{}.self_attn.kv_a_layernorm",
    "blk.{}.attn_kv_b": "model.layers.{}.self_attn.kv_b_proj",
    "blk.{}.attn_k_b": "model.layers.{}.self_attn.k_b_proj",
    "blk.{}.attn_v_b": "model.layers.{}.self_attn.v_b_proj",
    "blk.{}.ffn_gate_shexp": "model.layers.{}.mlp.shared_experts.gate_proj",
    "blk.{}.ffn_up_shexp": "model.layers.{}.mlp.shared_experts.up_proj",
    "blk.{}.ffn_down_shexp": "model.layers.{}.mlp.shared_experts.down_proj",
    "blk.{}.exp_probs_b": "model.layers.{}.mlp.gate.e_score_correction_bias",
}
SOFTMAX, SIGMOID = 1, 2


def config(s: Settings, tensors: Mapping[str, Tensor]) -> Fields:
    """Newer files describe the latent row as their one key head, and give the true widths under other keys."""
    fields, rotated = decoder_frame(s, tensors), s.size("rope.dimension_count")
    key, value = (
        s.size(f"attention.{name}_length_mla", s.size(f"attention.{name}_length")) for name in ("key", "value")
    )
    s.get("attention.head_count_kv", int)
    mscale = (s.real("rope.scaling.yarn_log_multiplier") or 0) * 10
    if isinstance(scaling := fields["rope_scaling"], dict) and scaling["rope_type"] == "yarn":
        if scaling.keys() & {"attention_factor", "attn_factor"}:
            raise s.error("a YaRN attn_factor is not supported for DeepSeek, where it may scale the scores as well")
        fields["rope_scaling"] = scaling | {"mscale": mscale, "mscale_all_dim": mscale}
    if (gating := s.size("expert_gating_func", SOFTMAX)) not in (SOFTMAX, SIGMOID):
        raise s.error(f"expert_gating_func = {gating} is not supported")
    if gating == SOFTMAX:
        fields["topk_method"] = "group_limited_greedy"
    return fields | {
        "model_type": "deepseek_v2" if gating == SOFTMAX else "deepseek_v3",
        "q_lora_rank": s.get("attention.q_lora_rank", int) or None,
        "kv_lora_rank": s.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": key - rotated,
        "qk_rope_head_dim": rotated,
        "v_head_dim": value,
        "latent_norm_eps": fields["rms_norm_eps"],
        "first_k_dense_replace": s.get("leading_dense_block_count", int) or 0,
        "moe_intermediate_size": s.size("expert_feed_forward_length"),
        "n_routed_experts": s.size("expert_count"),
        "n_shared_experts": s.get("expert_shared_count", int),
        "num_experts_per_tok": s.size("expert_used_count"),
        "n_group": s.size("expert_group_count", 1),
        "topk_group": s.get("expert_group_used_count", int) or None,
        "norm_topk_prob": s.get("expert_weights_norm", bool) or False,
        "routed_scaling_factor": s.real("expert_weights_scale") or 1.0,
    }


def regular(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    """Stacks of heads become matrices, and the router's bias takes its own name."""
    if len(tensor.shape) == 3 and isinstance(tensor.format, WeightFormat) and tensor.nbytes:
        if name.endswith(".k_b_proj.weight"):
            return name, _each_transposed(tensor)
        if name.endswith(".v_b_proj.weight"):
            return name, replace(tensor, shape=(tensor.rows, tensor.width))
    return name.replace("correction_bias.bias", "correction_bias"), tensor


def _each_transposed(stack: Tensor) -> Tensor:
    """[heads, rank, width] as [heads * width, rank]. Its blocks run the wrong way, so it is held as f32."""
    heads, rank, width = stack.shape

    def read(start: int, stop: int) -> Bytes:
        first, last = start // width, -(-stop // width)
        turned = stack.decoded(first * rank, last * rank).reshape(last - first, rank, width).transpose(0, 2, 1)
        rows = np.ascontiguousarray(turned, np.float32).reshape(-1, rank)
        return rows[start - first * width : stop - first * width].view(np.uint8)

    return Tensor((heads * width, rank), WeightFormat.F32, read, (stack, "each transposed"))
