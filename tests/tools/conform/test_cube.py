"""The cube conforms, in samples; and faults in its layouts would show."""

from dataclasses import replace

import pytest

from shims import ClassId, CubeKnobs, CubeShim, conform, ops
from shims.chips.cube.link import CubeLink

NATIVE = [
    *("elementwise", "reduce", "product", "move", "gather", "scatter", "quantize"),
    *("rms_norm", "attention", "add_norm", "norm_quant"),
]


def test_its_answers_cover_every_class():
    report = conform(CubeShim(), parts=["coverage"], mypy=False)
    assert report.ok, str(report)


def test_a_case_reaches_each_of_its_rules():
    report = conform(CubeShim(), parts=["rules"], max_cases=1)
    assert report.ok and all(report.rules.values()), str(report)


@pytest.mark.parametrize(
    ("knobs", "parts"),
    [({}, NATIVE), ({"products": "int8", "head_alignment": 1}, ["product", "quantize", "prefill_attention"])],
    ids=["default", "int8"],
)
def test_its_kernels(knobs, parts):
    report = conform(CubeShim(CubeKnobs(**knobs)), parts=parts, max_cases=8, max_elements=20_000, require_kernels=True)
    assert report.ok, str(report)
    assert all(tally.kernel for tally in report.classes.values()), str(report)


def failures(part, fault):
    """Of a cube whose launches have been through `fault(op, arguments)`."""

    class Link(CubeLink):
        def lower(self, op, at):
            return [replace(each, arguments=fault(op, each.arguments)) for each in super().lower(op, at)]

    class Planted(CubeShim):
        def link(self):
            return Link(self.knobs)

    return [each.reason for each in conform(Planted(), parts=[part], max_cases=3, max_elements=20_000).failures]


def mistaking_panels(arguments, name):
    *before, _, step, run, padded = arguments[name]
    return {**arguments, name: (*before, run.value, step, run, padded)}


def test_a_fault_that_shows_only_when_a_layout_is_carried():
    found = failures(ClassId.RMS_NORM, lambda op, given: mistaking_panels(given, "x") if "gain" in given else given)
    assert found and all(reason.startswith("in the layout nz: result 0") for reason in found)


@pytest.mark.parametrize(("layout", "argument"), [("nz", "out"), (None, "a")])
def test_a_fault_in_either_conversion(layout, argument):
    def fault(op, given):
        return mistaking_panels(given, argument) if isinstance(op, ops.Relayout) and op.layout == layout else given

    found = failures(ClassId.RMS_NORM, fault)
    assert found and all("in its part relayout(" in reason for reason in found)


def test_padding_that_a_conversion_leaves_unwritten():
    def fault(op, given):
        return {**given, "out": (*given["out"][:-1], 0)} if isinstance(op, ops.Relayout) else given

    assert any("change with memory that holds no operand" in reason for reason in failures(ClassId.PRODUCT, fault))
