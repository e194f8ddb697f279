"""Knobs, contracts and formats, as users write them."""

import pickle
import re

import pytest
from pydantic import ValidationError

from shims import Approximation, Arithmetic, Contract, Knobs, Q8MatKind, QuantFormat, ShimsError

FAULTS = {
    "Knobs: unknown field 'thread'. Did you mean 'threads'? Valid: activations,": lambda: Knobs(thread=2),
    "activations cannot be 'int4': Input should be 'two_pass_int8'": lambda: Knobs(activations="int4"),
    "threads cannot be 0": lambda: Knobs().model_copy(update={"threads": 0}),
    "Contract: name: Field required": Contract,
    "accumulator cannot be 'i32': it takes a float type": lambda: Arithmetic(accumulator="i32"),
    "default.result cannot be 'i8'": lambda: Contract(name="", default={"result": "i8"}),
    "fused_slack cannot be inf": lambda: Contract(name="", fused_slack=float("inf")),
    "relative cannot be inf": lambda: Approximation(relative=float("inf")),
    "QuantFormat: give either cast or scale_by": QuantFormat,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_setting_is_our_error_and_pydantics(message):
    with pytest.raises(ShimsError, match=re.escape(message)) as caught:
        FAULTS[message]()
    assert isinstance(caught.value, ValidationError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_copy_reads_its_update():
    knobs = Knobs(fuse_quant=False).model_copy(update={"activations": "dequant"})
    assert knobs.activations is Q8MatKind.DEQUANT
    assert knobs == Knobs(fuse_quant=False, activations="dequant")


def test_true_is_not_taken_for_one():
    with pytest.raises(ShimsError, match="threads cannot be True: it takes a number"):
        Knobs(threads=True)
