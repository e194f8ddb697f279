"""The gated delta layer: linear attention, whose memory is one matrix for each head instead of a cache."""

from typing import Self

from pydantic import model_validator

from registry.ir import Value
from registry.ops import Abs, CausalConv, Exp, GatedDelta, Log, Maximum, Recurrent, Sigmoid
from registry.ops.elementwise import alike
from shims.models.config import Size
from shims.models.layers import linear, rms_norm
from shims.models.llama import LlamaConfig
from shims.models.scope import Chunk, Scope, scoped

LENGTH_EPS = 1e-6
"""Added to the squared length of a query or a key."""


class DeltaConfig(LlamaConfig):
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_heads_alternate: bool = False
    """The value heads take the key heads in turn, as in a GGUF file of Qwen3.5, and not in runs."""

    @property
    def key_size(self) -> int:
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def value_size(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @model_validator(mode="after")
    def _whole_runs(self) -> Self:
        if self.linear_num_value_heads % (groups := self.linear_num_key_heads):
            raise ValueError(f"linear_num_value_heads is not a multiple of linear_num_key_heads, {groups}")
        return self

    def delta_inputs(self, s: Scope, x: Value) -> list[Value]:
        """Queries, keys and values side by side; and the output's gate."""
        qkv = linear(s / "in_proj_qkv", x, 2 * self.key_size + self.value_size)
        return [qkv, linear(s / "in_proj_z", x, self.value_size)]

    def delta_controls(self, s: Scope, x: Value) -> list[Value]:
        """What sets each head's rate, and its decay."""
        return [linear(s / name, x, self.linear_num_value_heads) for name in ("in_proj_b", "in_proj_a")]


@scoped
def gated_delta(s: Scope, c: DeltaConfig, chunk: Chunk, x: Value) -> Value:
    b, groups, heads, width = s.b, c.linear_num_key_heads, c.linear_num_value_heads, c.linear_key_head_dim

    def carried(op: type[Recurrent], name: str, shape: tuple[int, ...], *operands: Value) -> Value:
        state = b.state(f"{s.name}.{name}", (chunk.capacity // chunk.context, *shape), role="recurrent")
        out, after = op(state, chunk.sequences, chunk.positions, *operands).results
        b.update(state, after)
        return out

    def of_length(length: float, x: Value) -> Value:
        gain = b.broadcast(b.constant(length * width**-0.5), (width,))
        scaled = b.rms_norm(b.reshape(x, (chunk.rows, groups, width)), gain, LENGTH_EPS / width)
        return b.concat([scaled] * (heads // groups), 1) if c.linear_heads_alternate and heads > groups else scaled

    (qkv, gate), (rate, step) = c.delta_inputs(s, x), c.delta_controls(s, x)
    channels, span = qkv.type.capacity[1], c.linear_conv_kernel_dim
    taps = b.transpose(b.reshape((s / "conv1d").tensor("weight", channels, 1, span), (channels, span)), (1, 0))
    qkv = b.activate(carried(CausalConv, "window", (span - 1, channels), qkv, taps), c.activation)
    queries = of_length(width**-0.5, b.slice(qkv, 1, stop=c.key_size))
    keys = of_length(1, b.slice(qkv, 1, c.key_size, 2 * c.key_size))
    values = b.reshape(b.slice(qkv, 1, start=2 * c.key_size), (chunk.rows, heads, -1))
    log_decay = -Exp(s.tensor("A_log", heads)) * _softplus(step + s.tensor("dt_bias", heads))
    memory = heads, width, c.linear_value_head_dim
    recalled = carried(GatedDelta, "memory", memory, queries, keys, values, log_decay, Sigmoid(rate))
    normed = b.reshape(rms_norm(s / "norm", recalled, c.rms_norm_eps), (chunk.rows, -1))
    return linear(s / "out_proj", normed * b.activate(gate, "silu"), c.hidden_size)


def _softplus(x: Value) -> Value:
    return Maximum(*alike(x, 0)) + Log(Exp(-Abs(x)) + 1)
