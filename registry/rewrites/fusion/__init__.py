"""The rules that fuse placed ops, in the order in which they are tried."""

from registry.rewrites.fusion.attention import decode_attention, prefill_attention, rotate_write
from registry.rewrites.fusion.products import (
    bias_epilogue,
    gated_product,
    gated_quant,
    merge_products,
    product_chain,
    residual_epilogue,
)
from registry.rewrites.fusion.rows import add_norm, elementwise_chain, last_row, norm_quant
from registry.rewrites.rule import Rule

FUSION: tuple[Rule, ...] = (
    last_row,
    gated_product,
    bias_epilogue,
    merge_products,
    add_norm,
    residual_epilogue,
    rotate_write,
    decode_attention,
    prefill_attention,
    product_chain,
    elementwise_chain,
    norm_quant,
    gated_quant,
)
