"""Products become `Linear` where they can, and take constant scales and shifts into their weights."""

import numpy as np

from numerics import DType, stored_as
from registry.idioms import along, dims, rank_of, reshape
from registry.idioms.constants import known
from registry.ir import ClassId, Constant, Value, walk
from registry.ops import (
    Add,
    Broadcast,
    Conv,
    DequantizeLinear,
    Div,
    Linear,
    MatMul,
    Mul,
    Op,
    Reshape,
    Sub,
    Transpose,
    Window,
)
from registry.rewrites.canonical.moves import transposed
from registry.rewrites.graph import RuleGraph
from registry.rewrites.rule import Rewrite, rule

LEAST_SCALE, LARGEST_SCALE = 2.0**-40, 2.0**20
"""Large weights cannot be read here. Scaled within these limits, any from 1e-25 to 1e32 stays a normal f32."""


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
    if bias is None:
        return product + shift
    total = bias + shift
    return product + total if (values := known(total)) is None or np.isfinite(values).all() else None


@rule(stage="prepare", on=Mul | Div)
def fold_scale(op: Op, g: RuleGraph) -> Rewrite:
    """(product(x, weight) + bias) * scale = product(x, weight * scale) + bias * scale, for a constant vector"""
    x, given = op.operands
    if given not in g.constants or not (found := _biased(x, g)) or not (scale := _by_channel(given, x)):
        return None
    product, bias = found
    scale = scale if isinstance(op, Mul) else 1 / scale
    if not _is_plain(product.weight, g) or (values := known(scale)) is None:
        return None
    if not ((values == 0) | ((np.abs(values) >= LEAST_SCALE) & (np.abs(values) <= LARGEST_SCALE))).all():
        return None
    weight = Mul(product.weight, along(scale, 0, rank_of(product.weight)))
    if _leaves_range(weight) or (bias is not None and _leaves_range(Mul(bias, scale))):
        return None
    scaled = product.reading([product.x, weight])
    return scaled if bias is None else scaled + bias * scale


def _leaves_range(scaled: Mul) -> bool:
    """Whether a product of constants overflows or underflows, if they are small enough to be read."""
    a, b, dtype = known(scaled.a), known(scaled.b), scaled.type.dtype
    if a is None or b is None:
        return False
    with np.errstate(all="ignore"):
        size = np.abs(a * b)
    return bool(((a != 0) & (b != 0) & ((size < dtype.smallest_normal) | (size > dtype.largest))).any())


def _is_plain(weight: Value, g: RuleGraph) -> bool:
    """Whether it is a constant that scaling leaves as small and as precise as it is."""
    if weight not in g.constants or weight.type.dtype not in (DType.F32, DType.F64):
        return False
    steps = walk([weight])
    if any(isinstance(node, DequantizeLinear) for node in steps):
        return False
    sources = (node for node in steps if isinstance(node, Constant))
    return all(x.quant is None and x.tensor.format is stored_as(x.type.dtype) for x in sources)
