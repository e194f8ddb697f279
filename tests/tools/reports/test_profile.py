import ctypes
import json
import time

import pytest

from shims import CLaunch, HostDevice, PythonLaunch, Rates, RunError, ShimsError, profile
from shims.tools.profile import peaks
from tests.support.sketches import ProductLink, Sketch, Wired, layers, products

NAP = 0.01
Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class Declaring(Wired):
    def __init__(self, rates=None, link=None):
        super().__init__()
        self.rates = lambda: rates or Rates(memory_bytes=1e9, float_ops=1e10)
        if link:
            self.link = lambda: link


def link_to(device):
    link = ProductLink()
    link.device = device
    return link


@pytest.mark.parametrize("threads", [1, 3])
def test_the_host_gives_each_launch_its_own_time(threads):
    """Only lower limits are asserted, and those hold on any machine."""
    idle, napping = Entry(lambda *_: 0), Entry(lambda *_: time.sleep(NAP) or 0)
    launches = [
        CLaunch("idle", idle, (), 5),
        CLaunch("nap", napping, (), 3),
        CLaunch("empty", napping, (), 0),
        PythonLaunch(time.sleep, (NAP,)),
        CLaunch("nap", napping, ()),
    ]
    device = HostDevice(threads)
    program = device.bind(launches)
    began = time.monotonic()
    seconds = device.replay_timed(program, 1)
    assert sum(seconds) <= time.monotonic() - began
    assert seconds[0] > 0
    assert min(seconds[1] * threads / 3, seconds[3], seconds[4]) >= NAP
    assert seconds[2] == 0


def test_figures_follow_from_the_devices_clock_and_the_declared_rates():
    class Clocked(HostDevice):
        def replay_timed(self, program, rows):
            return [20e-6] * len(super().replay_timed(program, rows))

    report = profile(products(), Declaring(link=link_to(Clocked)), runs=3)
    ((launch,),) = (plan.launches for plan in report.plans)
    nbytes, operations = 4 * (4 * 32 + 64 * 32 + 4 * 64), 2 * 4 * 32 * 64
    assert (report.limits.source, report.clock, report.plans[0].runs) == ("declared", "device", 3)
    assert (launch.bytes_per_second, launch.operations_per_second) == (nbytes / 20e-6, operations / 20e-6)
    assert (launch.least_seconds, launch.limited_by) == (nbytes / 1e9, "memory")
    assert "1.00 GB/s from memory, 10.0 GOP/s in floats (declared)" in str(report)
    slow = profile(products(), Declaring(Rates(memory_bytes=1e9, float_ops=1e6)), runs=1).plans[0].launches[0]
    assert (slow.least_seconds, slow.limited_by) == (operations / 1e6, "arithmetic")


def test_a_device_with_no_clock_is_timed_a_launch_at_a_time_in_order():
    replayed = []

    class Board(HostDevice):
        def bind(self, launches):
            return launches, super().bind(launches)

        def replay(self, program, rows):
            replayed.append([launch.arguments[1].type.shape for launch in program[0]])
            super().replay(program[1], rows)

    report = profile(layers(), Sketch(link=link_to(Board)), runs=2)
    assert [shapes for shapes in replayed if len(shapes) == 1] == [[(64, 32)], [(32, 64)]] * 4
    assert (report.clock, report.limits) == ("host", None)
    assert "round trip" in str(report)


def test_the_hosts_limits_are_measured(monkeypatch):
    monkeypatch.setattr(peaks, "MOST_BYTES", 1 << 23)
    monkeypatch.setattr(peaks, "host_rates", peaks.host_rates.__wrapped__)
    limits = profile(products(), Wired(), runs=1).limits
    assert limits.source == "measured"
    assert 0 < limits.rates.memory_bytes < 1e12, "no core is that fast, so the loop must have been optimized away"
    assert all(0 < rate < 1e13 for rate in (limits.rates.float_ops, limits.rates.int8_ops))


def test_an_emulated_op_gets_no_speed(llama):
    report = profile(llama, Sketch(), tokens=40, context=64, runs=1)
    assert [(plan.name, plan.rows, plan.position) for plan in report.plans] == [("narrow", 1, 40), ("wide", 40, 0)]
    assert {launch.bytes_per_second for plan in report.plans for launch in plan.launches} == {None}
    assert report.limits is None
    assert "tokens/s" not in str(report)
    assert "say nothing of the chip" in str(report)


def test_the_command_and_its_trace(shims, tmp_path):
    chip = "tests.tools.reports.test_profile:Declaring"
    status, out = shims("profile", "@layers", "--chip", chip, "--runs", 1, "--json", "--trace", tmp_path / "t.json")
    report, events = json.loads(out), json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    outer, inner = slices[::2], slices[1::2]
    assert (status, report["version"]) == (0, 1)
    assert [event["name"] for event in outer] == [launch["name"] for launch in report["plans"][0]["launches"]]
    assert {event["name"] for event in inner} == {"product", "emulated"}
    assert [each["ts"] for each in outer[1:]] == pytest.approx([each["ts"] + each["dur"] for each in outer[:-1]])


@pytest.mark.parametrize("rates", [{"memory_bytes": -1}, {"float_ops": "fast"}, {"int8_ops": float("nan")}, 5])
def test_bad_rates(rates):
    chip = Declaring()
    chip.rates = lambda: Rates(**rates) if isinstance(rates, dict) else rates
    with pytest.raises(ShimsError, match=r"sketch: rates\(\)"):
        profile(products(), chip)


def test_a_clock_that_miscounts():
    class Short(HostDevice):
        def replay_timed(self, program, rows):
            return []

    with pytest.raises(RunError, match="gave 0 times for 1 launches"):
        profile(products(), Declaring(link=link_to(Short)))
