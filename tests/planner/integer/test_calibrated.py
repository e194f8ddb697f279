"""Float graphs on a chip with static formats."""

import numpy as np
import pytest

from numerics import Tensor, WeightFormat
from shims import GraphBuilder, PlanError, ReferenceShim, ops, plan
from tests.support.integer import PaperNpu, encoder, in_floats, min_max, residual_network, sqnr


def on_chip(made):
    return [op for op in made.graph.ops if not op.place.fallback]


def accuracy(graph, inputs, chip=None, calibration=None, **options):
    made = plan(graph, chip or PaperNpu(), calibration=calibration or min_max(graph, inputs), **options)
    got, wanted = made.run(inputs), in_floats(graph, inputs)
    return made, min(sqnr(got[name], wanted[name]) for name in wanted)


@pytest.mark.parametrize(
    ("knobs", "least"),
    [
        ({}, 28),
        ({"rounding": "double"}, 28),
        ({"multiplier_bits": 16}, 28),
        ({"activation_bits": 16}, 38),
        ({"weight_bits": 4}, 10),
        ({"weight_bits": 4, "weight_block": 8}, 18),
    ],
)
@pytest.mark.parametrize("network", [residual_network, encoder])
def test_the_chip_sees_no_float_and_the_result_is_close(network, knobs, least):
    made, decibels = accuracy(*network(), PaperNpu(**knobs))
    assert decibels > least
    assert not any(x.type.dtype.is_float for op in on_chip(made) for x in (op, *op.operands))
    assert made.fallback == "host" and made.crossings.count <= 2
    rescales = [op for op in on_chip(made) if isinstance(op, ops.Rescale) and op.multiplier_bits == 32]
    assert {op.rounding for op in rescales} == (
        set() if "multiplier_bits" in knobs else {knobs.get("rounding", "single")}
    )


def test_batch_norms_relus_and_max_pools_add_no_rounding():
    graph, inputs = residual_network()
    made, _ = accuracy(graph, inputs)
    stem = [op.mnemonic for op in on_chip(made)][:5]
    assert stem == ["transfer", "transpose", "quantized_conv", "rescale", "pool"]
    rounded = [each.source for each in made.decisions if each.outcome == "quantized" and "calibration" in each.reason]
    assert len(rounded) == 7  # the image, three convolutions, the sum, the mean and the logits


def test_planning_reads_no_weight():
    reads = []
    values = np.random.default_rng(0).standard_normal((96, 64)).astype(np.float32)
    weight = Tensor(values.shape, WeightFormat.F32, lambda a, b: reads.append(a) or values[a:b].view(np.uint8))
    b = GraphBuilder()
    graph = b.build({"y": b.linear(b.input("x", (2, 64)), b.constant(weight), b.constant(np.ones(96)))})
    calibration = min_max(graph, {"x": values[:2]})
    reads.clear()
    made = plan(graph, PaperNpu(), calibration=calibration)
    made.explain()
    assert not reads
    made.run({"x": values[:2]})
    assert reads and made.memory.weights < 1.3 * values.size


def test_a_chip_without_scales_says_how_to_get_them():
    for fallback in None, ReferenceShim():
        with pytest.raises(PlanError, match=r"needs static scales.*shims calibrate MODEL"):
            plan(residual_network()[0], PaperNpu(), fallback)
