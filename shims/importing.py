"""The user's own code, named as `module:attribute` or `path/to/file.py:attribute`."""

import importlib
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from numerics.errors import ShimsError, unknown

_REFERENCE = re.compile(r"(?P<module>.+\.py|\w+(\.\w+)*):(?P<attribute>\w+(\.\w+)*)")
_NOT_THEIRS = {"numerics", "registry", "shims", "numpy", "pydantic", "importlib", "contextlib", "functools"}


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def imported(reference: str) -> object:
    """A module is looked for in the current folder first, and a file's neighbours can be imported by it."""
    if (parts := _REFERENCE.fullmatch(reference)) is None:
        raise ShimsError(f"{reference!r} is not of the form module:attribute")
    folder, name = Path.cwd(), parts["module"]
    if name.endswith(".py"):
        file = Path(name).absolute()
        if not file.is_file():
            raise ShimsError(f"{name}: no such file")
        folder, name = file.parent, file.stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    with blamed(f"{reference}: cannot import {name}"):
        found: object = importlib.import_module(name)
    origin = getattr(found, "__file__", None) or name
    for attribute in parts["attribute"].split("."):
        if not hasattr(found, attribute):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise ShimsError(f"{origin}: {unknown('attribute', attribute, public)}")
        found = getattr(found, attribute)
    return found


@contextmanager
def blamed(what: str) -> Iterator[None]:
    """Report a failure of someone else's code in one message, with the last line of theirs that ran."""
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [
            f" ({frame.f_code.co_filename}, line {line})"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THEIRS
        ]
        cause = error if isinstance(error, ShimsError) else f"{type(error).__name__}: {error}"
        raise ShimsError(f"{what}: {cause}{lines[-1] if lines else ''}") from error
