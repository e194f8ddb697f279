"""A matmul or a convolution that its file gave in integers, as `IntLinear` for a chip that has no fixed-point ops."""

from functools import partial

from registry import idioms as ix
from registry.idioms.quantized import requantized
from registry.ir import Value
from registry.ops import Add, Conv, Linear, MatMul, QuantizeLinear, Reshape, Transpose
from registry.ops.matmul import LARGEST
from registry.rewrites.dequantized import dequantized


def exact_product(op: QuantizeLinear) -> Value | None:
    """quantize(product(dequantize(a), dequantize(b)) + dequantize(bias)), with its sums in i32"""
    y, moves = op.x, []
    while isinstance(y, Transpose | Reshape):
        moves.append(y)
        y = y.x
    product, bias = (y.a, dequantized(y.b)) if isinstance(y, Add) else (y, None)
    if not isinstance(product, Linear | MatMul | Conv) or (isinstance(y, Add) and bias is None):
        return None
    a, b = map(dequantized, product.operands)
    if a is None or b is None or op.zero is None or not {a.code_type, b.code_type} <= LARGEST.keys():
        return None
    if not a.by_tensor or b.block or not (b.by_tensor or b.axis == (ix.rank_of(b) - 1) * isinstance(product, MatMul)):
        return None
    match product:
        case Linear():
            sums = ix.int_matmul(a.x, ix.transpose(b.x), a.zero, b.zero)
        case MatMul():
            sums = ix.int_matmul(a.x, b.x, a.zero, b.zero)
        case Conv(window=window):
            x, weight = ix.moveaxis(a.x, -1, 1), ix.moveaxis(b.x, -1, 1)
            conv = partial(ix.int_conv, strides=window.strides, dilations=window.dilations, pads=window.pads)
            sums = ix.moveaxis(conv(x, weight, a.zero, b.zero, groups=product.groups), 1, -1)
    codes = requantized(sums if bias is None else sums + bias.x, a.scale, b.scale, op.scale, op.zero)
    for move in reversed(moves):
        codes = move.reading([codes])
    return codes
