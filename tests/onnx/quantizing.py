"""A small network with every op that onnxruntime's static quantizer rewrites, and the files that this makes of it."""

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

from tests.onnx.models import normal, parsed

NETWORK = """net (float[2, 3, 12, 12] x) => (float[2, 5] y, float[2, 5] logits) {
    stem = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
    active = Relu (stem)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
    depthwise = Conv <pads = [1, 0, 1, 2], group = 8> (pooled, w2, b2)
    leaky = LeakyRelu <alpha = 0.2> (depthwise)
    pointwise = Conv (leaky, w3)
    gate = Sigmoid (pointwise)
    gated = Mul (gate, leaky)
    residual = Add (gated, pooled)
    chosen = Where (mask, residual, leaky)
    joined = Concat <axis = 1> (chosen, gated)
    smooth = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (joined)
    mean = GlobalAveragePool (smooth)
    flat = Flatten (mean)
    hidden = MatMul (flat, w4)
    logits = Gemm <transB = 1> (hidden, w5, b5)
    y = Softmax (logits)
}"""
SHAPES = {"w1": (8, 3, 3, 3), "w2": (8, 1, 3, 3), "w3": (8, 8, 1, 1), "w4": (16, 64), "w5": (5, 64)}
INPUTS = {"x": normal(2, 3, 12, 12)}

SETTINGS = {
    "qdq s8": {"quant_format": QuantFormat.QDQ},
    "qdq u8 by channel": {"activation_type": QuantType.QUInt8, "per_channel": True},
    "qdq u8 weights": {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8, "per_channel": True},
    "qdq int4 by channel": {"weight_type": QuantType.QInt4, "per_channel": True},
    "qdq uint4": {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt4},
    "qdq int16": {"activation_type": QuantType.QInt16, "per_channel": True},
    "qdq uint16": {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QUInt8},
    "qdq uint16 contrib": {"activation_type": QuantType.QUInt16},
    # Without VNNI, onnxruntime's products of full-range signed weights saturate.
    "qoperator s8": {"quant_format": QuantFormat.QOperator, "reduce_range": True},
    "qoperator u8 by channel": {
        "quant_format": QuantFormat.QOperator,
        "activation_type": QuantType.QUInt8,
        "per_channel": True,
        "reduce_range": True,
    },
    "qoperator u8 weights": {
        "quant_format": QuantFormat.QOperator,
        "activation_type": QuantType.QUInt8,
        "weight_type": QuantType.QUInt8,
    },
}


class Samples(CalibrationDataReader):
    def __init__(self, *samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


def quantized(folder, setting):
    """The path of the file."""
    weights = {name: normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:]))) for name, shape in SHAPES.items()}
    biases = {"b1": normal(8), "b2": normal(9)[1:], "b5": normal(5), "mask": normal(6, 6) > 0}
    onnx.save(parsed(NETWORK, 21, **weights, **biases), folder / "float.onnx")
    path = folder / f"{setting}.onnx"
    options = {"ForceQuantizeNoInputCheck": True, "UseQDQContribOps": "contrib" in setting}
    quantize_static(folder / "float.onnx", path, Samples(INPUTS), extra_options=options, **SETTINGS[setting])
    return path
