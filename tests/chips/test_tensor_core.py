"""The tensor cores on paper: their knobs, their reports, and whole graphs and models on them."""

import numpy as np
import pytest

from shims import (
    ClassId,
    Contract,
    DType,
    ShimsError,
    TensorCoreKnobs,
    TensorCoreShim,
    check,
    chip_table,
    conform,
    load,
    plan,
)
from shims.chips import catalog
from tests.support.adders import gpu
from tests.support.checkpoints import save_llama
from tests.support.graphs import graph_of, normal
from tests.support.sketches import ProductLink, Sketch, layers

SETTINGS = {
    "v100": {"gpu": "v100"},
    "tf32": {"gpu": "a100", "operands": "tf32"},
    "fp8": {"operands": "e4m3"},
    "fp8 in blocks": {"operands": "e4m3", "scaling": "block", "promote_every": 128},
    "e5m2": {"gpu": "ada", "operands": "e5m2", "scaling": "tensor"},
    "mxfp4": {"operands": "mxfp4"},
    "nvfp4": {"operands": "nvfp4"},
}


def chip(**knobs):
    return TensorCoreShim(TensorCoreKnobs(**knobs))


def linear(x, w, **knobs):
    graph = graph_of(lambda b, x: b.linear(x, b.constant(w)), x=x)
    return plan(graph, chip(**knobs)).run({"x": x})["y"]


@pytest.mark.parametrize(("name", "operands"), [("v100", "f16"), ("a100", "tf32"), ("ada", "e5m2"), ("h100", "e4m3")])
def test_a_plan_gives_the_gpus_bits(name, operands):
    x, w = normal(3, 200), normal(9, 200)
    got = linear(x, w, gpu=name, operands=operands, scaling="none", promote_every=64)
    np.testing.assert_array_equal(got, gpu(name, operands, promote_every=64).dot(x[:, None], w))


def test_fp8_is_scaled_by_row_and_by_channel_after_the_sum():
    x, w = normal(3, 200) * np.float32([[1e4], [1], [1e-4]]), normal(9, 200) / 50
    x_scales, w_scales = (np.abs(each).max(1, keepdims=True) / np.float32(448) for each in (x, w))
    sums = gpu("h100", "e4m3").dot(DType.E4M3.round(x / x_scales)[:, None], DType.E4M3.round(w / w_scales))
    np.testing.assert_allclose(linear(x, w, operands="e4m3"), sums * x_scales * w_scales.T, rtol=2e-7)


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"gpu": "a100", "operands": "e4m3"}, "the a100 has no e4m3 tensor cores; these do: ada, h100"),
        ({"gpu": "v100", "operands": "mxfp4"}, "no bf16 tensor cores, on which mxfp4 is modelled"),
        ({"operands": "e4m3", "promote_every": "16"}, "a multiple of 32"),
        ({"gpu": "b200"}, "the knob gpu cannot be 'b200'"),
    ],
)
def test_knobs_that_do_not_suit_the_gpu(knobs, message):
    with pytest.raises(ShimsError, match=message):
        catalog.find("tensor-core").build(knobs)


def test_its_name_gives_the_scaling_of_fp8_which_its_contract_does_not():
    assert chip(operands="e4m3", scaling="block").name() == "tensor-core (h100, e4m3, scaling=block)"
    assert chip(scaling="block").name() == "tensor-core (h100, f16)"


@pytest.mark.parametrize("name", SETTINGS)
def test_it_keeps_its_contract(name):
    report = check(layers(), chip(**SETTINGS[name]))
    assert report.ok, str(report)


def test_a_model_in_fp8_keeps_the_contract(tmp_path):
    save_llama(tmp_path, num_hidden_layers=1)
    report = check(load(tmp_path), chip(operands="e4m3"), tokens=8)
    assert report.ok, str(report)


def test_it_conforms():
    parts = ["product", "convolution", "expert_product", "attention", "masked_attention", "latent_attention"]
    report = conform(chip(**SETTINGS["fp8 in blocks"]), parts=parts, max_cases=3, max_elements=4096)
    assert report.ok, str(report)


def test_reports_describe_the_adder():
    shim = chip(operands="e4m3", promote_every=128)
    for report in plan(layers(), shim).summary(), check(layers(), shim), chip_table({"mine": shim}):
        text = " ".join(str(report).split())
        assert "32 at a time aligned to 13 bits, rounded toward zero to 13 bits, moved to f32 every 128" in text
        assert "f32 sums" not in text


@pytest.mark.parametrize("terms", [8, 4])
def test_check_and_conform_demand_the_bits_of_an_exact_adder(terms):
    def kernel(x, weight, out):
        out[...] = gpu("a100", "f16", terms=terms).dot(x[..., None, :], weight)

    def limit(op):
        return op.cls is ClassId.PRODUCT and (op.mnemonic != "linear" or op.type.dtype is not DType.F32) and "no kernel"

    shim = Sketch([ClassId.RMS_NORM], limit=limit, link=ProductLink(kernel))
    shim.contract = Contract(name="A100", classes={ClassId.PRODUCT: gpu("a100", "f16", exact=True)})
    checked, conformed = check(layers(), shim), conform(shim, parts=["product"], max_cases=12, max_elements=4096)
    assert checked.ok == conformed.ok == (terms == 8), f"{checked}\n{conformed}"
    assert ("BROKEN: exact sums" in str(checked)) == ("fails the exact sums test" in str(conformed)) == (terms == 4)
