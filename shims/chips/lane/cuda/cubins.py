"""Machine code for a GPU: from the kernel cache, or compiled."""

import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path

from registry.ir import RunError
from shims.chips.lane.cuda import simt
from shims.chips.lane.cuda.driver import EXTRA
from shims.chips.lane.cuda.simt.program import Program
from shims.runtime import store


def cubin(program: Program, capability: tuple[int, int]) -> tuple[bytes, bytes]:
    """The name of its entry, and its image."""
    key = hashlib.sha256(f"{_toolchain()} {capability} {program}".encode()).hexdigest()[: store.KEY_LENGTH]
    if (entry := store.read_kernel(key)) is None:
        from shims.chips.lane.cuda.simt.compiler import compiled  # this loads numba-cuda

        made = compiled(program, capability)
        store.write_kernel(key, entry := made.entry.encode() + b"\n" + made.cubin)
        store.trim()
    name, _, image = entry.partition(b"\n")
    return name, image


@cache
def _toolchain() -> str:
    try:
        versions = [metadata.version("numba-cuda")]
    except metadata.PackageNotFoundError:
        raise RunError(EXTRA) from None
    compilers = (found for name in ("nvidia-nvvm", "nvidia-nvjitlink") for found in metadata.distributions(name=name))
    source = Path(simt.__file__).with_name("compiler.py").read_text("utf-8")
    return " ".join([*versions, *(found.version for found in compilers), source])
