import numpy as np
import pydantic
import pytest

from shims import ClassId, GemvForm, GraphBuilder, Knobs, LaneShim, PlanError, RunError, ShimsError, plan
from shims.target import host


def test_names():
    assert LaneShim().name() == f"cpu-lane:{host().name}:TwoPassInt8"
    assert LaneShim(Knobs(isa="portable", activations="int8_act")).name() == "cpu-lane:portable:Int8Act"


def test_knobs_are_frozen_and_closed():
    for wrong in {"thread": 2}, {"threads": 0}, {"activations": "int4"}:
        with pytest.raises(pydantic.ValidationError):
            Knobs(**wrong)
    with pytest.raises(pydantic.ValidationError):
        Knobs().threads = 1


def test_its_choices_take_text():
    assert LaneShim().on_tensor_cores(GemvForm(rows=8, n=32, k=32, format="q8_0"))
    with pytest.raises(ShimsError, match="'two_pass_int8', 'int8_act' or 'dequant'"):
        LaneShim.attention("int4")
    with pytest.raises(ShimsError, match="go in held="):
        LaneShim(Knobs(), ["add_norm"])


def test_an_unknown_rule_lists_the_shared_ones_and_the_lanes_own():
    with pytest.raises(ShimsError, match=r"Did you mean 'add_norm'.*attention_quant"):
        LaneShim(held=["addnorm"])


def test_fuse_quant_moves_the_quantize_and_changes_no_bit():
    rng = np.random.default_rng(0)
    b = GraphBuilder()
    x = b.rms_norm(b.input("x", (3, 64)), b.constant(rng.random(64)))
    graph = b.build({"y": b.linear(x, b.constant(rng.standard_normal((5, 64)), format="q8_0"))})
    fused, apart = (plan(graph, LaneShim(Knobs(fuse_quant=fuse))) for fuse in (True, False))
    assert [launch.cls for launch in fused.launches] == [ClassId.NORM_QUANT, ClassId.PRODUCT]
    assert [launch.cls for launch in apart.launches] == [ClassId.RMS_NORM, ClassId.QUANTIZE, ClassId.PRODUCT]
    assert "fuse_quant is off" in apart.explain()
    inputs = {"x": rng.standard_normal((3, 64))}
    np.testing.assert_array_equal(fused.run(inputs)["y"], apart.run(inputs)["y"])


def test_float64_is_refused_by_name():
    b = GraphBuilder()
    with b.scope("wide"):
        graph = b.build({"y": -b.input("x", (3,), "f64")})
    with pytest.raises(PlanError, match=r"wide: cpu-lane.* cannot run ELEMENTWISE: it has no f64 arithmetic"):
        plan(graph, LaneShim())


@pytest.mark.parametrize("index", [-2, 3])
def test_a_computed_index_is_checked_in_the_kernel(index):
    b = GraphBuilder()
    at, kept = b.input("at", (2,), "i32") + 1, b.state("kept", (4, 3))
    with b.scope("write"):
        b.update(kept, b.scatter(kept, at, b.input("rows", (2, 3))))
    writes = plan(b.build({}), LaneShim())
    with pytest.raises(RunError, match=r"write:scatter.*an index is out of range"):
        writes.run({"at": [0, index], "rows": np.ones((2, 3))})
    assert not writes.state("kept").any()

    b = GraphBuilder()
    reads = plan(b.build({"y": b.gather(b.constant(np.eye(4)), b.input("at", (2,), "i32") + 1)}), LaneShim())
    with pytest.raises(RunError, match="an index is out of range"):
        reads.run({"at": [0, index]})
    np.testing.assert_array_equal(reads.run({"at": [2, -1]})["y"], np.eye(4)[[3, 0]])
