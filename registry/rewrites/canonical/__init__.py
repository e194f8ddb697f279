"""The rules that bring a graph to one form however it was spelled, in the order in which they are tried.

Each is local: it replaces its own op alone, and asks of the graph only what is constant and what is shared. That lets
one pass apply them all. Each builds base ops freely, and lists a class only if the chip must run that whole.
"""

from registry.rewrites.canonical.attention import attend_by_group, fold_into_attention, spelled_attention
from registry.rewrites.canonical.elementwise import drop_identity, spelled_gelu, spelled_relu, spelled_silu
from registry.rewrites.canonical.moves import merge_moves, sink_reshape, sink_transpose
from registry.rewrites.canonical.norms import fold_into_norm, spelled_layer_norm, spelled_rms_norm, spelled_softmax
from registry.rewrites.canonical.products import fold_scale, fold_shift, linear_product, pointwise_conv
from registry.rewrites.canonical.rotation import spelled_rotation
from registry.rewrites.rule import Rule

CANONICAL: tuple[Rule, ...] = (
    drop_identity,
    merge_moves,
    sink_transpose,
    spelled_relu,
    spelled_silu,
    spelled_gelu,
    spelled_layer_norm,
    spelled_rms_norm,
    fold_into_norm,
    spelled_softmax,
    spelled_rotation,
    spelled_attention,
    fold_into_attention,
    attend_by_group,
    linear_product,
    pointwise_conv,
    fold_scale,
    fold_shift,
    sink_reshape,
)
