"""A chip's link and device, with launches in Python so that nothing compiles."""

import gc
import re

import numpy as np
import pytest

from shims import (
    ClassId,
    DType,
    GraphBuilder,
    HostDevice,
    HostLink,
    KernelLaunch,
    Knobs,
    LaneShim,
    LaunchFailed,
    Plain,
    PlanError,
    PythonLaunch,
    Rows,
    RunError,
    ShimsError,
    Tensor,
    WeightFormat,
    plan,
)
from tests.support.graphs import Linked, Scripted, decided, graph_of, meant, normal

X, W = normal(2, 3), normal(4, 3)


def multiply(x, weight, out):
    out[...] = x @ weight.T


def product(op, at):
    return [PythonLaunch(multiply, (at[op.x], at[op.weight], at.results[0]))]


class Products(HostLink):
    def __init__(self, lower=product, device=HostDevice):
        super().__init__()
        self.lower, self.device = lower, device

    def lowers(self, cls):
        return cls is ClassId.PRODUCT


def model(b, x):
    with b.scope("up"):
        x = b.linear(b.softmax(x), b.constant(W))
    with b.scope("down"):
        return -b.linear(x, b.constant(W.T))


def planned_with(link):
    return plan(graph_of(model, x=X), Linked(link), held=["product_chain"])


def test_a_link_takes_over_one_class():
    made = planned_with(Products())
    assert [(launch.name, launch.kernel) for launch in made.launches] == [
        ("up:softmax", None),
        ("up:linear", "multiply"),
        ("down:linear", "multiply"),
        ("down:neg", None),
    ]
    assert "2 kernel, 2 emulated" in made.summary()
    assert decided(made, "SOFTMAX") == [("emulated", "the chip has no kernel for it")]
    np.testing.assert_allclose(made.run({"x": X})["y"], meant(model, x=X), 1e-5)


def test_a_failing_launch_names_its_op():
    def overheat(*arrays):
        raise OSError("too hot")

    made = planned_with(Products(lambda op, at: product(op, at) + [PythonLaunch(overheat, ())] * (op.name == "down")))
    with pytest.raises(RunError, match="down:linear: the launch overheat failed: OSError: too hot"):
        made.run({"x": X})


@pytest.mark.parametrize(
    ("lower", "message"),
    [
        (HostLink().lower, "the link has no kernel for linear"),
        (lambda op, at: at.results[1], "IndexError"),
        (lambda op, at: None, "lower() answered None, not a list of launches"),
        (lambda op, at: product(op, at)[0], "lower() answered PythonLaunch("),
        (lambda op, at: [multiply], "lower() answered [<function multiply"),
        (lambda op, at: at[op], "at[...] takes an operand of the op"),
        (lambda op, at: [KernelLaunch(multiply, {}, chunks=-1)], "chunks must be an integer of at least 0"),
        (lambda op, at: [KernelLaunch(multiply, at.operands)], "takes its arguments by name"),
    ],
)
def test_an_accepted_op_that_cannot_be_lowered(lower, message):
    with pytest.raises(PlanError, match=re.escape(message)) as caught:
        planned_with(Products(lower))
    assert [refusal.op.name for refusal in caught.value.refusals] == ["up", "down"]


def with_methods(base, **methods):
    return type("Odd", (base,), methods)


def blame_nobody(self, program, rows):
    raise LaunchFailed(9, "too hot")


BROKEN = {
    "link() answered None, which lacks lowers, lower,": None,
    "link() answered the class HostLink": HostLink,
    "threads must be an integer of at least 1, not -1": HostLink(threads=-1),
    "alignment() must be an integer": with_methods(Products, alignment=lambda self: None)(),
    "scratch() must be an integer of at least 0": with_methods(Products, scratch=lambda self, op: -64)(),
    "layout() answered None, which lacks nbytes": with_methods(Products, layout=lambda self, type: None)(),
    "device() answered None, which lacks capacity": Products(device=lambda: None),
    "download() gave None": Products(device=with_methods(HostDevice, download=lambda self, buffer: None)),
    "blames launch 9 of a program of 2: too hot": Products(device=with_methods(HostDevice, replay=blame_nobody)),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_link_is_named(message):
    with pytest.raises(ShimsError, match=re.escape(message)):
        planned_with(BROKEN[message]).run({"x": X})


def test_a_constant_that_is_packed_in_two_ways_cannot_be_looked_up_by_value():
    link = with_methods(
        HostLink,
        lowers=lambda self, cls: True,
        packing=lambda self, op, operand: Plain(op.operands[operand].type, [DType.F32, DType.F16][operand % 2]),
        lower=lambda self, op, at: [PythonLaunch(print, (at[op.b],))],
    )
    b = GraphBuilder()
    w = b.constant(X)
    with pytest.raises(PlanError, match="is packed in two ways for this op"):
        plan(b.build({"y": b.where(b.input("mask", X.shape, "bool"), w, w)}), Linked(link()))


def test_the_host_aligns_as_the_link_says():
    addresses = []

    def lower(self, op, at):
        return [PythonLaunch(lambda *arrays: addresses.extend(x.ctypes.data for x in arrays), at.operands)]

    link = with_methods(HostLink, lowers=lambda self, cls: True, lower=lower, alignment=lambda self: 1 << 16)
    planned_with(link()).run({"x": X})
    assert {address % (1 << 16) for address in addresses} == {0}


def test_a_plan_too_large_for_the_device():
    class Small(HostDevice):
        def capacity(self):
            return 100

    with pytest.raises(RunError, match=r"the plan needs \d+ bytes of memory, but scripted has 100"):
        planned_with(Products(device=Small)).load()


def test_a_dead_plan_frees_its_memory_and_closes_its_device():
    live, closed = set(), []

    class Counting(HostDevice):
        def allocate(self, region):
            live.add(region)
            super().allocate(region)

        def free(self, region):
            live.remove(region)

        def close(self):
            closed.append(len(live))

    first = planned_with(Products(device=Counting))
    second = plan(first.stages["prepare"].graph, Linked(Products()), share=first)
    first.load(), second.load()
    assert sorted(region.name for region in live) == ["arena", "arena", "weights"]
    del first
    assert (len(live), closed) == (2, [])
    del second
    gc.collect()
    assert closed == [0]


@pytest.mark.parametrize("chip", [Scripted(), Linked(Products()), LaneShim(Knobs())], ids=["paper", "linked", "lane"])
def test_explaining_reads_no_weight_and_compiles_nothing(chip, monkeypatch):
    def forbidden(*arguments):
        pytest.fail("explaining did more than explain")

    monkeypatch.setattr(HostDevice, "__init__", forbidden)
    monkeypatch.setattr("shims.vector.frontend.Routine.compiled", forbidden)
    b = GraphBuilder()
    gain, weight = Tensor((32,), WeightFormat.F32, forbidden), Tensor((8, 32), WeightFormat.Q8_0, forbidden)
    y = b.linear(b.rms_norm(b.input("x", (Rows(1, 4), 32)), b.constant(gain) + 1), b.constant(weight))
    made = plan(b.build({"y": y}), chip)
    assert "q8_0[8, 32]" in made.explain()
    assert list(made.stages) == ["prepare", "partition", "optimize", "compile", "load", "execute"]
    assert all(str(stage) for stage in made.stages.values())
    assert made.memory.weights >= weight.nbytes


@pytest.mark.parametrize("method", ["allocate", "upload", "bind", "replay", "download"])
def test_a_fault_in_a_device_is_reported_as_the_chips(method):
    def broken(*_):
        raise KeyError("register 7")

    device = type("Faulty", (HostDevice,), {method: broken})
    with pytest.raises(RunError, match=r"scripted: .* failed: KeyError: 'register 7'"):
        planned_with(Products(device=device)).run({"x": X})
