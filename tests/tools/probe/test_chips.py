"""Chips against their declarations."""

import numpy as np
import pytest
from shims_simulator import SimulatorShim

import shims
from shims import (
    Adder,
    Approximation,
    Arithmetic,
    ClassId,
    Contract,
    CubeShim,
    DType,
    Knobs,
    LaneShim,
    QuantFormat,
    ShimsError,
    probe,
)
from tests.support.paper import Paper
from tests.support.sampling import sampled
from tests.tools.probe.hidden import H100, H100_FP8
from tests.tools.probe.planted import Planted


def verdicts(report):
    return {each.subject: each.contradicts for each in report.differences}


def pasted(report):
    return eval(report.source, {name: getattr(shims, name) for name in shims.__all__ if name[0].isupper()})


@pytest.mark.parametrize(
    ("chip", "operands"),
    sampled([(lambda: LaneShim(Knobs(threads=1)), "f32"), (CubeShim, "f16"), (SimulatorShim, "f32")], [0, 1]),
)
def test_an_honest_chip_is_no_contradiction(chip, operands):
    report = probe(chip(), functions=False)
    assert report.ok and not report.emulated and report.fit != "none"
    assert (report.arithmetic.operands, report.arithmetic.accumulator, report.shapes) == (operands, "f32", 3)
    assert pasted(report) == report.contract and report.contract.cache == report.declared.cache


@pytest.mark.parametrize(
    ("declared", "real", "subjects"),
    [
        (Arithmetic(), Arithmetic(operands="tf32", adder=H100), {"operands", "adder"}),
        (Arithmetic(adder=H100), Arithmetic(adder=Adder(terms=8, fraction_bits=25)), {"adder.terms"}),
        (Arithmetic(adder=H100), Arithmetic(adder=H100, flush_to_zero=True), {"flush_to_zero"}),
        (Arithmetic(adder=H100), Arithmetic(adder=H100, saturate=True, result="f16"), {"saturate", "result"}),
    ],
)
def test_a_device_that_contradicts_its_contract_is_found_out_and_keeps_the_one_printed(declared, real, subjects):
    report = probe(Planted(Contract(name="Claimed", default=declared), real), functions=False)
    assert not report.ok and {each for each in verdicts(report) if "sums" not in each} == subjects
    assert "CONTRADICTS" in str(report)
    assert not probe(Planted(pasted(report), real), functions=False).differences


def test_doing_better_than_declared_differs_without_contradicting():
    declared = Contract(name="Modest", default=Arithmetic(operands="bf16", adder=H100_FP8))
    report = probe(Planted(declared, Arithmetic(operands="tf32", adder=H100_FP8)), functions=False)
    assert verdicts(report) == {"operands": False} and report.ok


def test_a_fault_that_no_arithmetic_describes_is_caught_by_the_bounds():
    chip = Planted(Contract(name="F32"), lambda a, b: a[:, :1000] @ b[:1000])
    report = probe(chip, functions=False)
    assert report.fit == "none" and verdicts(report) == {"positive sums of 2048 terms": True}


def test_the_error_of_a_function_is_measured():
    def rough(x):
        return np.exp(x) * (1 + 3e-4 * np.cos(9 * x))

    matmuls = Arithmetic(adder=H100)
    declared = Contract(name="F32", classes=dict.fromkeys([ClassId.PRODUCT, ClassId.ELEMENTWISE], matmuls))
    report = probe(Planted(declared, matmuls, exp=rough))
    errors = {each.name: each for each in report.functions}
    assert errors["exp"].relative == pytest.approx(3e-4, rel=0.01) and not errors["exp"].emulated
    assert errors["sqrt"].ulps <= 0.5 and errors["erfc"].refused
    assert verdicts(report) == {"exp": True}
    assert report.contract.arithmetic(ClassId.ELEMENTWISE).functions == {"exp": Approximation(relative=2**-10)}
    assert probe(Planted(pasted(report), matmuls, exp=rough)).ok


def test_emulated_functions_stay_as_they_were_declared():
    class MatmulsOnly(Planted):
        def lowers(self, cls):
            return cls is ClassId.PRODUCT

    declared = Contract(name="Rough", default=Arithmetic(adder=H100, functions={"exp": Approximation(relative=1e-3)}))
    report = probe(MatmulsOnly(declared, Arithmetic(adder=H100)))
    assert all(each.emulated for each in report.functions) and pasted(report) == declared


def test_a_chip_that_takes_only_f16_is_probed_in_f16():
    real = Arithmetic(operands="f16", adder=H100_FP8)
    chip = Planted(Contract(name="Half", classes={ClassId.PRODUCT: real}), real, only=DType.F16)
    with pytest.raises(ShimsError, match="runs no matmul of f32: it has only f16"):
        probe(chip)
    report = probe(chip, "f16", functions=False)
    assert report.ok and report.arithmetic == real.model_copy(update={"result": "f16"})


def test_a_chip_with_no_contract_gets_one():
    report = probe(Planted(None, Arithmetic(adder=H100)), functions=False)
    assert report.ok and "declares no contract" in str(report)
    assert report.contract.arithmetic(ClassId.PRODUCT) == Arithmetic(adder=H100)


@pytest.mark.parametrize("weights", [QuantFormat(cast="e4m3"), QuantFormat(cast="bf16", sparsity=(2, 4))], ids=str)
def test_operands_in_two_formats_are_no_contradiction(weights):
    class Mixed(Paper):
        def activation(self, consumer, operand, g):
            return weights if operand else QuantFormat(cast="bf16")

    report = probe(Mixed(Contract(name="Mixed", default=Arithmetic(operands="bf16", adder=H100))), functions=False)
    assert (report.fit, report.differences) == ("exact", ())
    assert f"as bf16 and {weights}" in str(report)
