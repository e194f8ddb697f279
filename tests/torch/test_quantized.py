"""Models that torchao's PT2E flow has converted, against themselves in eager mode."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

import shims.torch
from shims import ShimsError, ops, plan
from shims.chips.reference import ReferenceShim
from tests.support.integer import PaperNpu

pytestmark = pytest.mark.filterwarnings("ignore:XNNPACKQuantizer is deprecated")

QUANTIZED = torch.ops.quantized_decomposed
X = torch.randn(2, 3, 10, 10, generator=torch.Generator().manual_seed(0))
"""The average pool takes an odd number of codes, so that it meets no tie."""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.depthwise, self.head = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        return self.head(nn.functional.adaptive_avg_pool2d(x + self.depthwise(x), 1).flatten(1))


def by_xnnpack(activations=None, **options):
    config = xnnpack.get_symmetric_quantization_config(**options)
    if activations:
        spec = replace(config.input_activation, **activations)
        config = replace(config, input_activation=spec, output_activation=spec)
    return xnnpack.XNNPACKQuantizer().set_global(config)


QUANTIZERS = {
    "int4 by channel": lambda: by_xnnpack(is_per_channel=True, weight_qmin=-8, weight_qmax=7),
    "uint16 in int32": lambda: by_xnnpack({"dtype": torch.int32, "quant_min": 0, "quant_max": 65535}),
    "dynamic": lambda: by_xnnpack(is_per_channel=True, is_dynamic=True),
    "x86": lambda: x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config()),
}


@cache
def converted(name):
    torch.manual_seed(0)
    prepared = prepare_pt2e(torch.export.export(Net().eval(), (X,)).module(), QUANTIZERS[name]())
    prepared(X)
    return convert_pt2e(prepared)


@cache
def exported(name):
    return shims.torch.export(converted(name), X)


def assert_as_eager(found, model):
    """One 8-bit code that rounds the other way would fail this."""
    with torch.no_grad():
        np.testing.assert_allclose(found, model(X), atol=1e-4)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_an_exported_model_keeps_its_scales(name):
    graph = exported(name)
    bits = {op.bits for op in graph.ops if isinstance(op, ops.Affine)}
    assert bits == {"int4 by channel": {4, 8}, "uint16 in int32": {8, 16}}.get(name, {8})
    assert_as_eager(plan(graph, ReferenceShim()).run({"x": X.numpy()})["output"], converted(name))


@pytest.mark.parametrize("name", ["int4 by channel", "uint16 in int32"])
def test_an_exported_model_becomes_integer_ops(name):
    """Its biases are floats, and are rounded to the scale of the sums."""
    graph = exported(name)
    made, step = plan(graph, PaperNpu()), graph.outputs["output"].scale.tensor.values()
    assert [op.mnemonic for op in made.graph.ops if op.type.dtype.is_float] == ["dequantize_linear"]
    np.testing.assert_allclose(made.run({"x": X.numpy()})["output"], converted(name)(X).detach(), atol=2.01 * step)


def test_a_file_is_read(tmp_path):
    model = converted("int4 by channel")
    torch.export.save(torch.export.export(model, (X,)), tmp_path / "model.pt2")
    graph = shims.torch.load(tmp_path / "model.pt2")
    assert_as_eager(plan(graph, ReferenceShim()).run({"x": X.numpy()})["output"], model)


def test_a_model_is_compiled():
    with torch.no_grad():
        found = torch.compile(converted("x86"), backend="shims", options={"chip": "reference"}, fullgraph=True)(X)
    assert_as_eager(found, converted("x86"))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def by_token(choose):
    def both_ways(x):
        scale, zero = choose(x, torch.int8)
        codes = QUANTIZED.quantize_per_token(x, scale, zero, -128, 127, torch.int8)
        return codes, QUANTIZED.dequantize_per_token(codes, scale, zero, -128, 127, torch.int8, torch.float32)

    return both_ways


def by_group(x):
    scale, zero = torch.linspace(0.1, 0.4, 120).reshape(60, 2), torch.linspace(-2.3, 2.3, 120).reshape(60, 2)
    codes = QUANTIZED.quantize_per_channel_group(x.reshape(60, 10), scale, zero, -8, 7, torch.int8, 5)
    return codes, QUANTIZED.dequantize_per_channel_group(codes, scale, zero, -8, 7, torch.int8, 5, torch.float32)


def symmetric(x):
    scale, zero = QUANTIZED.choose_qparams_symmetric.tensor(x, 0, 255, 1e-7, torch.uint8)
    codes = QUANTIZED.quantize_per_tensor.tensor2(x / 2, scale, zero, torch.tensor(9), torch.tensor(140), torch.uint8)
    return codes, QUANTIZED.dequantize_per_tensor.tensor(codes, scale, zero, 0, 255, torch.uint8)


def narrowed(x):
    codes, scale, zero = (x * 9).to(torch.int8), x[..., :1].bfloat16(), torch.zeros(2, 3, 10, 1)
    return codes, QUANTIZED.dequantize_per_token(codes, scale, zero, -128, 127, torch.int8, torch.float32)


@pytest.mark.parametrize(
    "function",
    [
        by_token(QUANTIZED.choose_qparams_per_token),
        by_token(QUANTIZED.choose_qparams_per_token_asymmetric),
        by_group,
        symmetric,
        narrowed,
    ],
    ids=["by token", "by token with zero points", "by group", "symmetric", "narrowed scales"],
)
def test_the_other_ops_are_eagers(function):
    graph = shims.torch.export(Calling(function), X)
    assert all(type.dtype != "f64" for op in graph.ops for type in op.types), "most chips have no doubles"
    for ours, theirs in zip(plan(graph, ReferenceShim()).run({"x": X.numpy()}).values(), function(X), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def test_codes_of_a_type_that_graphs_lack_are_refused():
    with pytest.raises(ShimsError, match=r"quantize_per_tensor.*graphs have no torch\.uint16"):
        shims.torch.export(Calling(lambda x: QUANTIZED.quantize_per_tensor(x, 0.1, 0, 0, 65535, torch.uint16)), X)
