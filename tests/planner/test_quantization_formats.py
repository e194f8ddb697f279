"""Paper chips that read activations and weights in each kind of format, and keep their KV cache in it."""

import numpy as np
import pytest

from registry.analysis.work import Meter
from shims import (
    MXFP4,
    MXFP8,
    NVFP4,
    ONE_WORD,
    Contract,
    GraphBuilder,
    QuantFormat,
    ShimsError,
    check,
    load,
    load_graph,
    ops,
    plan,
)
from tests.support.checkpoints import save_llama
from tests.support.paper import Paper

HALF = QuantFormat(sparsity=(2, 4))
FORMATS = [MXFP4, NVFP4, HALF, QuantFormat(element="e4m3", scale_by="row", sparsity=(2, 4)), QuantFormat(cast="e3m2")]


class Reading(Paper):
    def __init__(self, format, cache="f32"):
        self.format, self.contract = format, Contract(name="reading", cache=cache)

    def activation(self, consumer, operand, g):
        return self.format if isinstance(consumer, ops.Linear) else None


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    save_llama(folder := tmp_path_factory.mktemp("llama"), num_hidden_layers=1)
    return load(folder)


def cached(keeps_the_old=False):
    b = GraphBuilder()
    x, slots = b.input("x", (3, 2, 64)), b.input("slots", (3,), "i32")
    cache = b.state("cache", (10, 2, 64), role="cache")
    kept = b.update(cache, b.scatter(cache, slots, x))
    outputs = {"y": b.attention(x, kept, kept, b.input("start", (3,), "i32"), slots + 1)}
    return b.build(outputs | ({"old": cache} if keeps_the_old else {}))


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_matmul_reads_both_operands_in_the_format_and_counts_its_true_size(format):
    rng, b = np.random.default_rng(0), GraphBuilder()
    x, weight = rng.standard_normal((5, 70), np.float32), rng.standard_normal((9, 70), np.float32)
    p = plan(b.build({"y": b.linear(b.input("x", x.shape), b.constant(weight))}), Reading(format))
    np.testing.assert_allclose(p.run({"x": x})["y"], format.round(x) @ format.round(weight).T, atol=1e-5)
    assert p.memory.weights == format.nbytes(weight.shape)
    assert f"{format}[9, 70]" in p.graph.text()
    assert Meter.at_most(p.graph).op(p.graph.ops[-1]).operations == 5 * 9 * 70 * (1 if format.sparsity else 2)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_model_keeps_its_contract(llama, format):
    report = check(llama, Reading(format, cache=format), tokens=6)
    assert report.ok, str(report)


@pytest.mark.parametrize("keeps_the_old", [False, True])
@pytest.mark.parametrize(
    ("cache", "format", "slot_bytes"),
    [
        ("e5m2", QuantFormat(cast="e5m2"), 128),
        ("e2m1", QuantFormat(cast="e2m1"), 64),
        ("tf32", QuantFormat(cast="tf32"), 512),
        ("mxfp8", MXFP8, 128 + 4),
        (NVFP4, NVFP4, 64 + 8 + 4),
        (ONE_WORD, ONE_WORD, 128 + 16),
        (HALF, HALF, 256 + 16),
    ],
    ids=str,
)
def test_the_cache_holds_each_write_as_it_was_quantized(cache, format, slot_bytes, keeps_the_old):
    p = plan(cached(keeps_the_old), Reading(None, cache))
    writes = np.random.default_rng(0).standard_normal((2, 3, 2, 64), np.float32) * np.float32([[[[1]]], [[[0.01]]]])
    for first, x in zip((0, 3), writes, strict=True):
        p.run({"x": x, "slots": first + np.arange(3), "start": np.zeros(3, np.int32)})
    expected = np.concatenate([format.round(x) for x in writes])
    np.testing.assert_allclose(p.state("cache")[:6].astype(np.float64), expected, rtol=2**-23)
    assert p.memory.state == 10 * slot_bytes
    p.set_state("cache", saved := p.state("cache"))
    np.testing.assert_allclose(p.state("cache").astype(np.float64), saved.astype(np.float64), rtol=2**-22)


@pytest.mark.parametrize(
    ("cache", "why"),
    [(QuantFormat(element="e4m3", scale_by="tile"), "not written yet"), ("mxfp5", "mxfp4"), ("e8m0", "e8m0")],
)
def test_a_cache_that_cannot_be_kept_is_refused(cache, why):
    with pytest.raises(ShimsError, match=why):
        Contract(name="bad", cache=cache)


def test_a_saved_graph_keeps_its_formats(tmp_path):
    b = GraphBuilder()
    x = b.input("x", (2, 64))
    graph = b.build({str(format): ops.Quantize(x, format) for format in FORMATS})
    graph.save(tmp_path / "graph.shims")
    assert [y.format for y in load_graph(tmp_path / "graph.shims").outputs.values()] == FORMATS
