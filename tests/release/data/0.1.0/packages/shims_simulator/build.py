"""The simulator's executable, built on first use with the system's C compiler."""

import hashlib
import os
import platform
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

from shims import ShimsError

SOURCES = Path(__file__).parent / "c"
FLAGS = ("-std=c11", "-O2", "-ffp-contract=off", "-fno-strict-aliasing")


@contextmanager
def executable() -> Iterator[Path]:
    """Start it inside the block: where the cache cannot be written, the file lasts no longer."""
    compiler = os.environ.get("CC", "").strip() or "cc"
    recipe = [compiler, FLAGS, platform.platform(), *(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))]
    cache = Path(os.environ.get("SHIMS_CACHE") or user_cache_path("chip-shims")) / "simulator"
    cached = cache / hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]
    if os.access(cached, os.X_OK):
        yield cached
        return
    try:
        cache.mkdir(parents=True, exist_ok=True)
        workshop, keep = TemporaryDirectory(dir=cache), True
    except OSError:
        workshop, keep = TemporaryDirectory(), False
    with workshop as folder:
        built = _compiled(compiler, Path(folder) / "simulator")
        yield built.replace(cached) if keep else built  # a rename, so that no process sees half of it


def _compiled(compiler: str, output: Path) -> Path:
    arguments = [*FLAGS, "-o", str(output), *map(str, sorted(SOURCES.glob("*.c"))), "-lm"]
    try:
        done = subprocess.run([*shlex.split(compiler), *arguments], capture_output=True, text=True, errors="replace")
    except (OSError, ValueError) as error:
        raise ShimsError(
            f"the simulator is built from C on first use, but the compiler {compiler!r} cannot be run ({error}). "
            "Install gcc or clang, or name one in the variable CC."
        ) from None
    if done.returncode or not output.exists():
        raise ShimsError(f"the compiler {compiler!r} could not build the simulator\n{done.stderr}".strip())
    return output
