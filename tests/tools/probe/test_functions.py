"""Functions that add as IEEE 754 does, functions that no contract describes, and faulty ones."""

import json

import numpy as np
import pytest

import shims
from shims import Arithmetic, ClassId, DType, ProbeReport, ShimsError, probe
from tests.support.sampling import sampled
from tests.tools.probe.hidden import H100_FP8, hidden


def products(a, b):
    """[k, m, n], exact."""
    return a.T[:, :, None].astype(np.float64) * b[:, None, :]


def in_order(dtype, step=lambda total, term: total + term):
    def matmul(a, b):
        total = np.zeros((len(a), b.shape[1]), dtype)
        used = a.any(axis=0)
        for term in products(a[:, used], b[used]):
            total = step(total, term).astype(dtype)
        return total

    return matmul


def pairwise(a, b):
    terms = products(a, b).astype(np.float32)
    while len(terms) > 1:
        terms = np.pad(terms, ((0, len(terms) % 2), (0, 0), (0, 0))) if len(terms) % 2 else terms
        terms = terms[::2] + terms[1::2]
    return terms[0]


def kahan(a, b):
    total = lost = np.zeros((len(a), b.shape[1]), np.float32)
    for term in products(a, b).astype(np.float32):
        term = term - lost
        lost, total = (total + term - total) - term, total + term
    return total


def split_k(a, b):
    half, tensor_core = len(b) // 2, hidden(Arithmetic(operands="e4m3", adder=H100_FP8))
    return tensor_core(a[:, :half], b[:half]) + tensor_core(a[:, half:], b[half:])


@pytest.mark.parametrize(("dtype", "name"), sampled([(np.float32, "f32"), (np.float16, "f16")], [1]))
def test_sequential_fma_needs_no_adder(dtype, name):
    report = probe(in_order(dtype), "e5m2" if name == "f16" else "f16")
    assert report.fit == "exact" and "one fused multiply-add at a time" in str(report)
    assert report.arithmetic == Arithmetic(operands=report.given, accumulator=name, result=name)


def test_blas_keeps_the_plain_contract_and_is_found_out_if_it_reads_bf16():
    assert probe(np.matmul).arithmetic == Arithmetic()
    report = probe(lambda a, b: DType.BF16.round(a).astype("f4") @ DType.BF16.round(b).astype("f4"))
    assert report.fit != "none" and report.arithmetic.operands is DType.BF16


@pytest.mark.parametrize("function", sampled([(pairwise,), (kahan,)], [1]))
def test_another_order_is_within_the_bounds_of_f32_but_not_predicted(function):
    report = probe(function, "f16")
    assert (report.fit, report.arithmetic) == ("bounded", Arithmetic(operands="f16")) and report.share < 0.7
    assert "No arithmetic was found that predicts every sum" in str(report)


def test_split_k_is_no_exact_fit_though_its_adder_is_seen():
    report = probe(split_k, "e4m3")
    adder = (report.nearest or report).arithmetic.adder
    assert report.fit != "exact" and report.share < 0.9 and (adder.terms, adder.fraction_bits) == (32, 13)


def test_stochastic_rounding_is_noticed():
    rng = np.random.default_rng(0)

    def stochastic(a, b):
        exact = a.astype(np.float64) @ b
        return DType.BF16.round(
            exact + rng.uniform(-0.5, 0.5, exact.shape) * np.ldexp(exact != 0, np.frexp(exact)[1] - 8)
        )

    report = probe(stochastic, "f16")
    assert report.fit == "none" and report.share < 0.9
    assert "two different results" in str(report) and "Nothing that a contract can express" in str(report)
    assert report.contract is report.source is None


def test_operands_that_round_their_ties_away_are_noted():
    def away(x):
        return ((x.view(np.uint32) + 0x1000) & ~np.uint32(0x1FFF)).view(np.float32)

    tensor_core = hidden(Arithmetic(operands="tf32", adder=H100_FP8))
    report = probe(lambda a, b: tensor_core(away(a), away(b)))
    assert report.arithmetic == Arithmetic(operands="tf32", adder=H100_FP8) and "operands on a tie" in str(report)


def test_the_report_can_be_pasted_and_stored():
    secret = Arithmetic(operands="e4m3", adder=H100_FP8)
    report = probe(hidden(secret), "E4M3", name="mine")
    assert report.source in str(report) and str(report).startswith("mine, given e4m3 values")
    pasted = eval(
        report.source, {name: getattr(shims, name) for name in ("Contract", "Arithmetic", "Adder", "ClassId")}
    )
    assert pasted == report.contract and pasted.arithmetic(ClassId.PRODUCT) == secret
    stored = json.loads(report.to_json())
    assert (stored["version"], stored["share"], stored["ok"]) == (1, 1, True)
    assert ProbeReport(**{name: stored[name] for name in ProbeReport.model_fields}) == report


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda a, b: 1 / 0, r"given a\[64, 64\] and b\[64, 16\]: ZeroDivisionError.*test_functions.py"),
        (lambda a: a, "TypeError"),
        (lambda a, b: (a @ b).T, r"returned the shape \[16, 64\], not \[64, 16\]"),
        (lambda a, b: None, "returned None, not an array of floats"),
        (lambda a, b: (a @ b).astype(int), "returned an array of int64"),
        (lambda a, b: a @ b * np.nan, "does not compute a @ b: it returned NaN"),
        (lambda a, b: a @ b * (1 if len(b) < 100 else np.nan), "returned NaN for a sum of 512"),
        (lambda a, b: a @ abs(b), "does not compute a @ b"),
        ("lane", "takes a chip or a function of two matrices, not str"),
        (shims.ReferenceShim, "is a class"),
    ],
)
def test_a_faulty_target_gets_a_clear_error(target, message):
    with pytest.raises(ShimsError, match=message):
        probe(target)


@pytest.mark.parametrize("operands", ["i8", "e8m0", "f17"])
def test_operands_are_floats(operands):
    with pytest.raises(ShimsError, match=f"unknown .* '{operands}'"):
        probe(np.matmul, operands)
