"""A correct chip whose kernels are NumPy in f32. Each is a method, so that a subclass can plant a fault in one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import assert_never

import numpy as np

from registry.ir.op import check_indices
from shims import (
    TWO_WORDS,
    Approximation,
    Arithmetic,
    ClassId,
    Contract,
    Decompose,
    DType,
    End,
    Fits,
    HostLink,
    Native,
    Plain,
    PythonLaunch,
    Refuse,
    Rows,
    Support,
    ops,
    rule,
)

F32 = np.float32


@rule(ClassId.ELEMENTWISE)
def subtract_negated(op, g):
    """a - (-b) = a + b"""
    match op:
        case ops.Sub(a, ops.Neg(b)):
            return a + b
        case ops.Sub(ops.Neg(a), b):
            return -(a + b)
    return None


@rule(ClassId.ELEMENTWISE)
def times_reciprocal(op, g):
    """x / c = x * (1 / c), which rounds once more"""
    match op:
        case ops.Div(x, ops.Constant(c)) if x.type.dtype.is_float and c.shape == () and abs(c.values()) > 0.1:
            return x * (1 / float(c.values()))
    return None


class Honest(HostLink):
    def __init__(self):
        super().__init__()

    def name(self):
        return type(self).__name__

    def supports(self, cls: ClassId) -> Support:
        match cls:
            case ClassId.ELEMENTWISE | ClassId.REDUCE | ClassId.PRODUCT | ClassId.MOVE | ClassId.GATHER:
                return Native()
            case ClassId.SCATTER | ClassId.QUANTIZE | ClassId.SOFTMAX | ClassId.RMS_NORM | ClassId.ATTENTION:
                return Native()
            case ClassId.ACTIVATION | ClassId.LAYER_NORM | ClassId.ROTATION | ClassId.ADD_NORM | ClassId.NORM_QUANT:
                return Decompose()
            case ClassId.CAUSAL_CONV | ClassId.GATED_DELTA | ClassId.SCATTER_REDUCE:
                return Decompose()
            case ClassId.TOP_K | ClassId.EXPERT_PRODUCT | ClassId.LATENT_ATTENTION | ClassId.EXPANDED_ATTENTION:
                return Decompose()
            case ClassId.PRODUCT_EPILOGUE | ClassId.MERGED_PRODUCT | ClassId.GATED_PRODUCT | ClassId.GATED_QUANT:
                return Decompose()
            case ClassId.ROTATE_WRITE | ClassId.ELEMENTWISE_CHAIN | ClassId.DECODE_ATTENTION:
                return Decompose()
            case ClassId.PREFILL_ATTENTION | ClassId.ATTENTION_QUANT:
                return Refuse("it has no tiles")
            case ClassId.QUANTIZED_PRODUCT | ClassId.FIXED_POINT | ClassId.FIXED_POINT_CHAIN | ClassId.AFFINE:
                return Decompose()
            case ClassId.CONVOLUTION | ClassId.POOLING | ClassId.MASKED_ATTENTION | ClassId.INTEGER_PRODUCT:
                return Decompose()
            case ClassId.PRODUCT_CHAIN | ClassId.CUSTOM:
                return Decompose()
            case _:
                assert_never(cls)

    def fits(self, op, g):
        if any(x.type.dtype in (DType.F64, DType.E4M3) for x in (op, *op.operands)):
            return Refuse("it has neither f64 nor e4m3")
        if isinstance(op, ops.Quantize) and (op.format != TWO_WORDS or op.type.capacity[-1] % 32):
            return Refuse("it quantizes whole blocks to two words")
        if isinstance(op, ops.Quantize) and op.type.dtype is not DType.F32:
            return Refuse("it quantizes f32")
        if isinstance(op, ops.Softmax) and op.axis != len(op.type.shape) - 1:
            return Refuse("it works along the last axis")
        if isinstance(op, ops.Attention) and op.cap is not None:
            return Refuse("its attention has no soft cap")
        return Fits()

    def activation(self, consumer, operand, g):
        match consumer:
            case ops.Linear(_, ops.Constant(tensor)) if operand == 0 and getattr(tensor.format, "quantized", False):
                return TWO_WORDS
        return None

    def rules(self) -> Sequence:
        return [(End(), subtract_negated), (End(), times_reciprocal)]

    def numerics(self):
        return Contract(name="F32", default=Arithmetic(functions={"exp": Approximation(relative=4e-7)}))

    def link(self):
        return self

    def lowers(self, cls):
        return True

    def lower(self, op, at):
        def kernel(rows, scratch, out, *operands):
            with np.errstate(all="ignore"):
                self.run(op, rows, scratch, out, *operands)

        return [PythonLaunch(kernel, (Rows(1, 1), at.scratch, *at.results, *at.operands))]

    def run(self, op, rows, scratch, out, *operands):
        if method := getattr(self, op.mnemonic, None):
            out[...] = method(op, *(x.astype(F32) if DType.of(x.dtype).is_float else x for x in operands))
        else:
            out[...] = op.evaluate(operands, rows)[0]

    def linear(self, op, x, weight):
        return x @ weight.T

    def mat_mul(self, op, a, b):
        return a @ b

    def gather(self, op, table, index):
        check_indices("gather", index, len(table))
        return table[index]

    def quantize(self, op, x, steps=128, scale_type=F32):
        blocks = x.reshape(*x.shape[:-1], x.shape[-1] // 32, 32).astype(np.float64)
        scale = (np.abs(blocks).max(-1, keepdims=True) / 127).astype(scale_type).astype(np.float64)
        codes = np.rint(np.clip(blocks / self.divisor(scale), -127, 127) * steps)
        return (codes * scale / steps).reshape(x.shape)

    def divisor(self, scale):
        return np.where(scale == 0, 1, scale)

    def softmax(self, op, x):
        weights = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
        return weights / weights.sum(-1, keepdims=True)

    def rms_norm(self, op, x, gain):
        return x / np.sqrt((x * x).sum(-1, keepdims=True) / F32(x.shape[-1]) + F32(op.eps)) * gain

    def attention(self, op, queries, keys, values, start, stop):
        out = np.zeros((*queries.shape[:2], values.shape[2]), F32)
        for row, head in np.ndindex(queries.shape[:2]):
            seen = slice(max(start[row], 0), max(stop[row], 0))
            group = self.group(head, queries.shape[1], keys.shape[1])
            out[row, head] = self.attend(queries[row, head] * F32(op.scale), keys[:, group], values[:, group], seen)
        return out

    def group(self, head, heads, groups):
        return head // (heads // groups)

    def attend(self, query, keys, values, seen):
        return self.softmax(None, keys[seen] @ query) @ values[seen]


class Unfinished(Honest):
    def lowers(self, cls):
        return cls is not ClassId.RMS_NORM


class Negated(Plain):
    def pack(self, values):
        return super().pack(-values)

    def unpack(self, data, rows):
        return -super().unpack(data, rows)


class Negating(Honest):
    """Its norm reads x in a layout of its own, which holds -x. A kernel sees the memory as it is."""

    def fits(self, op, g):
        fit = super().fits(op, g)
        return Fits(operands=("negated",)) if fit == Fits() and isinstance(op, ops.RmsNorm) else fit

    def layout(self, type):
        return (Negated if type.layout else Plain)(type, type.dtype)

    def lower(self, op, at):
        def raw(places):
            return tuple(replace(placed, layout=Plain.of(placed.type)) for placed in places)

        return super().lower(op, replace(at, operands=raw(at.operands), results=raw(at.results)))

    def relayout(self, op, x):
        return -x

    def rms_norm(self, op, x, gain):
        return super().rms_norm(op, -x, gain)
