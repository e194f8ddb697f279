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
from registry.ops.composite import Activate, Attention, Composite, LayerNorm, RmsNorm, Rotate, Softmax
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
    "Fused",
    "GatedLinear",
    "Gather",
    "Input",
    "LastRow",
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
    "Transfer",
    "Transpose",
    "Where",
    "as_op",
    "is_view",
]

Base: TypeAlias = Elementwise | Reduce | Linear | MatMul | Move | Gather | Scatter | Quantize
Op: TypeAlias = Base | Composite | Fused


def as_op(node: Node) -> Op | None:
    """The node if a chip must run it; `None` for inputs, constants, state and picked results."""
    return cast(Op, node) if isinstance(node, Computed) else None


def is_view(node: Node) -> bool:
    """Whether it only reads its operand's memory under another shape, and so needs no launch."""
    if not isinstance(node, Reshape) or isinstance(node.x, Constant):
        return False
    return not (node.x.type.quant or node.x.type.layout or node.type.layout)
