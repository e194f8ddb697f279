"""The classes of op that every chip answers for."""

from enum import StrEnum


class ClassId(StrEnum):
    """Adding a member fails the type check of every chip until it answers. That is the point of it."""

    # Base classes cannot be decomposed.
    ELEMENTWISE = "elementwise"
    REDUCE = "reduce"
    PRODUCT = "product"
    MOVE = "move"
    GATHER = "gather"
    SCATTER = "scatter"
    QUANTIZE = "quantize"

    # Composite classes decompose to base ops.
    ACTIVATION = "activation"
    SOFTMAX = "softmax"
    RMS_NORM = "rms_norm"
    LAYER_NORM = "layer_norm"
    ROTATION = "rotation"
    ATTENTION = "attention"
    LATENT_ATTENTION = "latent_attention"
    TOP_K = "top_k"
    EXPERT_PRODUCT = "expert_product"
    CAUSAL_CONV = "causal_conv"
    GATED_DELTA = "gated_delta"
    CONVOLUTION = "convolution"
    POOLING = "pooling"
    MASKED_ATTENTION = "masked_attention"
    INTEGER_PRODUCT = "integer_product"

    # Fused classes are built by rules, and mean what their parts mean.
    ADD_NORM = "add_norm"
    NORM_QUANT = "norm_quant"
    PRODUCT_EPILOGUE = "product_epilogue"
    MERGED_PRODUCT = "merged_product"
    GATED_PRODUCT = "gated_product"
    GATED_QUANT = "gated_quant"
    ROTATE_WRITE = "rotate_write"
    DECODE_ATTENTION = "decode_attention"
    PREFILL_ATTENTION = "prefill_attention"
    EXPANDED_ATTENTION = "expanded_attention"
    ATTENTION_QUANT = "attention_quant"
    ELEMENTWISE_CHAIN = "elementwise_chain"
    PRODUCT_CHAIN = "product_chain"

    # Custom ops share one class, and `fits` tells them apart.
    CUSTOM = "custom"
