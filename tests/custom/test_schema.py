"""Schemas read as torch reads them."""

import re

import numpy as np
import pytest
import torch

from shims import ShimsError
from shims.custom.schema import Schema


@pytest.mark.parametrize(
    "text",
    [
        "a::f(Tensor x) -> Tensor",
        "a::f(  float by ,Tensor  x,\n\tTensor? bias=None)->(Tensor values, Tensor at)",
        "a::f(Tensor x, float eps=1e-5, float half=0.5, float two=2., int k=-1, bool on=True, int? n=None) -> Tensor",
        "a::f(Tensor x, int[] axes=[0, -1], float[] none=[], str mode='a, b', str other=\"c\") -> (Tensor)",
    ],
)
def test_it_agrees_with_torch(text):
    ours, theirs = Schema.parse(text), torch._C.parse_schema(text)
    again = torch._C.parse_schema(str(ours))
    described = [[(a.name, str(a.type), a.default_value) for a in each.arguments] for each in (theirs, again)]
    assert described[0] == described[1]
    assert (ours.name, ours.results) == (theirs.name, len(theirs.returns))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "is not a schema"),
        ("f(Tensor x) -> Tensor", "is not a schema, which reads like 'demo::scale"),
        ("a::f(Tensor x" + ", int k" * 1000 + ") -> Tensor", "is not a schema"),
        ("aten::f(Tensor x) -> Tensor", "torch's own"),
        ("a::f(tensor x) -> Tensor", "unknown type 'tensor'. Did you mean 'Tensor'?"),
        ("a::f(Tensor(a!) x) -> Tensor", "neither changes nor aliases"),
        ("a::f(Tensor x, *, int k) -> Tensor", "leave out the *"),
        ("a::f(Tensor x, Tensor x) -> Tensor", "two parameters are named x"),
        ("a::f(Tensor x, int k=1, int n) -> Tensor", "n needs a default"),
        ("a::f(Tensor x, int k=1.5) -> Tensor", "k must be of the type int, not 1.5"),
        ("a::f(Tensor x, int k=open('f')) -> Tensor", "is not a default"),
        ("a::f(Tensor x=None) -> Tensor", "x must be of the type Tensor"),
        ("a::f(Tensor? x, int k) -> Tensor", "at least one Tensor"),
        ("a::f(Tensor x) -> ()", "an op returns Tensor"),
        ("a::f(Tensor x) -> int", "an op returns Tensor"),
    ],
)
def test_a_bad_schema(text, message):
    with pytest.raises(ShimsError, match=re.escape(message)):
        Schema.parse(text)


SCHEMA = Schema.parse("a::f(Tensor x, int[] axes, float by=2) -> Tensor")


def test_arguments_take_their_plain_form():
    assert repr(SCHEMA.bind(["x"], {"axes": np.array([1, 2])})) == "('x', (1, 2), 2.0)"


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (["x"], {}, "no value is given for axes"),
        (["x", [], 1, 2], {}, "it takes 3 arguments, not 4"),
        (["x", []], {"bye": 1}, "Did you mean 'by'?"),
        (["x", []], {"axes": []}, "axes is given twice"),
        (["x", 1], {}, "axes must be of the type int[], not 1"),
        (["x", [True]], {}, "axes must be of the type int[]"),
        (["x", [], "2"], {}, "by must be of the type float"),
    ],
)
def test_a_bad_call(args, kwargs, message):
    with pytest.raises(ShimsError, match=re.escape(message)):
        SCHEMA.bind(args, kwargs)
