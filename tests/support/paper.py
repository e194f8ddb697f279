"""Chips that have answers and a contract but no kernels, and one of them written out by hand in torch."""

import math

import torch

from shims import Approximation, Arithmetic, Contract, QuantFormat, ReferenceShim, ops
from shims.protocol import Shim, missing

FEATURES = ("bf16", "int8", "exp")
EXP_ERROR = 1.8e-3


class Paper(ReferenceShim):
    """Runs base and composite ops whole, under any contract."""

    def __init__(self, contract=None):
        self.contract = contract

    def name(self):
        return "paper"

    def numerics(self):
        return self.contract


class Foreign(Paper):
    """Shares no format with the lane: bf16 results, int8 weights scaled by output channel, an approximate exp."""

    def __init__(self, features=FEATURES):
        self.features = features
        result = "bf16" if "bf16" in features else "f32"
        functions = {"exp": Approximation(relative=EXP_ERROR)} if "exp" in features else {}
        self.contract = Contract(name="Foreign", cache=result, default=Arithmetic(result=result, functions=functions))

    def activation(self, consumer, operand, g):
        is_weight = isinstance(consumer, ops.Linear) and operand == 1
        return QuantFormat(scale_by="channel") if is_weight and "int8" in self.features else None


class Unlinked:
    """Another chip's six answers, without its link."""

    def __init__(self, shim):
        vars(self).update({question: getattr(shim, question) for question in missing(self, Shim)})


def quadratic_exp(x):
    """A power of two times a quadratic in the remainder. It is within `EXP_ERROR`."""
    octaves = (x / math.log(2)).clamp(min=-200)
    rest = octaves - octaves.floor()
    return torch.exp2(octaves.floor()) * (1.0017247 + rest * (0.65763628 + rest * 0.33718944))


@torch.no_grad()
def foreign_in_torch(llama, tokens, features=FEATURES):
    """The logits that `Foreign` should give for a transformers Llama. It uses none of our code."""
    exp = quadratic_exp if "exp" in features else torch.exp
    count, config = len(tokens), llama.config

    def out(x):
        return x.bfloat16().float() if "bf16" in features else x

    def linear(x, layer):
        weight = layer.weight
        if "int8" in features:
            scale = weight.abs().amax(1, keepdim=True) / 127
            weight = (weight / scale).round() * scale
        return out(x @ weight.T)

    def norm(x, layer):
        return out(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + config.rms_norm_eps) * layer.weight)

    def heads(x, layer):
        return linear(x, layer).view(count, -1, config.head_dim).transpose(0, 1)

    def turned(x):
        low, high = x.chunk(2, -1)
        return out(x * cos + torch.cat([-high, low], -1) * sin)

    x = out(llama.model.embed_tokens(torch.tensor(tokens).long()))
    cos, sin = map(out, llama.model.rotary_emb(x, torch.arange(count)[None]))
    sharing = config.num_attention_heads // config.num_key_value_heads
    future = torch.ones(count, count, dtype=torch.bool).triu(1)
    for layer in llama.model.layers:
        h, attention, mlp = norm(x, layer.input_layernorm), layer.self_attn, layer.mlp
        q, k, v = turned(heads(h, attention.q_proj)), turned(heads(h, attention.k_proj)), heads(h, attention.v_proj)
        scores = (q @ k.repeat_interleave(sharing, 0).mT / config.head_dim**0.5).masked_fill(future, -math.inf)
        weights = exp(scores - scores.amax(-1, keepdim=True))
        mixed = out(weights @ v.repeat_interleave(sharing, 0) / weights.sum(-1, keepdim=True))
        x = out(x + linear(mixed.transpose(0, 1).flatten(1), attention.o_proj))
        h = norm(x, layer.post_attention_layernorm)
        gated = out(out(torch.nn.functional.silu(linear(h, mlp.gate_proj))) * linear(h, mlp.up_proj))
        x = out(x + linear(gated, mlp.down_proj))
    return linear(norm(x, llama.model.norm), llama.lm_head).numpy()
