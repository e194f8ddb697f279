import numpy as np

from shims import plan
from tests.support.graphs import evaluate, graph_of, normal


def test_rows_sorted_by_expert_come_back_in_order(lane):
    """Of the 22 choices some experts get whole tiles, and others single rows; 19 outputs fill no whole group."""

    def routed(b, x, scores):
        return b.expert_linear(x, b.constant(normal(5, 19, 64), "q4_0"), b.top_k(scores, 2))

    arrays = {"x": normal(11, 64), "scores": normal(11, 5)}
    graph = graph_of(routed, **arrays)
    got = plan(graph, lane(activations="dequant")).run(arrays)["y"]
    np.testing.assert_allclose(got, evaluate(graph, arrays)["y"], atol=2e-5)
