"""How a node's domain, inputs and attributes meet a schema."""

import re

import pytest

from shims import CustomOp, GraphBuilder, ShimsError
from shims.onnx.custom import converter


@pytest.fixture
def convert():
    CustomOp("com_acme::top_k(Tensor x, int[] axes, Tensor? bias=None, bool on=False) -> Tensor")
    return converter("com.acme", "TopK")


def test_a_node_becomes_the_op(convert):
    x = GraphBuilder().input("x", (2,))
    for inputs in [x], [x, None]:
        (y,) = convert(inputs, {"on": 1, "axes": [3]})
        assert (y.mnemonic, y.arguments) == ("com_acme::top_k", (x, (3,), None, True))
    assert converter("com.acme", "top_k") and not converter("com.acme", "Other") and not converter("acme", "TopK")


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        (3, {"axes": []}, "takes 2 inputs, not 3"),
        (0, {"axes": []}, "x must be of the type Tensor, not None"),
        (1, {}, "no value is given for axes"),
        (1, {"axis": []}, "Did you mean 'axes'?"),
        (1, {"axes": [], "on": 2}, "on must be of the type bool"),
    ],
)
def test_a_node_that_disagrees_with_the_schema(convert, inputs, attributes, message):
    with pytest.raises(ShimsError, match=re.escape(message)):
        convert([GraphBuilder().input("x", (2,))] * inputs, attributes)


def test_case_and_underscores_do_not_count_unless_two_ops_differ_in_nothing_else():
    for name in "rms_norm", "conv2d":
        CustomOp(f"test::{name}(Tensor x) -> Tensor")
    assert converter("test", "RMSNorm") and converter("test", "Conv2D")
    CustomOp("test::rmsnorm(Tensor x) -> Tensor")
    assert converter("test", "rmsnorm")
    with pytest.raises(ShimsError, match="RMSNorm could be test::rms_norm or test::rmsnorm"):
        converter("test", "RMSNorm")
