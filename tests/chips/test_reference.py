"""The reference chip runs the float64 reference semantics, and nothing else."""

import numpy as np

from shims import GraphBuilder, ReferenceShim, ops, plan
from tests.support.graphs import graph_of, mnemonics, normal, planned

X = normal(3, 32)


def test_it_fuses_nothing():
    def block(b, x):
        norm = b.rms_norm(x + x, b.constant(X[0]))
        return b.activate(b.linear(norm, b.constant(X, "q8_0")), "silu") * b.linear(norm, b.constant(-X, "q8_0"))

    made = planned(block, ReferenceShim(), x=X)
    assert mnemonics(made) == ["add", "rms_norm", "linear", "activate", "linear", "mul"]
    assert all(launch.emulated for launch in made.launches)


def test_it_runs_a_fused_op_by_its_parts():
    made = planned(lambda b, x: ops.AddNorm(x, x, b.constant(X[0]), 0.5).results[1], ReferenceShim(), x=X)
    assert mnemonics(made) == ["add", "rms_norm"]


def test_it_rounds_nothing_between_ops():
    one = np.ones(1, np.float32)
    y = plan(graph_of(lambda b, x: (x + 2.0**-40) - x, x=one), ReferenceShim()).run({"x": one})["y"]
    assert y.dtype == np.float64 and y == 2.0**-40


def test_it_rounds_no_cache():
    b = GraphBuilder()
    cache = b.state("cache", (1,), role="cache")
    made = plan(b.build({"y": b.update(cache, cache + b.input("x", (1,)))}), ReferenceShim())
    made.run({"x": [1]})
    assert made.run({"x": [2.0**-40]})["y"] == 1 + 2.0**-40
