"""The cube unit reads its right operand as [n, k]. These rules spare it a transposition in every run."""

from shims import ClassId, Op, Rewrite, Tensor, TensorGraph, ops, rule


@rule(ClassId.PRODUCT)
def transpose_at_load(op: Op, g: TensorGraph) -> Rewrite:
    """matmul(x, w) = linear(x, transpose(w)), where w is a constant matrix"""
    match op:
        case ops.MatMul(x, ops.Constant(weight, None)) if len(weight.shape) == 2:
            transposed = Tensor.computed(weight.shape[::-1], weight.dtype, lambda: weight.values().T)
            return ops.Linear(x, ops.Constant(transposed))
    return None


@rule(ClassId.PRODUCT)
def absorb_transpose(op: Op, g: TensorGraph) -> Rewrite:
    """matmul(x, transpose(w)) = linear(x, w)"""
    match op:
        case ops.MatMul(x, ops.Transpose(weight, (1, 0))):
            return ops.Linear(x, weight)
    return None
