"""Llamas on the cube, with the lane as its fallback."""

from dataclasses import replace

import numpy as np
import pytest

from registry.analysis.verdict import judge
from shims import ANY_LAYOUT, CubeKnobs, CubeShim, Fits, Knobs, LaneShim, Split, check, load, plan
from shims.models.workload import sample_text
from tests.support.checkpoints import save_llama


class Converting(CubeShim):
    """It carries no layout, and so converts around each product."""

    def fits(self, op, g):
        fit = super().fits(op, g)
        carries = isinstance(fit, Fits) and ANY_LAYOUT in (*fit.operands, *fit.results)
        return replace(fit, operands=(), results=()) if carries else fit


def with_lane(cube):
    return Split(cube, LaneShim(Knobs(isa="portable", threads=2)))


@pytest.fixture(scope="module")
def smol():
    return load("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def decoder(smol):
    return smol.decoder(with_lane(CubeShim()))


def test_the_plan_of_a_tiny_llama(tmp_path, golden):
    save_llama(tmp_path, num_hidden_layers=1, num_attention_heads=4, head_dim=32)
    golden("llama_cube", load(tmp_path, weights="q8_0").decoder(with_lane(CubeShim())).plans["wide"].explain())


@pytest.mark.parametrize("width", ["narrow", "wide"])
def test_the_multiply_adds_are_on_the_cube_unit(decoder, width):
    made = decoder.plans[width]
    on_cube = sum(each.multiply_adds for each in made.partitions if each.engine == "cube")
    assert on_cube >= 0.95 * sum(each.multiply_adds for each in made.partitions) > 0
    assert [each.steps for each in made.partitions if each.fallback] == [("embed_tokens:gather",)]
    assert not any(launch.emulated for launch in made.launches)


def test_carrying_layouts_at_least_halves_the_bytes_converted(smol, decoder):
    around = plan(smol.graph(rows=1, context=2048), with_lane(Converting()))
    assert 0 < 2 * decoder.plans["narrow"].conversions.nbytes <= around.conversions.nbytes


def test_it_answers_sensibly(decoder):
    assert "Paris" in "".join(decoder.generate("What is the capital of France?", max_tokens=10))


def test_a_late_layer_is_within_the_contract(smol, decoder):
    """By then the residuals are in the tens of thousands. `shims check` takes every layer, and minutes."""
    wide, places, peak = decoder.plans["wide"], np.arange(20, dtype=np.int32), 0
    inputs = {"tokens": smol.tokenizer.encode(sample_text())[:20], "positions": places, "slots": places}
    with wide.stepping(inputs) as (executor, rows):
        for step in wide.schedule.steps:
            judged = step.name.startswith("layers.20.")
            operands = [executor.value(x, rows) for x in step.op.operands if judged]
            executor.perform((step,), rows)
            if judged:
                results = [executor.value(y, rows) for y in step.op.results]
                verdict = judge(step.op, operands, results, rows, wide.contract)
                assert verdict.within and np.isfinite(verdict.bound), f"{step.name}: {verdict.reason}"
                peak = max(peak, float(np.abs(results[0]).max()))
    assert peak > 10_000


@pytest.mark.parametrize("products", ["f16", "int8"])
def test_a_tiny_llama_is_within_the_contract_with_no_fallback(tmp_path, products):
    save_llama(tmp_path, num_hidden_layers=1, num_attention_heads=4, head_dim=32)
    report = check(load(tmp_path), CubeShim(CubeKnobs(products=products)), tokens=20)
    assert report.ok, str(report)
