"""A package's name is also a folder, a distribution, an entry point and, in lower case, a module."""

import keyword
import re
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from numerics import ShimsError
from shims.chips import catalog
from shims.custom import schema
from shims.custom.catalog import namespaces

LONGEST = 40
WORDS = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")
RESERVED = frozenset({"conftest", "dist", "hatchling", "mypy", "pytest", "ruff", "tests"})
"""The package's own folders and tools."""


def module_name(name: str, kind: str = "chip") -> str:
    if not WORDS.fullmatch(name) or len(name) > LONGEST:
        raise ShimsError(
            f"{name!r:.60} cannot name a {kind}. Start with a letter, and use up to {LONGEST} ASCII letters and digits,"
            " with single hyphens or underscores between them, as in my-chip."
        )
    return name.lower().replace("-", "_")


def check_free(name: str, folder: Path) -> None:
    """Installing the package must neither hide nor replace anything."""
    if owner := _owner(name, folder):
        raise ShimsError(f"{name!r} is taken: it is {owner}. Choose another name, such as {name}-chip.")


def check_namespace(name: str, folder: Path) -> None:
    in_use = module_name(name) in (*schema.RESERVED, *namespaces())
    if owner := "a namespace of ops" if in_use else _owner(name, folder):
        raise ShimsError(f"{name!r} is taken: it is {owner}. Choose another name, such as {name}-ops.")


def _owner(name: str, folder: Path) -> str | None:
    module = module_name(name)
    if module in {chip.lower().replace("-", "_") for chip in (*catalog.RESERVED, *catalog.installed())}:
        return "a registered chip"
    if keyword.iskeyword(module):
        return "a Python keyword"
    if module in RESERVED:
        return "a folder or a tool that the package needs"
    if module in sys.stdlib_module_names or _importable(module, folder):
        return "a Python module"
    return "an installed package" if any(metadata.distributions(name=name)) else None


def _importable(module: str, folder: Path) -> bool:
    """To Python, the empty folder that is about to be filled is a namespace package. That does not count."""
    if (spec := find_spec(module)) is None:
        return False
    places = {Path(place).resolve() for place in spec.submodule_search_locations or ()}
    return spec.origin is not None or places != {folder.resolve()}
