"""Running on the caller's memory: host arrays that a plan borrows, and device buffers that a procedure is given."""

import gc

import numpy as np
import pytest
from shims_simulator import SimulatorShim

from shims import Buffer, GraphBuilder, HostDevice, LaneShim, ReferenceShim, Region, RunError, plan
from shims.planner.chip import Chip
from shims.planner.procedure import Procedure
from shims.planner.run.load import DeviceContext
from tests.support.graphs import normal

X, ROWS, SLOTS = normal(4, 16), normal(2, 16) + 5, np.array([3, 0])


def awkward():
    """It would overwrite an input, and its outputs would share memory with an input, a constant and each other."""
    b = GraphBuilder()
    x, rows, slots = b.input("x", (4, 16)), b.input("rows", (2, 16)), b.input("slots", (2,), "i64")
    put = b.scatter(x, slots + 0, rows)
    return b.build({"put": put, "flat": b.reshape(put, (64,)), "rows": rows, "ones": b.constant(np.ones(3))})


def check(results):
    put = X.astype(np.float32)
    put[SLOTS] = ROWS
    expected = {"put": put, "flat": put.reshape(64), "rows": ROWS.astype(np.float32), "ones": np.ones(3)}
    for name, values in expected.items():
        np.testing.assert_array_equal(results[name].astype(np.float32), values)


def at_offset(values, offset):
    block = np.zeros(values.size * 4 + 128, np.uint8)
    array = np.ndarray(values.shape, np.float32, block, -block.ctypes.data % 64 + offset)
    array[...] = values
    return array


@pytest.mark.parametrize("chip", [LaneShim(), ReferenceShim()], ids=["lane", "paper"])
@pytest.mark.parametrize("x", [at_offset(X, 0), at_offset(X, 4), at_offset(X.T, 0).T], ids=["aligned", "not", "turned"])
def test_a_borrowing_plan_leaves_its_inputs_and_earlier_results_alone(chip, x):
    made = plan(awkward(), chip, borrow=True)
    first = made.run({"x": x, "rows": ROWS, "slots": SLOTS})
    made.run({"x": x + 1, "rows": ROWS + 1, "slots": SLOTS})
    check(first)
    np.testing.assert_array_equal(x, X.astype(np.float32))
    assert not np.shares_memory(first["put"], first["flat"])


def test_a_borrowing_plan_moves_nothing_and_names_a_launch_that_fails(monkeypatch):
    made = plan(awkward(), LaneShim(), borrow=True)
    made.load()
    monkeypatch.delattr(HostDevice, "upload")
    monkeypatch.delattr(HostDevice, "download")
    check(made.run({"x": X, "rows": ROWS, "slots": SLOTS}))
    with pytest.raises(RunError, match=r"scatter.*out of range"):
        made.run({"x": X, "rows": ROWS, "slots": [0, 4]})


@pytest.mark.parametrize("chip", [LaneShim(), ReferenceShim(), SimulatorShim()], ids=["lane", "paper", "simulator"])
def test_a_procedure_runs_on_buffers_that_the_caller_owns(chip):
    context = DeviceContext(Chip(chip))
    procedure, device = Procedure(awkward(), context), context.device
    sizes = [*(port.type.size * port.type.dtype.itemsize for port in procedure.ports), procedure.workspace]
    region = Region("the caller's", 1024 * len(sizes))
    context.load([region])
    buffers = [Buffer(region, 1024 * number, size) for number, size in enumerate(sizes)]
    for buffer, values in zip(buffers, [X.astype(np.float32), ROWS.astype(np.float32), SLOTS], strict=False):
        device.upload(buffer, values.reshape(-1).view(np.uint8))
    procedure.run(buffers)
    outputs = zip(procedure.schedule.graph.outputs.items(), buffers[3:], strict=False)
    check({name: device.download(buffer).view(np.float32).reshape(x.type.shape) for (name, x), buffer in outputs})


def test_constants_that_no_living_plan_reads_are_freed(monkeypatch):
    def scaled(by, share=None):
        b = GraphBuilder()
        made = plan(b.build({"y": b.input("x", (2,)) * by}), LaneShim(), share=share)
        assert made.run({"x": [1, 2]})["y"].tolist() == [by, 2 * by]
        return made

    freed = []
    monkeypatch.setattr(HostDevice, "free", lambda self, region: freed.append((self, region.name)))
    first = scaled(2)
    scaled(3, share=first)
    gc.collect()
    last = scaled(4, share=first)
    assert sorted(name for device, name in freed if device is last.device) == ["arena", "weights"]
    assert first.run({"x": [1, 2]})["y"].tolist() == [2, 4]
