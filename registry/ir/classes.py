"""The classes of op that every chip answers for."""

from enum import StrEnum
from typing import Literal, Self, TypeAlias

Kind: TypeAlias = Literal["base", "composite", "fused", "custom"]


class ClassId(StrEnum):
    """A class of ops. Adding a member fails the type check of every chip until it answers, which is the point of it."""

    kind: Kind
    added: bool
    """It is newer than the first release. A chip that refuses it, or raises when asked, gets its decomposition."""

    def __new__(cls, value: str, kind: Kind = "base", added: bool = False) -> Self:
        member = str.__new__(cls, value)
        member._value_, member.kind, member.added = value, kind, added
        return member

    # Base classes cannot be decomposed.
    ELEMENTWISE = "elementwise", "base"
    REDUCE = "reduce", "base"
    PRODUCT = "product", "base"
    MOVE = "move", "base"
    GATHER = "gather", "base"
    SCATTER = "scatter", "base"
    QUANTIZE = "quantize", "base"

    # Composite classes decompose to base ops.
    ACTIVATION = "activation", "composite"
    SOFTMAX = "softmax", "composite"
    RMS_NORM = "rms_norm", "composite"
    LAYER_NORM = "layer_norm", "composite"
    ROTATION = "rotation", "composite"
    ATTENTION = "attention", "composite"
    LATENT_ATTENTION = "latent_attention", "composite"
    TOP_K = "top_k", "composite"
    EXPERT_PRODUCT = "expert_product", "composite"
    CAUSAL_CONV = "causal_conv", "composite"
    GATED_DELTA = "gated_delta", "composite"
    CONVOLUTION = "convolution", "composite"
    POOLING = "pooling", "composite"
    MASKED_ATTENTION = "masked_attention", "composite"
    INTEGER_PRODUCT = "integer_product", "composite"
    SCATTER_REDUCE = "scatter_reduce", "composite", True
    QUANTIZED_PRODUCT = "quantized_product", "composite", True
    FIXED_POINT = "fixed_point", "composite", True
    AFFINE = "affine", "composite", True

    # Fused classes are built by rules, and have the reference semantics of their decomposition.
    ADD_NORM = "add_norm", "fused"
    NORM_QUANT = "norm_quant", "fused"
    PRODUCT_EPILOGUE = "product_epilogue", "fused"
    MERGED_PRODUCT = "merged_product", "fused"
    GATED_PRODUCT = "gated_product", "fused"
    GATED_QUANT = "gated_quant", "fused"
    ROTATE_WRITE = "rotate_write", "fused"
    DECODE_ATTENTION = "decode_attention", "fused"
    PREFILL_ATTENTION = "prefill_attention", "fused"
    EXPANDED_ATTENTION = "expanded_attention", "fused"
    ATTENTION_QUANT = "attention_quant", "fused"
    ELEMENTWISE_CHAIN = "elementwise_chain", "fused"
    PRODUCT_CHAIN = "product_chain", "fused"
    FIXED_POINT_CHAIN = "fixed_point_chain", "fused", True

    # Custom ops share one class, and `fits` tells them apart.
    CUSTOM = "custom", "custom"
