"""Every op. `Op` is a closed union, so a `match` on it can be proved exhaustive."""

from typing import TypeAlias, cast

from registry.node import Computed, Constant, Input, Node, State
from registry.ops.base import (
    Broadcast,
    Concat,
    Copy,
    Gather,
    LastRow,
    Linear,
    MatMul,
    Move,
    Reduce,
    Relayout,
    Reshape,
    Scatter,
    Slice,
    Transfer,
    Transpose,
)
from registry.ops.composite import Activate, Attention, LayerNorm, RmsNorm, Rotate, Softmax
from registry.ops.elementwise import (
    Abs,
    Add,
    And,
    Cast,
    Div,
    Elementwise,
    Equal,
    Erf,
    Exp,
    Less,
    Log,
    Maximum,
    Minimum,
    Mul,
    Neg,
    Not,
    Or,
    Quantize,
    Sigmoid,
    Sqrt,
    Sub,
    Tanh,
    Where,
)
from registry.ops.fused import (
    AddNorm,
    AttentionQuant,
    Chain,
    DecodeAttention,
    Fused,
    GatedLinear,
    LinearEpilogue,
    MergedLinear,
    NormQuant,
    PrefillAttention,
    RotateWrite,
)
from registry.ops.latent import ExpandedAttention, LatentAttention
from registry.ops.mixture import ExpertLinear, TopK
from registry.ops.recurrent import CausalConv, GatedDelta, Recurrent

__all__ = [
    "Abs",
    "Activate",
    "Add",
    "AddNorm",
    "And",
    "Attention",
    "AttentionQuant",
    "Base",
    "Broadcast",
    "Cast",
    "CausalConv",
    "Chain",
    "Composite",
    "Concat",
    "Constant",
    "Copy",
    "DecodeAttention",
    "Div",
    "Elementwise",
    "Equal",
    "Erf",
    "Exp",
    "ExpandedAttention",
    "ExpertLinear",
    "Fused",
    "GatedDelta",
    "GatedLinear",
    "Gather",
    "Input",
    "LastRow",
    "LatentAttention",
    "LayerNorm",
    "Less",
    "Linear",
    "LinearEpilogue",
    "Log",
    "MatMul",
    "Maximum",
    "MergedLinear",
    "Minimum",
    "Move",
    "Mul",
    "Neg",
    "NormQuant",
    "Not",
    "Op",
    "Or",
    "PrefillAttention",
    "Quantize",
    "Recurrent",
    "Reduce",
    "Relayout",
    "Reshape",
    "RmsNorm",
    "Rotate",
    "RotateWrite",
    "Scatter",
    "Sigmoid",
    "Slice",
    "Softmax",
    "Sqrt",
    "State",
    "Sub",
    "Tanh",
    "TopK",
    "Transfer",
    "Transpose",
    "Where",
    "as_op",
    "is_view",
]

Base: TypeAlias = Elementwise | Reduce | Linear | MatMul | Move | Gather | Scatter | Quantize
Composite: TypeAlias = (
    Activate | Softmax | RmsNorm | LayerNorm | Rotate | Attention | LatentAttention | TopK | ExpertLinear
)
Op: TypeAlias = Base | Composite | Recurrent | Fused


def as_op(node: Node) -> Op | None:
    """The node if a chip must run it; `None` for inputs, constants, state and picked results."""
    return cast(Op, node) if isinstance(node, Computed) else None


def is_view(node: Node) -> bool:
    """Whether it only reads its operand's memory under another shape, and so needs no launch."""
    if not isinstance(node, Reshape) or isinstance(node.x, Constant):
        return False
    return not (node.x.type.quant or node.x.type.layout or node.type.layout)
