"""Integer division, bitwise logic and the product of bytes."""

import numpy as np
import torch

from shims import Arithmetic, Contract, ops, plan
from tests.support.graphs import Scripted, graph_of, meant

TOPS, BOTTOMS = np.int32([7, -7, 7, -7, 0, 2**31 - 1, -(2**31)]), np.int32([2, 2, -2, -2, 5, -1, 3])


def test_division_is_toward_zero():
    wanted = torch.div(torch.from_numpy(TOPS), torch.from_numpy(BOTTOMS), rounding_mode="trunc").numpy()
    np.testing.assert_array_equal(meant(lambda b, x, y: x / y, x=TOPS, y=BOTTOMS), wanted, strict=True)


def test_dividing_by_zero_gives_zero_and_overflow_wraps():
    got = meant(lambda b, x, y: x / y, x=np.int8([5, -128, -128]), y=np.int8([0, 0, -1]))
    assert got.tolist() == [0, 0, -128]


def test_logic_on_integers_is_bitwise():
    got = meant(lambda b, x, y: ops.Or(ops.And(x, ops.Not(y)), ops.And(ops.Not(x), y)), x=TOPS, y=BOTTOMS)
    np.testing.assert_array_equal(got, TOPS ^ BOTTOMS, strict=True)


def test_a_product_that_could_overflow_the_accumulator_is_decomposed():
    chip = Scripted(contract=Contract(name="Narrow", default=Arithmetic(integer_bits=20)))
    for terms, reasons in (16, []), (17, ["a sum of 17 products may overflow its contract's 20 bits"]):
        arrays = {"x": np.full((2, terms), 255, np.uint8), "w": np.full((3, terms), -128, np.int8)}
        made = plan(graph_of(lambda b, x, w: ops.IntLinear(x, w), **arrays), chip)
        assert [each.reason for each in made.decisions if each.outcome == "decomposed"] == reasons
        np.testing.assert_array_equal(made.run(arrays)["y"], np.full((2, 3), -128 * 255 * terms, np.int32), strict=True)
