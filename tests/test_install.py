"""The project as users install it: from a wheel, and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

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


def test_the_oldest_versions_that_we_allow_can_be_installed_together(tmp_path):
    """By what they say of each other on the package index. Nothing is installed."""
    ours = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    oldest = {canonicalize_name(x.name): each.version for x in ours for each in x.specifier if each.operator == ">="}
    command = [*PIP, "install", "--dry-run", "--ignore-installed", "--no-deps", "--report", "-"]
    command += [
        "--target",
        tmp_path,
        "--python-version",
        "3.11",
        "--only-binary",
        ":all:",
        *map("==".join, oldest.items()),
    ]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["install"]
    theirs = [Requirement(line) for each in found for line in each["metadata"].get("requires_dist", ())]
    shared = [
        x
        for x in theirs
        if canonicalize_name(x.name) in oldest and (not x.marker or x.marker.evaluate({"python_version": "3.11"}))
    ]
    assert shared and not [x for x in shared if oldest[canonicalize_name(x.name)] not in x.specifier]
