"""Chips whose kernels quantize to scaled floats, and keep their KV cache in them."""

import numpy as np
import pytest

from numerics import Rounding
from shims import MXFP4, NVFP4, ClassId, Contract, DType, Fits, Plain, QuantFormat, Refuse, conform, ops
from shims.planner.chip import Chip
from shims.tools.conform import casefile
from shims.tools.conform.case_runner import CaseRunner
from shims.tools.conform.suite import Suite
from tests.tools.conform.honest import Honest

SPARSE_FP8 = QuantFormat(element="e4m3", scale_by="row", sparsity=(2, 4))


class Scaling(Honest):
    def __init__(self, format, cache=None):
        super().__init__()
        self.format, self.cache = format, cache or format

    def fits(self, op, g):
        if isinstance(op, ops.Quantize):
            return Fits() if (op.format, op.type.dtype) == (self.format, DType.F32) else Refuse("it has one format")
        return super().fits(op, g)

    def activation(self, consumer, operand, g):
        return self.format if isinstance(consumer, ops.Linear) and consumer.type.dtype is DType.F32 else None

    def layout(self, type):
        return Plain.of(type)

    def numerics(self):
        return Contract(name="Scaling", cache=self.cache, default=super().numerics().default)

    def quantize(self, op, x):
        return self.format.read_back(x)


class Truncating(Scaling):
    def quantize(self, op, x):
        x, (_, scales, above) = self.format.pruned(x), self.format.split(x)
        return Rounding(self.format.element, toward_zero=True)(x / scales / above) * scales * above


class Forgetting(Scaling):
    def scatter(self, op, target, index, rows):
        return op.evaluate([target, index, np.zeros_like(rows) if op.type.quant else rows])[0]


@pytest.mark.parametrize("format", [MXFP4, NVFP4, SPARSE_FP8], ids=str)
def test_a_right_quantizer_passes_and_one_that_truncates_fails(format):
    report = conform(Scaling(format), parts=["quantize", "product"], max_cases=30, max_elements=20_000)
    assert report.ok and report.classes["quantize"].kernel, str(report)
    wrong = conform(Truncating(format), parts=["quantize"], max_cases=30, max_elements=50_000)
    assert {each.fault for each in wrong.failures} == {"bound"}


def in_own_format(shim, cls):
    """Each case in which the cache is as the chip keeps it, saved and loaded again, and its outcome."""
    chip = Chip(shim)
    own = [case for case in Suite(chip, 0, None).cases(cls) if f"{shim.cache}[" in case.name]
    return [CaseRunner(chip)(casefile.decode(casefile.encode(case))).status for case in own]


@pytest.mark.parametrize("cls", [ClassId.SCATTER, ClassId.ATTENTION])
@pytest.mark.parametrize("cache", [NVFP4, "e5m2"], ids=str)
def test_the_cache_is_written_and_read_in_the_chips_own_format(cache, cls):
    assert in_own_format(Scaling(NVFP4, cache), cls) == ["kernel"] * 3


def test_a_fault_in_writing_a_quantized_cache_is_caught():
    assert in_own_format(Forgetting(MXFP4), ClassId.SCATTER) == ["failed"] * 3


def test_kernels_meet_only_the_types_that_their_contract_names():
    chip = Chip(Scaling(MXFP4, "e2m1"))
    casts = [case for case in Suite(chip, 0, None).cases(ClassId.ELEMENTWISE) if case.edition > 1]
    statuses = {
        dtype: {CaseRunner(chip)(case).status for case in casts if any(x.type.dtype == dtype for x in case.graph.nodes)}
        for dtype in ("e2m1", "e5m2", "tf32")
    }
    assert statuses == {"e2m1": {"kernel"}, "e5m2": {"refused"}, "tf32": {"refused"}}
