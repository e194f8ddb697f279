"""NVFP4 and FP8 weights, which GGUF does not store as we do, on the CPU."""

import numpy as np
import pytest

from shims import GraphBuilder, Knobs, LaneShim, Tensor, WeightFormat, check, plan


@pytest.mark.parametrize(("format", "activations"), [("nvfp4", "two_pass_int8"), ("fp8", "int8_act")])
def test_matmuls_keep_the_contract_and_gathers_are_exact(format, activations):
    rng, b = np.random.default_rng(0), GraphBuilder()
    values = rng.standard_normal((2, 23, 480), np.float32) * 10 ** rng.uniform(-4, 0, (2, 23, 1)).astype(np.float32)
    stack = Tensor.of(values).encoded(WeightFormat(format))
    table = b.constant(weights := stack.between(0, 46))
    outputs = {"y": b.linear(b.input("x", (7, 480)), table), "rows": b.gather(table, b.input("index", (46,), "i32"))}
    graph, lane = b.build(outputs), LaneShim(Knobs(activations=activations))
    inputs = {"x": rng.standard_normal((7, 480), np.float32), "index": np.arange(46)}
    report, made = check(graph, lane, inputs=inputs), plan(graph, lane)
    assert report.ok, str(report)
    np.testing.assert_array_equal(made.run(inputs)["rows"], weights.values())
    assert made.memory.weights == 64 * weights.row_bytes
