"""A chip whose memory and kernels are in another process: a template for real hardware."""

from shims_simulator.chip import SimulatorShim
from shims_simulator.device import Counters, SimulatorDevice
from shims_simulator.knobs import SimulatorKnobs

__all__ = ["Counters", "SimulatorDevice", "SimulatorKnobs", "SimulatorShim"]
