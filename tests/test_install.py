"""The project as users install it: from a wheel, and from a git URL."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHIPPED = ["pyproject.toml", "README.md", "numerics", "registry", "shims"]
PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job_outside_the_checkout(source, tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    clone.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, clone / name)
    if source == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, clone], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for arguments in ["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]:
            subprocess.run(["git", *arguments], cwd=clone, check=True)
        requirement = f"git+{clone.as_uri()}"
    subprocess.run([*PIP, "install", "--no-deps", "--no-build-isolation", "--target", site, requirement], check=True)
    shutil.rmtree(clone)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True, text=True).stdout

    assert run(sys.executable, "-c", "import shims; print(shims.__file__)").startswith(str(site))
    assert all((site / package / "py.typed").exists() for package in SHIPPED[2:])
    printed = run(site / "bin/shims", "run", "--weights", "q8_0", "-n", "16", "-p", "What is the capital of France?")
    for expected in "cpu-lane:", "Paris", "tokens/s", "GB/s":
        assert expected in printed
