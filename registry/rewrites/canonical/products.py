"""Products become `Linear` where they can, and take constant scales and shifts into their weights."""

import numpy as np

from numerics import DType, stored_as
from registry.idioms import along, dims, rank_of, reshape
from registry.ir import ClassId, Constant, Value, walk
from registry.ops import Add, Broadcast, Conv, Div, Linear, MatMul, Mul, Op, Reshape, Sub, Transpose, Window
from registry.rewrites.canonical.moves import transposed
from registry.rewrites.graph import RuleGraph
from registry.rewrites.rule import Rewrite, rule

LARGEST_SCALE = 2.0**32
"""A larger scale, or one that is not finite, could overflow in the weights where it did not in the result."""


@rule(stage="prepare", on=MatMul)
def linear_product(op: Op, g: RuleGraph) -> Rewrite:
    """x @ weight = linear(x, transpose(weight)), where the weight is a constant or a transpose"""
    x, weight = op.operands
    while isinstance(weight, Broadcast | Reshape) and dims(weight.x)[-2:] == dims(weight)[-2:]:
        weight = weight.x  # one matrix, repeated for a batch
    if rank_of(weight) == 2 and (weight in g.constants or isinstance(weight, Transpose)):
        return Linear(x, transposed(weight, (1, 0)))
    return None


@rule(ClassId.PRODUCT, stage="prepare", on=Conv)
def pointwise_conv(op: Op, g: RuleGraph) -> Rewrite:
    """conv(x, weight) = linear(x, weight), where the window is one place that visits every place"""
    if isinstance(op, Conv) and op.groups == 1 and op.window == Window((1,) * len(op.window.size)):
        return Linear(op.x, reshape(op.weight, [dims(op)[-1], dims(op.x)[-1]]))
    return None


def _by_channel(x: Value, like: Value) -> Value | None:
    """`x` as a vector, if it has a value for each place on the last axis of `like`."""
    fits = 0 < rank_of(x) <= rank_of(like) and dims(x)[-1] == x.type.size == dims(like)[-1]
    return reshape(x, [x.type.size]) if fits else None


def _biased(x: Value, g: RuleGraph) -> tuple[Linear | Conv, Value | None] | None:
    """A product with at most a constant bias, that nothing else reads."""
    bias = None
    if isinstance(x, Add) and x not in g.shared and x.b in g.constants and (bias := _by_channel(x.b, x.a)):
        x = x.a
    return (x, bias) if isinstance(x, Linear | Conv) and x not in g.shared else None


@rule(stage="prepare", on=Add | Sub)
def fold_shift(op: Op, g: RuleGraph) -> Rewrite:
    """product + bias + shift = product + (bias + shift), for constant vectors"""
    x, given = op.operands
    if given not in g.constants or not (found := _biased(x, g)) or not (shift := _by_channel(given, x)):
        return None
    product, bias = found
    if bias is None and isinstance(op, Add) and shift is given:
        return None
    shift = -shift if isinstance(op, Sub) else shift
    return product + (shift if bias is None else bias + shift)


@rule(stage="prepare", on=Mul | Div)
def fold_scale(op: Op, g: RuleGraph) -> Rewrite:
    """(product(x, weight) + bias) * scale = product(x, weight * scale) + bias * scale, for a constant vector"""
    x, given = op.operands
    if given not in g.constants or not (found := _biased(x, g)) or not (scale := _by_channel(given, x)):
        return None
    product, bias = found
    if not _is_plain(product.weight, g) or (values := g.values(given)) is None:
        return None
    if not (np.abs(values) < LARGEST_SCALE if isinstance(op, Mul) else np.abs(values) > 1 / LARGEST_SCALE).all():
        return None
    scale = scale if isinstance(op, Mul) else 1 / scale
    scaled = product.reading([product.x, product.weight * along(scale, 0, rank_of(product.weight))])
    return scaled if bias is None else scaled + bias * scale


def _is_plain(weight: Value, g: RuleGraph) -> bool:
    """Whether it is a constant that scaling leaves as small and as precise as it is."""
    if weight not in g.constants or weight.type.dtype not in (DType.F32, DType.F64):
        return False
    sources = (node for node in walk([weight]) if isinstance(node, Constant))
    return all(x.quant is None and x.tensor.format is stored_as(x.type.dtype) for x in sources)
