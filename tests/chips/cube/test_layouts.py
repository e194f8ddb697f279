"""FRACTAL_NZ, as the layouts define it and as the kernels write it."""

import numpy as np
import pytest

from shims import Buffer, CubeKnobs, CubeShim, DType, GraphBuilder, Rows, Tensor, TensorType, ops, plan
from shims.chips.cube.layouts import CODES, NZ, Fractal, layout_of
from tests.support.graphs import graph_of, normal


def fractal_nz(x, n0):
    *leading, m, n = x.shape
    padded = np.pad(x, [(0, 0)] * len(leading) + [(0, -m % 16), (0, -n % n0)])
    tiles = padded.reshape(*leading, -(-m // 16), 16, -(-n // n0), n0)
    first = len(leading)
    return tiles.transpose(*range(first), first + 2, first, first + 1, first + 3)


@pytest.mark.parametrize(
    ("dtype", "shape", "n0", "stored"),
    [
        (DType.F16, (8, 100, 30), 16, (8, 2, 7, 16, 16)),
        (DType.I8, (8, 100, 30), 32, (8, 1, 7, 16, 32)),
        (DType.I8, (17, 65), 32, (3, 2, 16, 32)),
        (DType.F32, (2, 3, 16, 32), 16, (2, 3, 2, 1, 16, 16)),
        (DType.F16, (0, 5), 16, (1, 0, 16, 16)),
    ],
)
def test_the_definition(dtype, shape, n0, stored):
    x, layout = (normal(*shape) * 20).astype(dtype.numpy), Fractal(TensorType(shape, dtype), dtype)
    expected = fractal_nz(x, n0)
    assert layout.shape == expected.shape == stored
    assert layout.pack(x).tobytes() == b"".join(map(bytes, layout.pieces(Tensor.of(x)))) == expected.tobytes()
    np.testing.assert_array_equal(layout.unpack(layout.pack(x), 1), x, strict=True)


@pytest.mark.parametrize("layout", [None, NZ])
@pytest.mark.parametrize("shape", [(), (5,), (3, Rows(1, 20), 40), (2, Rows(1, 20))])
def test_codes_read_back_as_their_format_says(layout, shape):
    type = TensorType(shape, DType.F32, CODES, layout)
    x, coded = np.asarray(normal(*type.at(7))), layout_of(type)
    if x.ndim > 1:
        x[0, ..., 0] = np.inf
    np.testing.assert_array_equal(coded.unpack(coded.pack(x), 7), CODES.round(x), strict=True)


@pytest.mark.parametrize(("products", "dtype", "n0"), [("f16", np.float16, 16), ("int8", np.int8, 32)])
def test_a_weight_lies_in_fractals_once_it_is_loaded(products, dtype, n0):
    weight = np.random.default_rng(0).integers(-127, 128, (100, 30)).astype(np.float32)
    weight[:, 0] = 127  # so that every scale is 1
    graph = graph_of(lambda b, x: b.linear(x, b.constant(weight)), x=normal(3, 30))
    made = plan(graph, CubeShim(CubeKnobs(products=products)))
    made.load()
    (product,) = (step for step in made.schedule.steps if isinstance(step.op, ops.Linear))
    stored = made.device.download(product.site.operands[1].buffer)
    assert stored.tobytes().startswith(fractal_nz(weight.astype(dtype), n0).tobytes())
    assert made.conversions.count == 2, "x and the result, but not the weight"


@pytest.mark.parametrize("products", ["f16", "int8"])
def test_every_kernel_pads_with_zeros_below_the_capacity(products):
    b = GraphBuilder()
    x = b.linear(b.input("x", (Rows(1, 70), 37)), b.constant(normal(21, 37)))
    x = b.rms_norm(ops.Sigmoid(x) + x, b.constant(normal(21)), 0)
    x = b.linear(ops.Sigmoid(x), b.constant(normal(45, 21)))
    graph = b.build({"y": b.linear(ops.LastRow(ops.Sigmoid(x)), b.constant(normal(5, 45))), "x": x})
    made, seen = plan(graph, CubeShim(CubeKnobs(products=products))), set()
    with made.stepping({"x": normal(19, 37)}) as (executor, rows):
        for step in made.schedule.steps:
            for result in step.site.results:
                made.device.upload(result.buffer, np.full(result.buffer.nbytes, 0x55, np.uint8))
            executor.perform((step,), rows)
            for result in (result for result in step.site.results if result.type.layout):
                layout = getattr(result.layout, "codes", result.layout)
                data = made.device.download(Buffer(result.buffer.region, result.buffer.offset, layout.nbytes))
                expected = fractal_nz(layout.unpack(data, rows), layout.shape[-1])
                in_use = data.view(expected.dtype).reshape(layout.shape)[:, : expected.shape[1]]
                np.testing.assert_array_equal(in_use, expected, err_msg=step.name)
                seen.add(step.op.mnemonic)
    assert seen == {"relayout", "linear", "sigmoid", "add_norm", "quantize", "last_row"}
