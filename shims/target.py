"""What a kernel is compiled for: a CPU, and integers that are fixed. Naming these loads no compiler."""

from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeAlias

Isa: TypeAlias = Literal["avx2", "neon", "portable"]


@dataclass(frozen=True)
class Static:
    """An integer that is compiled into a kernel, such as the size of a tile."""

    value: int

    def __post_init__(self) -> None:
        # numba takes the literals True and 1 for one type, and whichever came first would stand for both.
        object.__setattr__(self, "value", int(self.value))


@dataclass(frozen=True)
class Target:
    isa: Isa
    triple: str
    cpu: str
    features: str

    @property
    def name(self) -> str:
        return self.isa if self.isa == "portable" or self.cpu == "generic" else self.cpu

    @property
    def runs_here(self) -> bool:
        return self in (host(), target("portable"))


@cache
def host() -> Target:
    """This machine, with the best instruction set that it has."""
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        return Target("portable", triple, "generic", "")
    isa: Isa = "portable"
    if triple.startswith("x86_64") and all(features.get(name) for name in ("avx2", "fma", "f16c")):
        isa = "avx2"
    elif triple.startswith(("aarch64", "arm64")) and features.get("dotprod"):
        isa = "neon"
    return Target(isa, triple, llvm.get_host_cpu_name(), features.flatten())


def target(isa: Isa | Literal["auto"]) -> Target:
    """This machine if it has that instruction set, else the least CPU that has. `portable` assumes no extension."""
    if isa == "portable":
        return Target(isa, host().triple, "generic", "")
    if isa == "auto" or isa == host().isa:
        return host()
    if isa == "avx2":
        return Target(isa, "x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma,+f16c")
    return Target(isa, "aarch64-unknown-linux-gnu", "generic", "+neon,+dotprod")
