"""The rules that bring a graph to one form however it was spelled, in the order in which they are tried.

Each is local: it replaces its own op alone, and asks of the graph only what is constant and what is shared. That lets
one pass apply them all. Each builds base ops freely, and lists a class only if the chip must run that whole.
"""

from registry.rewrites.canonical import attention, elementwise, moves, norms, products, rotation
from registry.rewrites.rule import Rule

CANONICAL: tuple[Rule, ...] = (
    elementwise.drop_identity,
    moves.merge_moves,
    moves.sink_transpose,
    elementwise.spelled_relu,
    elementwise.spelled_silu,
    elementwise.spelled_gelu,
    norms.spelled_layer_norm,
    norms.spelled_rms_norm,
    norms.fold_into_norm,
    norms.spelled_softmax,
    rotation.spelled_rotation,
    attention.spelled_attention,
    attention.fold_into_attention,
    attention.attend_by_group,
    products.linear_product,
    products.pointwise_conv,
    products.fold_scale,
    products.fold_shift,
    moves.sink_reshape,
)
