"""No kernel lets one accumulator take a long sum. Equal terms are the worst case, since their errors add up."""

import numpy as np
import pytest

from registry import idioms as ix
from shims import Contract, CubeKnobs, CubeShim, CudaKnobs, LaneShim, ops, plan
from tests.support.graphs import Scripted, graph_of, meant

TENTH, LONG = np.float32(0.1), 1 << 20
CLOSE = 1e-5
"""One accumulator is off by 1e-3 or more after 100,000 such terms."""
CHIPS = {
    "lane": (LaneShim, LONG),
    "cube": (lambda: CubeShim(CubeKnobs(vector_bytes=1 << 24)), LONG),
    "cuda": (lambda: LaneShim(CudaKnobs(simulate=True)), 1 << 13),
}


def ran(function, chip, **arrays):
    made = plan(graph_of(function, **arrays), chip)
    assert not any(launch.emulated for launch in made.launches)
    return made.run(arrays)["y"]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", CHIPS)
def test_a_mean(name, axis):
    """The simulated GPU is slow, so there the sum is only as long as it takes for one accumulator to be off by 7e-5."""
    chip, count = CHIPS[name]
    x = np.full((count + 3, 3) if axis == 0 else (3, count + 3), TENTH)
    np.moveaxis(x, axis, 0)[5, 1:] = np.inf, np.nan
    got = ran(lambda b, x: ix.reduce_mean(x, axis), chip(), x=x)
    np.testing.assert_allclose(got, [TENTH, np.inf, np.nan], rtol=CLOSE)


def test_a_count_goes_past_the_last_whole_number_that_f32_can_step_to():
    assert ran(lambda b, x: ix.reduce_sum(x, 0), LaneShim(), x=np.ones((17_000_000, 2), "f4")).tolist() == [17e6] * 2


ROWS = {
    "rms_norm": lambda b, x: ix.rms_norm(x, -1, None, 0),
    "layer_norm": lambda b, x: ix.layer_norm(x, -1, None, None, 0),
    "softmax": lambda b, x: ops.Softmax(x, 1),
}


@pytest.mark.parametrize(("name", "op"), [*(("lane", op) for op in ROWS), ("cube", "rms_norm")])
def test_a_sum_along_a_row(name, op):
    x = np.resize(np.float32([0.1, 0.7]), (1, LONG))
    np.testing.assert_allclose(ran(ROWS[op], CHIPS[name][0](), x=x), meant(ROWS[op], x=x), rtol=CLOSE)


@pytest.mark.parametrize(("rows", "transposed"), [(1, False), (1, True), (9, False)])
def test_a_matmul(rows, transposed):
    x = np.full((rows, LONG // 4 + 5), TENTH)
    w = np.ones((x.shape[1], 1), "f4") * np.float32([1, 2, np.inf])
    product = (lambda b, x, w: ops.Linear(x, w)) if transposed else (lambda b, x, w: ops.MatMul(x, w))
    got = ran(product, LaneShim(), x=x, w=w.T if transposed else w)
    np.testing.assert_allclose(got, np.float64(x) @ w, rtol=CLOSE)


def test_a_chip_on_paper():
    x = np.full((LONG, 2), TENTH)
    made = plan(graph_of(lambda b, x: ix.reduce_mean(x, 0), x=x), Scripted(contract=Contract(name="F32")))
    np.testing.assert_allclose(made.run({"x": x})["y"], TENTH, rtol=CLOSE)


def test_a_pool():
    got = ran(lambda b, x: ops.Pool(x, "sum", ops.Window((500, 500))), LaneShim(), x=np.full((1, 500, 501, 2), TENTH))
    np.testing.assert_allclose(got, np.full((1, 1, 2, 2), 25_000), rtol=CLOSE)
