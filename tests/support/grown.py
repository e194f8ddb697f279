"""A copy of the source, in which `ClassId` can be given a new member."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
MEMBER = "WAVELET"


def copy_source(folder):
    for package in "numerics", "pytest_shims", "registry", "shims":
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for file in "pyproject.toml", "README.md":
        shutil.copy(ROOT / file, folder)


def add_a_class(folder):
    with (folder / "registry" / "ir" / "classes.py").open("a") as classes:
        classes.write(f'    {MEMBER} = "{MEMBER.lower()}", "composite"\n')
