"""The simulator's memory and its checks of each command."""

from dataclasses import replace

import numpy as np
import pytest
from shims_simulator.wire import Command, Opcode, View

from shims import Buffer, DType, LaunchFailed, Region, Rows, RunError

REGION = Region("test", 64)
WHOLE = Buffer(REGION, 0, 64)
OUT, X = (View(REGION, DType.F32, offset, (4,)) for offset in (0, 32))


def negate(x=X, out=OUT):
    return Command("neg", Opcode.NEG, (Rows(1, 8),), (out, x))


def test_one_program_replays_at_any_row_count(device):
    device.allocate(REGION)
    assert not device.download(WHOLE).any()
    device.upload(WHOLE.part(32, 32), np.arange(1, 9, dtype=np.float32).view(np.uint8))
    program = device.bind([negate()])
    for rows in 3, 8:
        device.replay(program, rows)
        assert device.download(WHOLE.part(0, 32)).view(np.float32).tolist() == [
            -(row + 1) * (row < rows) for row in range(8)
        ]


@pytest.mark.parametrize(
    ("command", "why"),
    [
        (negate(replace(X, offset=36)), "bytes 36 to 68 lie outside a region of 64"),
        (negate(out=replace(OUT, strides=(-4,))), "bytes -28 to 4 lie outside"),
        (negate(replace(X, per_row=4)), "bytes 64 to 96 lie outside"),
        (negate(replace(X, strides=(1 << 62,))), "overflow"),
        (negate(replace(X, offset=2)), "not aligned"),
        (Command("sum", Opcode.SUM, (1,), (OUT, replace(X, step=4)), depth=9), "bytes 32 to 68 lie outside"),
        (Command("add", Opcode.ADD, (1,), (OUT, X)), "another number of operands"),
    ],
)
def test_a_bad_command_fails_as_that_launch(device, command, why):
    device.allocate(REGION)
    with pytest.raises(LaunchFailed, match=why) as failure:
        device.replay(device.bind([negate(), command, negate()]), 8)
    assert failure.value.index == 1
    assert device.replay_timed(device.bind([negate()]), 8) == [201e-9]


def test_a_program_cannot_reach_memory_that_was_freed(device):
    device.allocate(REGION)
    program = device.bind([negate()])
    device.free(REGION)
    with pytest.raises(LaunchFailed, match="region 0 is not allocated"):
        device.replay(program, 1)


def test_transfers_stay_within_their_region(device):
    device.allocate(REGION)
    astray = Buffer(REGION, 60, 8)
    with pytest.raises(RunError, match="bytes 60 to 68 lie outside a region of 64"):
        device.upload(astray, np.ones(8, np.uint8))
    with pytest.raises(RunError, match="bytes 60 to 68 lie outside a region of 64"):
        device.download(astray)
    assert not device.download(WHOLE).any()


def test_freed_regions_and_dropped_programs_give_their_memory_back(device):
    everything = Region("everything", device.capacity())
    device.allocate(REGION)
    device.bind([negate()])
    with pytest.raises(RunError, match=r"out of memory: .* with 64 of"):
        device.allocate(everything)
    device.free(REGION)
    device.allocate(everything)
