"""Chips part of the way through their bring-up, whose kernels are NumPy functions, and a graph to try on them."""

import numpy as np

from shims import (
    ClassId,
    Contract,
    Decompose,
    Fits,
    GraphBuilder,
    HostLink,
    Native,
    PythonLaunch,
    ReferenceShim,
    Refuse,
    ops,
)

BASE = tuple(ClassId)[: tuple(ClassId).index(ClassId.ACTIVATION)]


def product(x, weight, out):
    out[...] = x @ weight.T


def dropped_tail(x, weight, out):
    out[...] = x[..., :-1] @ weight[:, :-1].T


class ProductLink(HostLink):
    def __init__(self, kernel=product):
        super().__init__()
        self.kernel = kernel

    def lowers(self, cls):
        return cls is ClassId.PRODUCT

    def lower(self, op, at):
        return [PythonLaunch(self.kernel, (at[op.x], at[op.weight], at.results[0]))]


class Sketch(ReferenceShim):
    """Native in the base classes and in `more`. `limit(op)` gives the reason why an op does not fit, if any."""

    def __init__(self, more=(), refused=None, limit=lambda op: None, link=None, contract=True):
        self.native, self.refused, self.limit = (*BASE, *more), refused or {}, limit
        self.contract = Contract(name="f32") if contract else None
        if link:
            self.link = lambda: link

    def name(self):
        return "sketch"

    def supports(self, cls):
        return Refuse(self.refused[cls]) if cls in self.refused else Native() if cls in self.native else Decompose()

    def fits(self, op, g):
        return Refuse(why) if (why := self.limit(op)) else Fits()

    def numerics(self):
        return self.contract


class Wired(Sketch):
    def __init__(self):
        super().__init__([ClassId.RMS_NORM, ClassId.ADD_NORM], link=ProductLink())


class Faulty(Sketch):
    def __init__(self):
        super().__init__([ClassId.RMS_NORM], link=ProductLink(dropped_tail))


class Narrow(Sketch):
    def __init__(self):
        def limit(op):
            return isinstance(op, ops.Linear) and op.type.shape[-1] > 32 and "more than 32 outputs"

        super().__init__([ClassId.RMS_NORM], limit=limit, link=ProductLink())


def layers(name="mlp"):
    """Two layers of x + down(up(norm(x))), on 4 rows of 32, through 64."""
    random, b = np.random.default_rng(0), GraphBuilder()
    x = b.input("x", (4, 32))
    for number in range(2):
        gain, up, down = (b.constant(random.standard_normal(shape)) for shape in (32, (64, 32), (32, 64)))
        with b.scope(f"layers.{number}.{name}"):
            x = x + b.linear(b.linear(b.rms_norm(x, gain, eps=1e-5), up), down)
    return b.build({"y": x})


def products():
    b = GraphBuilder()
    weight = b.constant(np.random.default_rng(0).standard_normal((64, 32)))
    return b.build({"y": b.linear(b.input("x", (4, 32)), weight)})
