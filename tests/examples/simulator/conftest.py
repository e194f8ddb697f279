import os
import subprocess
import sys
from pathlib import Path

import pytest
from shims_simulator import SimulatorDevice, SimulatorKnobs

ROOT = Path(__file__).parents[3]


@pytest.fixture
def device():
    device = SimulatorDevice(SimulatorKnobs(capacity=1 << 26))
    yield device
    device.close()


@pytest.fixture
def python(tmp_path):
    """Runs a new interpreter that finds the example in `path`. It returns once all who hold its stderr have gone."""

    def run(*arguments, path=ROOT / "examples" / "simulator"):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, path]))}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)

    return run
