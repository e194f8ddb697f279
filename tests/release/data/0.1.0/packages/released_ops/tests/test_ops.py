"""These tests need no network and no model."""

import numpy as np
import pytest
from shims import GraphBuilder, LaneShim, conform, plan

from released_ops import soft_cap


def test_its_kernel_conforms() -> None:
    report = conform(LaneShim(), ops=[soft_cap])
    assert report.ok and report.classes["custom"].kernel, str(report)


def test_it_runs_in_a_graph() -> None:
    x, b = np.linspace(-9, 9, 7), GraphBuilder()
    planned = plan(b.build({"y": soft_cap(b.input("x", x.shape), cap=2.0)}), LaneShim())
    assert [launch.kernel for launch in planned.launches] == ["soft_cap_cpu"]
    np.testing.assert_allclose(planned.run({"x": x})["y"], 2 * np.tanh(x / 2), rtol=1e-6)


def test_it_runs_in_torch() -> None:
    torch = pytest.importorskip("torch")
    from shims.torch import register_op

    op, x = register_op(soft_cap), torch.linspace(-9, 9, 7, requires_grad=True)
    torch.library.opcheck(op, (x, 2.0))
    assert torch.autograd.gradcheck(op, (x.double(), 2.0))
