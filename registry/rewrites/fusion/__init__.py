"""The rules that fuse placed ops, in the order in which they are tried."""

from registry.rewrites.fusion import attention, products, rows
from registry.rewrites.rule import Rule

FUSION: tuple[Rule, ...] = (
    rows.last_row,
    products.gated_product,
    products.bias_epilogue,
    products.merge_products,
    rows.add_norm,
    products.residual_epilogue,
    attention.rotate_write,
    attention.decode_attention,
    attention.prefill_attention,
    products.fixed_point_chain,
    products.product_chain,
    rows.elementwise_chain,
    rows.norm_quant,
    products.gated_quant,
)
