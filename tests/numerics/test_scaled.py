"""Scaled floats and sparsity, against gfloat and torchao."""

from itertools import product

import gfloat
import numpy as np
import pytest
import torch
from gfloat import formats
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor
from torchao.sparsity.utils import mask_creator

from shims import MXFP4, MXFP6, MXFP8, NVFP4, QuantFormat, ShimsError

MX = {
    MXFP4: (formats.format_info_mxfp4_e2m1, torch.float4_e2m1fn_x2),
    MXFP6: (formats.format_info_mxfp6_e2m3, "fp6_e2m3"),
    MXFP6.model_copy(update={"element": "e3m2"}): (formats.format_info_mxfp6_e3m2, "fp6_e3m2"),
    MXFP8: (formats.format_info_mxfp8_e4m3, torch.float8_e4m3fn),
    MXFP8.model_copy(update={"element": "e5m2"}): (formats.format_info_mxfp8_e5m2, torch.float8_e5m2),
}
FP8 = [QuantFormat(element="e4m3", scale_by=by, block=16) for by in ("tensor", "channel", "row", "block", "tile")]
EVERY = [*MX, NVFP4, *FP8, NVFP4.model_copy(update={"sparsity": (2, 4)})]
HALF = QuantFormat(sparsity=(2, 4))


@pytest.fixture(params=["f32", "bf16"])
def x(request):
    """bf16 values often lie on ties."""
    rng = np.random.default_rng(0)
    values = torch.tensor(rng.standard_normal((256, 256)) * 10 ** rng.uniform(-4, 2, (256, 1)), dtype=torch.float32)
    return (values if request.param == "f32" else values.bfloat16().float()).numpy()


@pytest.mark.parametrize("format", MX, ids=str)
def test_mx_agrees_with_gfloat_on_every_code_and_tie(format):
    info = MX[format][0]
    levels = np.unique(gfloat.decode_ndarray(info.etype, np.arange(2**info.etype.k)))
    levels = levels[np.isfinite(levels)]
    ties = (levels[1:] + levels[:-1]) / 2
    values = np.concatenate([levels, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    for peak, scale in (1, 1), (0.999 * 2 ** (info.etype.emax + 1) / levels[-1], 2.0**-40), (1, 2.0**-127):
        blocks = np.column_stack([np.resize(values, (len(values) // 31 + 1, 31))] * 2)[:, :32]
        blocks[:, 31] = peak * levels[-1]
        expected = [gfloat.quantize_block(info, block, gfloat.compute_scale_amax) for block in blocks * scale]
        np.testing.assert_array_equal(format.round(blocks * scale), expected)


@pytest.mark.parametrize("format", MX, ids=str)
def test_mx_agrees_with_torchao(x, format):
    expected = MXTensor.to_mx(torch.tensor(x), MX[format][1], 32).dequantize(torch.float32)
    np.testing.assert_array_equal(format.round(x), expected)


def test_nvfp4_has_the_elements_and_scales_of_torchao(x):
    above = per_tensor_amax_to_scale(torch.tensor(x).abs().max())
    theirs, ours = NVFP4Tensor.to_nvfp4(torch.tensor(x), per_tensor_scale=above), NVFP4.split(x)
    assert ours.tensor_scale == above.item()
    np.testing.assert_array_equal(ours.scales[:, ::16], theirs.scale.float())
    np.testing.assert_allclose(NVFP4.round(x), theirs.dequantize(torch.float32), rtol=2**-22)


@pytest.mark.parametrize(("element", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)])
@pytest.mark.parametrize(
    ("scale_by", "granularity"),
    [("tensor", PerTensor()), ("row", PerRow()), ("block", PerBlock([1, 128])), ("tile", PerBlock([128, 128]))],
)
def test_scaled_fp8_agrees_with_torchao(x, element, dtype, scale_by, granularity):
    theirs = Float8Tensor.from_hp(torch.tensor(x), dtype, granularity)
    format = QuantFormat(element=element, scale_by=scale_by, block=128)
    np.testing.assert_array_equal(format.split(x).elements, theirs.qdata.float())
    np.testing.assert_array_equal(format.round(x), theirs.dequantize())


def test_a_channel_on_the_last_axis_is_a_row_of_the_transpose(x):
    by_channel = QuantFormat(element="e4m3", scale_by="channel", axis=-1)
    np.testing.assert_array_equal(by_channel.round(x), QuantFormat(element="e4m3", scale_by="row").round(x.T).T)


def test_sparsity_agrees_with_torchao():
    x = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    np.testing.assert_array_equal(HALF.round(x), x * mask_creator(torch.tensor(x).abs()).numpy())


def test_sparsity_keeps_the_first_of_equals_and_any_nan():
    groups = np.array(list(product([0, 1, -1, 2, np.inf, np.nan], repeat=4)))
    order = np.argsort(-np.nan_to_num(np.abs(groups), nan=9, posinf=8), kind="stable")
    expected = groups.copy()
    np.put_along_axis(expected, order[:, 2:], 0, 1)
    np.testing.assert_array_equal(HALF.round(groups), expected)


@pytest.mark.parametrize("fields", [{"cast": "f16"}, {"scale_by": "row"}, {"element": "e4m3", "scale_by": "tensor"}])
def test_sparsity_comes_before_any_format(x, fields):
    both = QuantFormat(**fields, sparsity=(2, 4))
    np.testing.assert_array_equal(both.round(x), QuantFormat(**fields).round(HALF.round(x)))


@pytest.mark.parametrize("size", [1e-40, 1e-33, 1, 1e35])
@pytest.mark.parametrize("format", EVERY, ids=str)
def test_values_that_were_read_back_split_as_they_were_stored(x, format, size):
    x = x * np.float32(size)
    again, first = format.split(format.round(x)), format.split(x)
    np.testing.assert_array_equal(again.values(), first.values())
    np.testing.assert_equal(tuple(again), tuple(first))


@pytest.mark.parametrize("format", [MXFP4, NVFP4, *FP8[-2:], HALF], ids=str)
def test_a_short_last_group_is_padded_with_zeros(x, format):
    padded = np.zeros((64, 64), np.float32)
    padded[:37, :43] = x[:37, :43]
    np.testing.assert_array_equal(format.round(x[:37, :43]), format.round(padded)[:37, :43])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", EVERY[:-1], ids=str)
@pytest.mark.parametrize("largest", [0, 1e-45, 1e-38, 2_100, 70_000, float(np.finfo(np.float32).max)])
def test_extreme_groups_stay_finite_and_near(format, largest):
    values = np.linspace(-largest, largest, 64).reshape(2, 32)
    assert (format.scales(values) > 0).all()
    assert np.abs(format.round(values) - values).max() <= largest / 4 + 2.0**-128


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", EVERY, ids=str)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_nan_or_infinity_spoils_its_group_and_no_other(format, bad):
    values = np.ones((32, 32))
    values[0, 7] = bad
    spoiled = np.isnan(format.round(values))
    assert spoiled[0, :16].all()
    assert spoiled[16:].any() == (format.scale_by == "tensor")


@pytest.mark.parametrize("format", [*EVERY, HALF], ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (0, 32), (3, 0), (1,)])
def test_empty_and_single_values(format, shape):
    np.testing.assert_allclose(format.round(np.full(shape, 1.5)), np.full(shape, 1.5), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("format", "text", "nbytes"),
    [
        (MXFP4, "mxfp4", 64 * (48 + 3)),
        (MXFP6, "mxfp6", 64 * (72 + 3)),
        (NVFP4, "nvfp4", 64 * (48 + 6) + 4),
        (QuantFormat(element="e5m2", scale_by="block", block=64, scale="e8m0"), "e5m2/64:e8m0", 64 * (96 + 2)),
        (QuantFormat(element="e4m3", scale_by="tile", block=64), "e4m3/64x64", 64 * 96 + 2 * 4),
        (QuantFormat(element="e4m3", scale_by="row", sparsity=(2, 4)), "e4m3/row+2:4", 64 * (48 + 12 + 4)),
        (QuantFormat(cast="e2m1"), "e2m1", 64 * 48),
        (HALF, "2:4", 64 * (48 * 4 + 12)),
    ],
)
def test_names_and_sizes(format, text, nbytes):
    assert (str(format), format.nbytes((64, 96))) == (text, nbytes)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"element": "e4m3"}, "needs scale_by"),
        ({"element": "i8", "scale_by": "row"}, "takes a float type"),
        ({"element": "e8m0", "scale_by": "row"}, "with a sign"),
        ({"element": "e4m3", "scale_by": "row", "scale": "i8"}, "scale is one of"),
        ({"element": "e4m3", "scale_by": "row", "zero_point": True}, "for integer codes"),
        ({"element": "e4m3", "scale_by": "row", "static": True}, "integer codes"),
        ({"scale_by": "block", "scale": "e8m0"}, "needs an element"),
        ({"sparsity": (4, 2)}, "keeps some"),
    ],
)
def test_meaningless_formats_are_refused(fields, why):
    with pytest.raises(ShimsError, match=why):
        QuantFormat(**fields)
