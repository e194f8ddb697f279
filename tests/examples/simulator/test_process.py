"""Death, silence, Ctrl-C, forks and exits."""

import os
import signal
import threading

import numpy as np
import pytest
from shims_simulator import SimulatorDevice, SimulatorKnobs, SimulatorShim, connection

from shims import Buffer, Region, ShimsError, plan
from tests.support.graphs import graph_of, normal

X = normal(4, 8)

PLANNED = """
import os, signal
from shims import GraphBuilder, ShimsError, plan
from shims_simulator import SimulatorShim

b = GraphBuilder()
made = plan(b.build({"y": -b.input("x", ())}), SimulatorShim())
made.run({"x": 1})
"""

DOOMED = """
import os, signal
import numpy as np
from shims import GraphBuilder
from shims_simulator import SimulatorDevice, SimulatorShim

def graph():
    b = GraphBuilder()
    return b.build({"y": b.linear(b.input("x", (2, 32)), b.constant(np.eye(32)))})

def replay(self, program, rows, replay=SimulatorDevice.replay):
    os.kill(self.pid, signal.SIGKILL)
    replay(self, program, rows)

SimulatorDevice.replay = replay
"""


def negation(**knobs):
    made = plan(graph_of(lambda b, x: -x, x=X), SimulatorShim(SimulatorKnobs(**knobs)))
    made.load()
    return made


def is_gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


@pytest.fixture
def mid_request(monkeypatch):
    """Calls a function once, when the next request has been sent and the first byte of its reply read."""

    def arrange(function):
        receive = connection.Connection._receive

        def interrupted(self, length):
            monkeypatch.undo()
            first = receive(self, 1)
            function()
            return first + receive(self, length - 1)

        monkeypatch.setattr(connection.Connection, "_receive", interrupted)

    return arrange


def test_killed_in_the_middle_of_a_reply_it_fails_that_call_and_all_later_ones(device, mid_request):
    large = Buffer(Region("large", 1 << 25), 0, 1 << 25)
    device.allocate(large.region)
    mid_request(lambda: os.kill(device.pid, signal.SIGKILL))
    for call in lambda: device.download(large), lambda: device.bind([]), lambda: device.allocate(large.region):
        with pytest.raises(ShimsError, match=rf"the simulator \(process {device.pid}\) died of signal 9 .* new plan"):
            call()
    device.free(large.region)
    assert is_gone(device.pid)


def test_after_a_death_a_new_plan_works():
    made = negation()
    os.kill(made.device.pid, signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(ShimsError, match="died of signal 9"):
            made.run({"x": X})
    np.testing.assert_array_equal(negation().run({"x": X})["y"], -X)


def test_the_command_reports_a_death_in_one_line(python, tmp_path):
    (tmp_path / "doomed.py").write_text(DOOMED)
    done = python("-m", "shims", "run", "doomed:graph", "--chip", "doomed:SimulatorShim")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: the simulator (process ")
    assert "Traceback" not in done.stderr


def test_a_simulator_that_stops_answering_is_ended():
    device = SimulatorDevice(SimulatorKnobs(timeout=0.1))
    os.kill(device.pid, signal.SIGSTOP)
    with pytest.raises(ShimsError, match=r"no answer in 0\.1 seconds"):
        device.allocate(Region("any", 8))
    assert is_gone(device.pid)


def test_ctrl_c_in_the_middle_of_a_request_leaves_the_protocol_in_step(device, mid_request):
    data = np.random.default_rng(0).integers(256, size=1 << 20, dtype=np.uint8)
    whole = Buffer(Region("data", data.size), 0, data.size)
    device.allocate(whole.region)
    device.upload(whole, data)
    caught = threading.Event()

    def ctrl_c():
        os.kill(device.pid, signal.SIGINT)
        while not caught.wait(0.01):  # a signal that comes just before the main thread sleeps does not wake it
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def interrupt_once(*_):
        signal.signal(signal.SIGINT, lambda *_: None)
        raise KeyboardInterrupt

    mid_request(ctrl_c)
    handler = signal.signal(signal.SIGINT, interrupt_once)
    try:
        with pytest.raises(KeyboardInterrupt):
            device.download(whole)
    finally:
        caught.set()
    np.testing.assert_array_equal(device.download(whole.part(5, 100)), data[5:105])
    signal.signal(signal.SIGINT, handler)


def test_another_version_of_the_protocol_is_refused(monkeypatch):
    monkeypatch.setattr(connection, "VERSION", 0)
    with pytest.raises(ShimsError, match="speaks version 1 of the protocol, not 0"):
        negation()


def test_a_forked_child_leaves_its_parents_simulator_alone(python):
    fork = """
if child := os.fork():
    os.waitpid(child, 0)
    print(made.run({"x": 2})["y"], made.device.counters.replays)
else:
    try:
        made.run({"x": 3})
    except ShimsError as error:
        print(error)
    print(plan(made.stages["prepare"].graph, SimulatorShim()).run({"x": 4})["y"])
"""
    done = python("-W", "ignore", "-c", PLANNED + fork)
    refusal, childs, parents = done.stdout.splitlines()
    assert "after a fork, make a new plan" in refusal
    assert (childs, parents, done.stderr) == ("-4.0", "-2.0 2", "")


def test_no_simulator_outlives_an_exit_even_if_it_is_stuck(python):
    done = python("-c", PLANNED + "print(made.device.pid); os.kill(made.device.pid, signal.SIGSTOP)")
    assert (done.returncode, done.stderr) == (0, "")
    assert is_gone(int(done.stdout))


def test_no_simulator_outlives_a_host_that_is_killed(python):
    """The simulator shares the host's stderr, so this would not return if it lived on."""
    assert python("-c", PLANNED + "os.kill(os.getpid(), signal.SIGKILL)").returncode == -signal.SIGKILL
