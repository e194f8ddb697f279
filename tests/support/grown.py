"""A copy of the source in which `ClassId` has grown a member."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
MEMBER = "WAVELET"


def copy_with_a_new_class(folder):
    for package in "numerics", "registry", "shims":
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for file in "pyproject.toml", "README.md":
        shutil.copy(ROOT / file, folder)
    with (folder / "registry" / "classes.py").open("a") as classes:
        classes.write(f'    {MEMBER} = "{MEMBER.lower()}"\n')
