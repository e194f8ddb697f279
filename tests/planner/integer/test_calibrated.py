"""Float graphs on a chip with static formats."""

import numpy as np
import pytest

from numerics import Tensor, WeightFormat
from registry import idioms as ix
from shims import (
    Before,
    ClassId,
    DType,
    GraphBuilder,
    PlanError,
    ReferenceShim,
    RunError,
    check,
    load,
    ops,
    plan,
    rule,
    why,
)
from tests.support.checkpoints import save_llama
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


def test_the_host_refuses_a_nan_and_saturates_an_infinity():
    b = GraphBuilder()
    graph = b.build({"y": b.input("x", (3,)) * 2})
    made = plan(graph, PaperNpu(), calibration=min_max(graph, {"x": [-1.0, 0, 1]}))
    np.testing.assert_allclose(made.run({"x": [-np.inf, 0, np.inf]})["y"], [-2, 0, 2], atol=0.02)
    with pytest.raises(RunError, match=r"x.*holds a NaN"):
        made.run({"x": [0, np.nan, 0]})


FUNCTIONS = {
    "hard swish": lambda b, x: x * ix.clamp(x + 3, 0, 6) / 6,
    "mish": lambda b, x: x * ops.Tanh(ops.Log(ops.Exp(x) + 1)),
    "leaky": lambda b, x: b.where(ix.less(x, 0), x * 0.1, x),
    "quick gelu": lambda b, x: x * ops.Sigmoid(x * 1.702),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_one_value_is_one_table(name):
    b = GraphBuilder()
    graph = b.build({"y": FUNCTIONS[name](b, b.input("x", (400,)))})
    made, decibels = accuracy(graph, {"x": np.linspace(-5, 5, 400)})
    assert [op.mnemonic for op in on_chip(made)] == ["transfer", "table"] and decibels > 40


WINDOW = ops.Window((3, 3), (2, 2), pads=((1, 1), (1, 1)))
LAYERS = {
    "difference": lambda b, x, y: x - y,
    "product": lambda b, x, y: x * y,
    "quotient": lambda b, x, y: x / (ops.Abs(y) + 1),
    "by a vector": lambda b, x, y: x / b.constant([1.0, -2, 3, 0.5]) + b.constant([1.0, 2, 3, 4]),
    "concatenation": lambda b, x, y: b.concat([b.activate(x, "relu"), y * 3, x]),
    "padding": lambda b, x, y: ix.pad(x, [(0, 0), (1, 2), (0, 0), (0, 0)]),
    "larger": lambda b, x, y: ix.maximum(x, y),
    "choice": lambda b, x, y: b.where(ix.less(b.constant(np.arange(4.0)), 2), x, y),
    "larger, by a comparison": lambda b, x, y: b.where(ix.less(x, y), y, x),
    "largest of the unmasked": lambda b, x, y: b.reduce(b.where(b.constant([True, False, True, True]), x, -1e9), "max"),
    "sum pool": lambda b, x, y: b.pool(x, "sum", WINDOW),
    "average pool": lambda b, x, y: ix.avg_pool(x + 2, (3, 3), pads=[(1, 1), (1, 1)]),
    "matmul of activations": lambda b, x, y: b.matmul(x, b.transpose(y, (0, 1, 3, 2))),
    "weights that vary": lambda b, x, y: b.linear(x, b.reshape(y, (-1, 4))),
    "rms norm": lambda b, x, y: b.rms_norm(x, b.constant([1.0, -2, 3, 0.5])),
    "rope": lambda b, x, y: b.rotate(b.reshape(x, (12, 6, 4)), *[b.constant(np.full((12, 2), 0.5**0.5))] * 2),
    "half precision": lambda b, x, y: b.cast(x, DType.F16) * b.cast(y, DType.F16),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_runs_in_integers(name):
    b, random = GraphBuilder(), np.random.default_rng(0)
    graph = b.build({"z": LAYERS[name](b, b.input("x", (2, 6, 6, 4)), b.input("y", (2, 6, 6, 4)))})
    made, decibels = accuracy(graph, {key: random.standard_normal((2, 6, 6, 4), np.float32) for key in "xy"})
    assert decibels > 29
    assert not any(x.type.dtype.is_float for op in on_chip(made) for x in (op, *op.operands))


@pytest.mark.parametrize("bits", [8, 16])
def test_a_comparison_with_a_number_is_right_at_every_code(bits):
    b = GraphBuilder()
    x, mask = b.input("x", (2001,)), b.input("mask", (2,))
    tests = {"one": ix.equal(mask, 1), "under one": ix.less(mask, 1), "far": ix.less(mask, np.inf)}
    graph = b.build(tests | {"positive": ix.less(0, x), "negative": ix.less(x, 0), "high": ix.less(0.3, x)})
    inputs = {"x": np.linspace(-1, 1, 2001), "mask": np.array([0.0, 1])}
    got = plan(graph, PaperNpu(activation_bits=bits), calibration=min_max(graph, inputs)).run(inputs)
    for name, wanted in in_floats(graph, inputs).items():
        within_a_step = 0 if name in tests else 1 + 2000 // 2**bits
        assert np.count_nonzero(got[name] != wanted) <= within_a_step, name


def test_every_constant_of_a_matmul_is_rounded_on_record():
    b, random = GraphBuilder(), np.random.default_rng(0)
    stored = Tensor.of(random.standard_normal((8, 32), np.float32)).encoded(WeightFormat.Q4_0)
    y = b.linear(b.input("x", (2, 4, 32)), b.constant(stored))
    graph = b.build({"y": b.matmul(b.constant(random.standard_normal((2, 5, 4))), y)})
    made, _ = accuracy(graph, {"x": random.standard_normal((2, 4, 32))})
    constants = {(each.outcome, each.subject) for each in made.decisions if each.op == "constant"}
    assert constants == {("requantized", "i8/static-channel"), ("quantized", "i8/static-tensor")}


@pytest.mark.parametrize("hidden", [-1e4, -65504, -3.4e38])
def test_a_mask_wrecks_no_scale_even_if_calibration_met_no_padding(hidden):
    graph, inputs = encoder(hidden=hidden)
    unpadded = inputs | {"mask": np.ones_like(inputs["mask"])}
    _, decibels = accuracy(graph, inputs, calibration=min_max(graph, unpadded))
    assert decibels > 24 > 15 > sqnr(in_floats(graph, unpadded)["y"], in_floats(graph, inputs)["y"])


SHOWN = np.arange(16) < 9
ALIBI = np.linspace(0, 1500, 16)[np.r_[:12, 15, 15, 15, 15]]


def hiding(b, x):
    return b.where(b.constant(SHOWN), x, -np.inf)


def log_softmax(b, x):
    below = x - b.reduce(x, "max")
    return b.where(b.constant(SHOWN), below - ops.Log(b.reduce(ops.Exp(below), "sum")), 0)


def shared_scores(b, x):
    return b.softmax(b.reshape(hiding(b, x), (-1, 32))) * b.reshape(x, (-1, 32))


def scores(b, x, gain):
    return b.linear(x, b.constant(gain * np.eye(16)))


MASKS = {
    "filled, then moved": lambda b, x: shared_scores(b, ops.Tanh(x)),
    "among small scores": lambda b, x: b.softmax(b.reshape(hiding(b, scores(b, x, 1e-3)), (-1, 32))),
    "in a log-softmax": lambda b, x: log_softmax(b, hiding(b, x)),
    "among wide scores": lambda b, x: b.softmax(scores(b, x, 300) + b.constant(np.where(SHOWN, 0, -1e9))),
    "a long constant bias": lambda b, x: b.softmax(x + b.constant(ALIBI + np.arange(16) / 2)),
    "a long bias that varies": lambda b, x: b.softmax(scores(b, x, 1) + (x + b.constant(ALIBI + np.arange(16) / 2))),
    "a shortcut, and no mask": lambda b, x: b.softmax(scores(b, x / 100, 100) + x / 100),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_hides_what_it_should_and_nothing_else(name):
    b = GraphBuilder()
    graph = b.build({"y": MASKS[name](b, b.input("x", (64, 16)))})
    inputs = {"x": np.random.default_rng(0).standard_normal((64, 16), np.float32)}
    assert accuracy(graph, inputs, PaperNpu(activation_bits=16))[1] > 30


@pytest.mark.parametrize("causal", [False, True])
def test_sdpa_takes_a_bias_in_its_mask_and_gives_zeros_for_a_hidden_row(causal):
    b, random = GraphBuilder(), np.random.default_rng(0)
    operands = [b.input(key, (1, 6, heads, 8)) for key, heads in zip("qkv", (4, 2, 2), strict=True)]
    graph = b.build({"y": ops.MaskedAttention(*operands, b.input("mask", (1, 1, 6, 6)), 0.35, causal)})
    inputs = {x.key: random.standard_normal(x.type.shape, np.float32) for x in graph.inputs}
    inputs["mask"][0, 0, 2] = inputs["mask"][0, 0, 3:, 1] = -np.inf
    made, decibels = accuracy(graph, inputs)
    assert decibels > 30 and not made.run(inputs)["y"][0, 2].any()


def test_more_bits_for_a_value_reach_its_readers_and_what_is_folded_into_it():
    graph, inputs = residual_network()
    made, _ = accuracy(graph, inputs, calibration=min_max(graph, inputs).widened("stem:conv"))
    read = {op.name: op.x.type.dtype for op in on_chip(made) if isinstance(op, ops.QuantizedConv | ops.Pool)}
    assert read == {"stem": DType.I8, "": DType.I16, "depthwise": DType.I16}


def test_a_value_on_the_fallback_is_never_rounded():
    graph, inputs = residual_network()
    calibration = min_max(graph, inputs).on_fallback("narrow:add")
    made, decibels = accuracy(graph, inputs, calibration=calibration, fallback=ReferenceShim())
    pinned = {(op.name, op.mnemonic) for op in made.graph.ops if op.place.pinned}
    assert pinned == {("narrow", "linear"), ("narrow", "add"), ("shortcut", "add"), ("shortcut", "activate")}
    assert decibels > 30 and "narrow" not in [each.source for each in made.decisions if each.outcome == "quantized"]
    with pytest.raises(PlanError, match="sends narrow to the fallback, but there is none"):
        plan(graph, PaperNpu(), calibration=calibration)


def test_a_pinned_op_stays_in_floats():
    made, decibels = accuracy(*encoder(), fallback=ReferenceShim(), pin={ClassId.LAYER_NORM: "fallback"})
    assert decibels > 28 and [op.place.fallback for op in made.graph.ops if op.cls is ClassId.LAYER_NORM] == [True] * 3


def test_what_integers_cannot_do_is_refused_with_the_reason_or_falls_back():
    b = GraphBuilder()
    x, gain = b.input("x", (2, 8)), b.input("gain", (8,))
    with b.scope("norm"):
        graph = b.build({"y": b.rms_norm(x * x, gain) + x})
    inputs = {"x": np.linspace(-2, 2, 16).reshape(2, 8), "gain": np.ones(8)}
    with pytest.raises(PlanError, match=r"(?s)cannot run RMS_NORM.*name a fallback.*cannot do this rms_norm"):
        accuracy(graph, inputs)
    made, decibels = accuracy(graph, inputs, fallback=ReferenceShim())
    assert decibels > 35 and {"table", "rescale"} <= {op.mnemonic for op in on_chip(made)}
    report = why(graph, PaperNpu(), require="semantics", calibration=min_max(graph, inputs))
    assert [(case.cls, case.reason) for case in report.cases if case.outcome == "refused"] == [
        (ClassId.RMS_NORM, "it has no float arithmetic")
    ]


class WideSums(PaperNpu):
    """It reads 16 bits everywhere but in matmuls."""

    def activation(self, consumer, operand, g):
        format = super().activation(consumer, operand, g)
        narrow = format is None or consumer.cls is ClassId.PRODUCT
        return format if narrow else format.model_copy(update={"bits": 16})


def test_a_value_that_is_read_in_two_widths_is_narrowed_on_record():
    made, decibels = accuracy(*encoder(), WideSums())
    assert {op.x.type.dtype for op in on_chip(made) if isinstance(op, ops.QuantizedLinear)} == {DType.I8}
    assert [each.source for each in made.decisions if each.outcome == "requantized"] == [
        "embedding.norm",
        "attention.norm",
    ]
    assert decibels > accuracy(*encoder())[1] + 1


class IntegerMatmuls(ReferenceShim):
    """A chip with floats, whose matmuls alone read static codes."""

    def activation(self, consumer, operand, g):
        return PaperNpu().activation(consumer, operand, g) if consumer.cls is ClassId.PRODUCT else None


def test_a_chip_may_ask_for_static_formats_in_some_ops_only():
    graph, inputs = encoder()
    made, decibels = accuracy(graph, inputs, IntegerMatmuls())
    classes = {op.cls for op in made.graph.ops}
    assert decibels > 30 and ClassId.PRODUCT not in classes
    assert {ClassId.QUANTIZED_PRODUCT, ClassId.SOFTMAX, ClassId.LAYER_NORM} <= classes
    with pytest.raises(PlanError, match=r"has no scales.*shims calibrate"):
        plan(graph, IntegerMatmuls())


def test_a_decoder_keeps_its_kv_cache_as_codes(tmp_path):
    save_llama(tmp_path, num_hidden_layers=1)
    model, tokens = load(tmp_path), np.arange(3, 15, dtype=np.int32)
    places = np.arange(12, dtype=np.int32)
    calibration = min_max(
        model.graph(12, 16, all_logits=True), {"tokens": tokens, "positions": places, "slots": places}
    )
    wanted = model.decoder(ReferenceShim(), 16).feed(tokens, all_logits=True)
    decoder = model.decoder(PaperNpu(), 16, calibration=calibration)
    prompt = decoder.feed(tokens[:8], all_logits=True)
    singly = np.stack([decoder.feed([token]) for token in tokens[8:]])
    assert sqnr(np.concatenate([prompt, singly]), wanted) > 22
    assert {state.type.dtype for state in decoder.plans["narrow"].graph.states} == {DType.I8}
    assert decoder.plans["narrow"].crossings.count == 1


def test_check_is_exact_on_the_chip_and_drifts_from_the_floats():
    graph, inputs = residual_network()
    report = check(graph, PaperNpu(), inputs=inputs, calibration=min_max(graph, inputs))
    (main,) = report.plans
    assert report.ok and 1e-3 < main.end.drift < 3e-2
    assert {each.bound for each in main.launches if not each.fallback} == {0}
    assert "no floats; exact 32-bit sums" in str(report) and "f32 sums" not in str(report)


def test_check_still_finds_a_rule_that_changes_the_result():
    @rule(on=ops.Add)
    def subtracts(op, g):
        return ops.Sub(*op.operands)

    class Faulty(PaperNpu):
        def rules(self):
            return [(Before("last_row"), subtracts)]

    graph, inputs = residual_network()
    report = check(graph, Faulty(), inputs=inputs, calibration=min_max(graph, inputs))
    assert [fault.key for fault in report.faults] == ["rule subtracts"]


def test_why_counts_only_the_chips_own_ops():
    graph, inputs = residual_network()
    report = why(graph, PaperNpu(), require="semantics", calibration=min_max(graph, inputs))
    assert report.ok and {case.outcome for case in report.cases} == {"emulated"}
    assert ClassId.AFFINE not in {case.cls for case in report.cases}
    assert not any(lack.error for lack in report.next.classes)
