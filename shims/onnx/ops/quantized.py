"""Quantizing, and matmuls of integers."""

from collections.abc import Mapping
from typing import Any

from numerics import DType
from registry import idioms as ix
from registry.ir import Value
from shims.onnx.call import Converter, Flag, require
from shims.onnx.ops.windows import sliding
from shims.onnx.tensors import dtype_of


def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: Flag = 1,
) -> Value:
    dtype = zero.type.dtype if zero else dtype_of(output_dtype) if output_dtype else DType.U8
    require(dtype.is_integer, f"it quantizes only to integers, not to {dtype}")
    divided_as = dtype_of(precision) if precision else scale.type.dtype
    return ix.quantize(ix.cast(x, divided_as), ix.cast(scale, divided_as), zero, dtype, axis, block_size)


def dequantize(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    return ix.dequantize(x, ix.cast(scale, dtype_of(output_dtype)) if output_dtype else scale, zero, axis, block_size)


def conv_integer(
    x: Value, weight: Value, x_zero: Value | None = None, weight_zero: Value | None = None, *, group: int, **window: Any
) -> Value:
    return ix.int_conv(x, weight, x_zero, weight_zero, groups=group, **sliding(x, ix.dims(weight)[2:], **window))


def linear_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
) -> Value:
    by_row = ix.unsqueeze(a_scale, 1) if len(ix.dims(a_scale)) == 1 and a_scale.type.size > 1 else a_scale
    return _requantized(ix.int_matmul(a, b, a_zero, b_zero), by_row, b_scale, scale, zero)


def linear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **window: Any,
) -> Value:
    sums, by_channel = conv_integer(x, weight, x_zero, weight_zero, **window), (-1, *[1] * (len(ix.dims(x)) - 2))
    sums = sums if bias is None else sums + ix.reshape(bias, by_channel)
    return _requantized(sums, x_scale, ix.reshape(weight_scale, by_channel), scale, zero)


def _requantized(sums: Value, a_scale: Value, b_scale: Value, scale: Value, zero: Value) -> Value:
    sums, a_scale, b_scale, scale = (ix.cast(each, DType.F32) for each in (sums, a_scale, b_scale, scale))
    return ix.quantize(sums * (a_scale * b_scale / scale), ix.full((), 1, DType.F32), zero, zero.type.dtype)


TABLE: Mapping[str, Converter] = {
    "ConvInteger": conv_integer,
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": ix.dynamic_quantize,
    "MatMulInteger": ix.int_matmul,
    "QLinearConv": linear_conv,
    "QLinearMatMul": linear_matmul,
    "QuantizeLinear": quantize,
}
