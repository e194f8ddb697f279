"""Qwen3: Qwen2 with a norm on each query and key head, and with Llama's biases."""

from registry.ir import Value
from shims.models.config import Size
from shims.models.layers import rms_norm
from shims.models.llama import LlamaConfig, llama
from shims.models.qwen2 import Qwen2Config
from shims.models.scope import Chunk, Scope


class Qwen3Config(Qwen2Config):
    head_dim: Size = 128
    attention_bias: bool = False

    @property
    def output_bias(self) -> bool:
        return self.attention_bias


def qwen3(root: Scope, c: LlamaConfig, chunk: Chunk) -> Value:
    return llama(root, c, chunk, head_norm=rms_norm)
