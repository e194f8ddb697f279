"""erfc is newer than the first release, so it shows what each kind of chip does with an op that it may not know."""

import numpy as np
import pytest
import torch

from shims import (
    Approximation,
    Arithmetic,
    ClassId,
    Contract,
    CubeShim,
    CudaKnobs,
    HostLink,
    LaneShim,
    PlanError,
    PythonLaunch,
    check,
    ops,
    plan,
)
from tests.support.graphs import Linked, Scripted, graph_of

X = np.linspace(-4, 9, 67, dtype=np.float32)
WANTED = torch.erfc(torch.from_numpy(X).double()).numpy()
GRAPH = graph_of(lambda b, x: ops.Erfc(x), x=X)


class Elementwise(HostLink):
    def lowers(self, cls):
        return cls is ClassId.ELEMENTWISE

    def lower(self, op, at):
        def erfc(x, out):
            out[...] = torch.erfc(torch.tensor(x)).numpy()

        return [PythonLaunch(erfc, (*at.operands, *at.results))]


@pytest.mark.parametrize(
    "chip",
    [
        LaneShim(),
        LaneShim(CudaKnobs(chip="h100", simulate=True)),
        Scripted(contract=Contract(name="on paper")),
        Linked(
            Elementwise(),
            contract=Contract(name="new", default=Arithmetic(functions={"erfc": Approximation(relative=1e-6)})),
        ),
    ],
    ids=["cpu", "simulated cuda", "paper", "declared"],
)
def test_the_tail_keeps_its_digits(chip):
    np.testing.assert_allclose(plan(GRAPH, chip).run({"x": X})["y"], WANTED, rtol=1e-6)
    assert check(graph_of(lambda b, x: ops.Erfc(x * 0.9) * 3, x=X), chip, inputs={"x": X}).ok


def test_the_cube_refuses_it_in_fits():
    assert "erfc" in CubeShim().fits(GRAPH.ops[0], GRAPH).why


@pytest.mark.parametrize(
    "chip", [CubeShim(), Linked(Elementwise(), contract=Contract(name="old"))], ids=["cube", "old"]
)
def test_a_chip_without_the_kernel_is_not_given_it(chip):
    with pytest.raises(PlanError, match=r"cannot run ELEMENTWISE: .*erfc"):
        plan(GRAPH, chip)
    assert [launch.fallback for launch in plan(GRAPH, chip, LaneShim()).launches] == [True]
