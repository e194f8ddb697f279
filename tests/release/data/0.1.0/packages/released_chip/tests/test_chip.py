"""These tests need no network and no model."""

import numpy as np
import pytest
from shims import ConformReport, GraphBuilder, plan

from released_chip import Chip


@pytest.mark.conform(Chip(), max_cases=20)
def test_it_conforms(conformance: ConformReport) -> None:
    """A sample of each class. `shims conform` runs every case."""
    assert conformance.ok, str(conformance)


def test_a_product_runs_on_the_kernel() -> None:
    x, weight = np.arange(40.0).reshape(2, 20), np.arange(60.0).reshape(3, 20)
    b = GraphBuilder()
    graph = b.build({"y": b.linear(b.input("x", x.shape), b.constant(weight))})
    planned = plan(graph, Chip())
    assert [launch.kernel for launch in planned.launches] == ["product"]
    np.testing.assert_array_equal(planned.run({"x": x})["y"], x @ weight.T)
