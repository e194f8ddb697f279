"""Weights that are encoded as MXFP4, NVFP4 and FP8."""

import pickle

import gguf
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

from numerics.scaled_weights import FP8_BY_ROW
from shims import MXFP4, NVFP4, GraphBuilder, ReferenceShim, Tensor, WeightFormat, load_graph, plan

FORMATS = {WeightFormat.MXFP4: MXFP4, WeightFormat.NVFP4: NVFP4, WeightFormat.FP8: FP8_BY_ROW}


@pytest.fixture
def x():
    rng = np.random.default_rng(0)
    return (rng.standard_normal((600, 480)) * 10 ** rng.uniform(-4, -1, (600, 1))).astype(np.float32)


def test_mxfp4_is_encoded_as_gguf_encodes_it_but_for_ties_which_go_to_even(x):
    np.testing.assert_array_equal(WeightFormat.MXFP4.encode(x), gguf.quantize(x, gguf.GGMLQuantizationType.MXFP4))
    ties = np.resize(np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.75]), (1, 32))
    decoded = WeightFormat.MXFP4.decode(WeightFormat.MXFP4.encode(ties))
    assert decoded[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, -1]


def test_nvfp4_is_what_torchao_makes_of_each_whole_matrix(x):
    stack = np.stack([x, x[::-1] * 300])
    for ours, matrix in zip(Tensor.of(stack).encoded(WeightFormat.NVFP4).values(), torch.tensor(stack), strict=True):
        theirs = NVFP4Tensor.to_nvfp4(matrix, per_tensor_scale=per_tensor_amax_to_scale(matrix.abs().max()))
        np.testing.assert_array_equal(ours, theirs.dequantize(torch.float32))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [0, 1e-38, 1, 7e4, 1e36])
@pytest.mark.parametrize("format", FORMATS)
def test_weights_are_what_a_chip_would_quantize_them_to(x, format, size):
    x = x[:8] * np.float32(size)
    np.testing.assert_allclose(format.decode(format.encode(x)), FORMATS[format].round(x), rtol=2**-22, atol=2**-148)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("format", FORMATS)
def test_nan_or_infinity_does_not_become_a_number(x, format, bad):
    x[0, 3] = bad
    decoded = format.decode(format.encode(x[:2]))
    assert not np.isfinite(decoded[0, :16]).any() and np.isfinite(decoded[1]).all()


@pytest.mark.parametrize("format", FORMATS)
def test_they_keep_their_values_and_their_true_size_when_saved(x, format, tmp_path):
    b = GraphBuilder()
    graph = b.build({"y": b.linear(b.input("x", (1, 480)), b.constant(x, format))})
    graph.save(tmp_path / "saved.graph")
    plans = [
        plan(g, ReferenceShim())
        for g in (graph, load_graph(tmp_path / "saved.graph"), pickle.loads(pickle.dumps(graph)))
    ]
    for each in plans:
        assert each.memory.weights == FORMATS[format].nbytes(x.shape)
        np.testing.assert_array_equal(each.run({"x": x[:1]})["y"], plans[0].run({"x": x[:1]})["y"])
