"""mypy on the file that holds a chip's answers, under settings of ours, which the chip's project cannot loosen."""

import inspect
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from numerics import ShimsError, install_hint
from shims.runtime.machine import cache_folder

SETTINGS = """\
[mypy]
follow_imports = silent
ignore_missing_imports = True

[mypy-numba.*,llvmlite.*,torch.*,transformers.*,huggingface_hub.*,tokenizers.*,jinja2.*,rich.*,typer.*,pytest.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


def require_mypy() -> None:
    if find_spec("mypy") is None:
        raise ShimsError(f"mypy is not installed, and --no-mypy was not given. {install_hint('conform')}")


def type_errors(supports: Callable[..., object]) -> list[str]:
    source = getattr(getattr(inspect.unwrap(supports), "__code__", None), "co_filename", "")
    if not (file := Path(source).absolute()).is_file():
        return ["mypy cannot check `supports`, which is in no file"]
    top = file
    while (top.parent / "__init__.py").is_file():
        top = top.parent
    # The package is linked into an empty folder, since mypy will not take site-packages as a root of sources.
    with TemporaryDirectory() as folder:
        Path(folder, top.name).symlink_to(top)
        Path(folder, "mypy.ini").write_text(SETTINGS)
        options = "--config-file=mypy.ini", f"--cache-dir={cache_folder().absolute() / 'mypy'}", "--no-error-summary"
        relative = file.relative_to(top.parent)
        command = [sys.executable, "-P", "-m", "mypy", *options, "--", str(relative)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    errors = [str(top.parent / line) for line in done.stdout.splitlines() if ": error: " in line]
    return errors or ([f"mypy failed: {(done.stderr or done.stdout).strip()}"] if done.returncode else [])
