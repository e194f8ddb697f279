"""Each float type against gfloat, over all its codes, the ties between them and their neighbours."""

import dataclasses

import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats

from numerics import DType, Rounding
from shims import Arithmetic, GraphBuilder, LaneShim, PlanError, ReferenceShim, RunError, ShimsError, plan


def fnuz(like, bias):
    return dataclasses.replace(like, bias=bias, has_nz=False, num_high_nans=0, domain=gfloat.Domain.Finite)


THEIRS = {
    DType.TF32: dataclasses.replace(formats.format_info_bfloat16, k=19, precision=11, num_high_nans=1023),
    DType.E4M3: formats.format_info_ocp_e4m3,
    DType.E5M2: formats.format_info_ocp_e5m2,
    DType.E4M3FNUZ: fnuz(formats.format_info_ocp_e4m3, 8),
    DType.E5M2FNUZ: fnuz(formats.format_info_ocp_e5m2, 16),
    DType.E2M1: formats.format_info_ocp_e2m1,
    DType.E2M3: formats.format_info_ocp_e2m3,
    DType.E3M2: formats.format_info_ocp_e3m2,
    DType.E8M0: formats.format_info_ocp_e8m0,
}


def around_every_tie(info, held):
    with np.errstate(all="ignore"):
        values = gfloat.decode_ndarray(info, np.arange(2**info.k))
        values = np.unique(values[np.isfinite(values)])
        beyond = values[-1] + (values[-1] - values[-2]) * np.array([0.5, 1, 3])
        x = np.concatenate([values, (values[1:] + values[:-1]) / 2, beyond, -beyond]).astype(held)
        x = np.concatenate([x, np.nextafter(x, held(np.inf)), np.nextafter(x, held(-np.inf))])
    return x[np.isfinite(x) & (x >= (-np.inf if info.is_signed else info.min))]


@pytest.mark.parametrize("held", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", THEIRS)
def test_rounding_agrees_with_gfloat(dtype, held):
    info = THEIRS[dtype]
    x = around_every_tie(info, held)

    def same(ours, mode, saturate):
        expected = gfloat.round_ndarray(info, x.astype(np.float64), mode, saturate or not info.num_nans)
        np.testing.assert_array_equal(ours, expected)
        np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(expected[ours == 0]))

    same(dtype.round(x), gfloat.RoundMode.TiesToEven, False)
    same(Rounding(dtype)(x), gfloat.RoundMode.TiesToEven, False)
    same(Rounding(dtype, saturate=True)(x), gfloat.RoundMode.TiesToEven, True)
    same(Rounding(dtype, toward_zero=True)(x), gfloat.RoundMode.TowardZero, True)


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.is_float and dtype is not DType.TF32])
def test_limits_are_those_of_the_numpy_type(dtype):
    info = ml_dtypes.finfo(dtype.numpy)
    assert (dtype.largest, dtype.smallest_normal) == (float(info.max), float(info.smallest_normal))
    assert (dtype.bits, dtype.itemsize, 2 * dtype.unit_roundoff) == (info.bits, dtype.numpy.itemsize, float(info.eps))
    assert DType.of(dtype.numpy) is dtype


@pytest.mark.parametrize("way", [{}, {"toward_zero": True}, {"saturate": True}, {"flush_to_zero": True}], ids=str)
@pytest.mark.parametrize("dtype", THEIRS)
def test_nan_and_infinity_never_become_numbers(dtype, way):
    x = np.array([np.inf, -np.inf, np.nan])
    np.testing.assert_array_equal(Rounding(dtype, **way)(x), x if dtype in (DType.TF32, DType.E5M2) else [np.nan] * 3)


def test_e8m0_has_no_zero_and_no_sign():
    np.testing.assert_array_equal(DType.E8M0.round(np.array([0, 1e-60, -1])), [2.0**-127, 2.0**-127, np.nan])
    with pytest.raises(ShimsError, match="only for scales"):
        Arithmetic(operands="e8m0")


def test_a_type_with_no_infinity_does_not_keep_one_that_has():
    assert not Rounding(DType.E5M2FNUZ).keeps(DType.E5M2)
    assert Rounding(DType.F16).keeps(DType.E5M2)


def through(dtype):
    b = GraphBuilder()
    return b.build({"y": b.cast(b.cast(b.input("x", (2, 3)) * 2.0, dtype), "f32") + 1.0})


@pytest.mark.parametrize("dtype", [dtype for dtype in THEIRS if dtype is not DType.E4M3])
def test_a_paper_chip_casts_to_a_type_that_older_kernels_are_never_given(dtype):
    x = np.array([[0.3, 1.1, 2.7], [0.01, 1.3, 2.9]], np.float32)
    np.testing.assert_array_equal(plan(through(dtype), ReferenceShim()).run({"x": x})["y"], dtype.round(x * 2) + 1)
    with pytest.raises(PlanError, match=f"does not name {dtype}"):
        plan(through(dtype), LaneShim())


def test_inputs_are_rounded_to_their_type_and_nan_is_refused_by_one_that_has_none():
    def run(dtype, x):
        b = GraphBuilder()
        return plan(b.build({"y": b.cast(b.input("x", (1,), dtype), "f32")}), ReferenceShim()).run({"x": x})["y"]

    assert run("tf32", np.float32([1 + 2**-12])) == 1
    with pytest.raises(RunError, match="holds nan"):
        run("e2m1", [np.nan])
