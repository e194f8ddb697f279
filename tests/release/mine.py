"""A user's chips and graphs, which the recorded commands name."""

from typing import Literal

import numpy as np
from pydantic import BaseModel
from released_chip import Chip

from shims import ClassId, Contract, GraphBuilder, Rates, ReferenceShim, Refuse, Rows
from shims.checkpoints import open_checkpoint


class Knobs(BaseModel):
    cache: Literal["f32", "f16"] = "f32"


class Paper(ReferenceShim):
    """It has no kernels, so nothing is compiled."""

    def __init__(self, knobs: Knobs | None = None):
        self.knobs = knobs or Knobs()

    def name(self):
        return f"paper:{self.knobs.cache}"

    def numerics(self):
        return Contract(name="F32", cache=self.knobs.cache)

    def rates(self):
        return Rates(memory_bytes=1e9, float_ops=1e9, transfer_bytes=1e9)


class Lacking(Paper):
    def supports(self, cls):
        return Refuse("it has no exponential") if cls is ClassId.SOFTMAX else super().supports(cls)


class Rated(Chip):
    rates = Paper.rates


def attend():
    b = GraphBuilder()
    x = b.input("x", (Rows(1, 4), 32))
    return b.build({"y": b.softmax(b.linear(b.rms_norm(x, b.constant(np.ones(32))), b.constant(np.eye(32))))})


def head():
    """One matmul, by a weight that comes from a file and so is kept packed."""
    b = GraphBuilder()
    weight = b.constant(open_checkpoint("model").tensors["model.embed_tokens.weight"])
    return b.build({"y": b.linear(b.input("x", (2, 32)), weight)})
