"""Importing the database changes torch's global flags, so its checks run under a pytest of their own."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_in_a_process_of_its_own():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "check_opinfo.py"]
    done = subprocess.run(command, cwd=HERE.parents[2], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
