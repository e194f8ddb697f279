"""The cube's limits, tiles and rules. Only the tests that run a plan compile anything."""

import ast
import subprocess
import sys
from itertools import product
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import shims
from shims import CubeKnobs, CubeShim, DType, PlanError, ShimsError, check, ops, plan
from shims.chips import cube as package
from shims.chips.cube.kernels import instructions
from shims.chips.cube.layouts import CODES, n0
from shims.chips.cube.tiles import Tile
from tests.support.graphs import graph_of, meant, mnemonics, normal

INDEX = np.arange(3, dtype=np.int32)
SMALLEST = {"left_bytes": 512, "right_bytes": 512, "sum_bytes": 1024}


def cube(**knobs):
    return CubeShim(CubeKnobs(**knobs))


def linear(k, n):
    return graph_of(lambda b, x: b.linear(x, b.constant(normal(n, k))), x=normal(3, k))


def lookup(**stored):
    return graph_of(lambda b, at: b.gather(b.constant(normal(8, 32), **stored), at), at=INDEX)


def attention(width):
    cache = normal(40, 1, width)
    return graph_of(
        lambda b, q, k, v, at: b.attention(q, k, v, at, at + 9), q=normal(3, 2, width), k=cache, v=cache, at=INDEX
    )


def negation(dtype):
    return graph_of(lambda b, x: -x, x=np.ones(3, dtype))


@pytest.mark.parametrize(
    ("graph", "past", "within", "reason"),
    [
        (linear(1, 8), {}, {"least_side": 1}, r"k is 1, .* at least 2 \(least_side\)"),
        (linear(8, 1), {}, {"least_side": 1}, r"n is 1, .* at least 2 \(least_side\)"),
        (linear(133_145, 2), {"products": "int8"}, {}, r"133145 int8 products may overflow 32 bits"),
        (linear(3, 2), {"products": "int8", "accumulator_bits": 16}, {"products": "int8"}, "overflow 16 bits"),
        (linear(257, 2), {"products": "int8", "vector_bytes": 1024}, {"vector_bytes": 1024}, "linear.*a row of 257"),
        (negation(np.int64), {}, {"int64": True}, r"no 64-bit arithmetic \(int64\)"),
        (lookup(), {"table_bytes": 1023}, {"table_bytes": 1024}, r"takes 1,024 bytes, .* 1,023 \(table_bytes\)"),
        (
            graph_of(lambda b, x: ops.Quantize(x, CODES), x=normal(2, 257)),
            {"vector_bytes": 1024},
            {"vector_bytes": 1028},
            r"a row of 257 in f32 .* \(vector_bytes\)",
        ),
    ],
)
def test_a_limit_gives_its_reason_and_its_knob_lifts_it(graph, past, within, reason):
    with pytest.raises(PlanError, match=reason):
        plan(graph, cube(**past))
    assert not any(launch.emulated for launch in plan(graph, cube(**within)).launches)


@pytest.mark.parametrize(
    ("graph", "reason"), [(negation(np.float64), "no f64 arithmetic"), (lookup(format="q8_0"), "cannot decode q8_0")]
)
def test_what_no_knob_lifts(graph, reason):
    with pytest.raises(PlanError, match=reason):
        plan(graph, cube(int64=True))


@pytest.mark.parametrize(
    ("width", "knobs", "reason"),
    [
        (24, {}, "head width 24 is not a multiple of 16 (head_alignment)"),
        (1, {"head_alignment": 1}, "(least_side)"),
        *((32, {knob: size}, f"({knob})") for knob, size in SMALLEST.items()),
    ],
)
def test_attention_that_the_cube_unit_refuses_stays_on_the_vector_unit(width, knobs, reason):
    made = plan(attention(width), cube(**knobs))
    assert made.launches[-1].engine == "vector" and reason in made.explain()
    assert plan(attention(32), cube()).launches[-1].engine == "cube"


def test_a_norm_wider_than_the_vector_buffer_is_decomposed():
    graph = graph_of(lambda b, x: b.rms_norm(x, b.constant(normal(300)), 1e-5), x=normal(2, 300))
    assert mnemonics(plan(graph, cube())) == ["rms_norm"]
    assert "reduce" in mnemonics(plan(graph, cube(vector_bytes=1024)))


def test_tiles_are_whole_fractals_that_fit_the_buffers():
    buffers = product((512, 5000, 65536), (512, 3000, 65536), (1024, 7000, 131072))
    for (left, right, sums), dtype, m in product(buffers, (DType.F16, DType.I8), (1, 300)):
        (op,) = graph_of(lambda b, x, w: b.linear(x, w), x=normal(m, 100), w=normal(200, 100)).ops
        tile = Tile.of(op, dtype, CubeKnobs(left_bytes=left, right_bytes=right, sum_bytes=sums))
        assert tile.m % 16 == tile.n % 16 == tile.k % n0(dtype) == 0
        assert 0 < tile.m * tile.k * dtype.itemsize <= left
        assert 0 < tile.n * tile.k * dtype.itemsize <= right
        assert 0 < tile.m * tile.n * 4 <= sums


@pytest.mark.parametrize("products", ["f16", "int8"])
def test_a_product_of_whole_numbers_is_exact_in_any_tiles(products):
    x, weight = (np.random.default_rng(m).integers(-127, 128, (m, 100)).astype(np.float32) for m in (37, 50))
    x[:, 0] = weight[:, 0] = 127
    graph = graph_of(lambda b, x: b.linear(x, b.constant(weight)), x=x)
    for knobs in {}, SMALLEST | {"threads": 3}:
        np.testing.assert_array_equal(plan(graph, cube(products=products, **knobs)).run({"x": x})["y"], x @ weight.T)


@pytest.mark.parametrize(
    ("name", "hit", "miss"),
    [
        (
            "transpose_at_load",
            lambda b, x, w: ops.MatMul(x, b.constant(normal(20, 7))),
            lambda b, x, w: ops.MatMul(x, b.constant(normal(2, 20, 7))),
        ),
        (
            "absorb_transpose",
            lambda b, x, w: ops.MatMul(x, ops.Transpose(w, (1, 0))),
            lambda b, x, w: ops.MatMul(x, ops.Transpose(w, (0, 1))),
        ),
    ],
)
def test_its_rules_spare_a_transposition(name, hit, miss):
    inputs = {key: np.rint(normal(m, 20) * 4) for key, m in (("x", 5), ("w", 20))}
    fired, held, missed = (
        plan(graph_of(function, **inputs), cube(), held=["linear_product", *held])
        for function, held in ((hit, []), (hit, [name]), (miss, []))
    )
    transposes = ["transpose_fractals" in [each.kernel for each in made.launches] for made in (fired, held, missed)]
    assert transposes == [False, True, True]
    np.testing.assert_array_equal(fired.run(inputs)["y"], held.run(inputs)["y"])
    assert check(graph_of(hit, **inputs), cube(), inputs=inputs).ok


@pytest.mark.parametrize("kind", [k for k in get_args(ops.Elementwise) if k not in (ops.Cast, ops.Where, ops.Erfc)])
def test_every_elementwise_op_but_erfc_has_an_instruction(kind):
    x = np.ones(3, bool if kind in (ops.And, ops.Or, ops.Not) else np.float32)
    graph = graph_of(lambda b, x: kind(*[x] * len(kind.__match_args__)), x=x)
    assert [launch.kernel for launch in plan(graph, cube()).launches] == [kind.mnemonic]


def test_a_norm_squares_in_f32():
    def norm(b, x):
        return b.rms_norm(x, b.constant(np.ones(40, np.float32)), 1e-5)

    x = normal(3, 40) * 24_000
    np.testing.assert_allclose(plan(graph_of(norm, x=x), cube()).run({"x": x})["y"], meant(norm, x=x), rtol=1e-6)


def test_a_norm_takes_any_rank():
    def norms(b, x):
        gain = b.constant(normal(40))
        return b.rms_norm(b.rms_norm(x, gain, 1e-5) + x, gain, 1e-5)

    x = normal(2, 3, 1, 2, 3, 40)
    made = plan(graph_of(norms, x=x), cube())
    assert mnemonics(made) == ["rms_norm", "add_norm"]
    np.testing.assert_allclose(made.run({"x": x})["y"], meant(norms, x=x), atol=1e-5)


def test_knobs_of_another_chip_are_refused():
    with pytest.raises(ShimsError, match=r"takes CubeKnobs\(...\), not Knobs"):
        CubeShim(shims.Knobs())


def test_it_imports_only_public_names():
    from shims import vector

    public = {"shims": {*shims.__all__, "vector"}, "shims.vector": set(vector.__all__)}
    for file in Path(package.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module in public:
                assert {alias.name for alias in node.names} <= public[node.module], file


def test_it_is_loaded_only_when_asked_for():
    code = (
        "import sys, shims; print('shims.chips.cube' in sys.modules, shims.CubeShim().name(), 'numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False cube-npu:F16 False\n"


def test_an_elementwise_op_without_an_instruction_is_refused(monkeypatch):
    monkeypatch.delitem(instructions.BY_OP, ops.Neg)
    with pytest.raises(PlanError, match="cannot run ELEMENTWISE: its vector unit has no neg"):
        plan(negation(np.float32), cube())
