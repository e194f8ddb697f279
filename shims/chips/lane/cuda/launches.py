"""A launch on a GPU: a kernel, its arguments and its geometry."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple, TypeAlias, cast

from numerics import DType
from registry.ir import Buffer, Launch, Placed, Rows, RunError
from shims.chips.lane.cuda.simt import Ptr
from shims.chips.lane.cuda.simt.program import Program
from shims.chips.lane.cuda.simt.values import Tracer, tracer
from shims.runtime.launches import Count, Pointer

OUT_OF_RANGE = "an index is out of range"
"""The only reason for which a kernel fails."""
THREADS = 256
"""In a block, unless its kernel needs another number."""
LARGEST = (1 << 31) - (1 << 16)
"""Of the elements that a kernel counts: an i32, with room to step past the end."""


@dataclass(frozen=True)
class Fixed:
    """An argument that the kernel gets as it is, when it is traced. Each value makes another program."""

    value: Hashable


Size: TypeAlias = int | Rows | Count
Argument: TypeAlias = "Placed | Pointer | Size | float | Fixed | tuple[Argument, ...] | None"
Arguments: TypeAlias = dict[str, Argument]


def size_at(size: Size, rows: int) -> int:
    if isinstance(size, Count):
        return size.times * (rows if size.rows else 1)
    return rows if isinstance(size, Rows) else size


class Blocks(NamedTuple):
    """Enough for the product of the sizes, at `each` to a block."""

    sizes: tuple[Size, ...]
    each: int = 1

    def at(self, rows: int) -> int:
        return -(-prod(size_at(size, rows) for size in self.sizes) // self.each)


@dataclass(frozen=True, eq=False)
class CudaLaunch:
    """Calls `kernel(**arguments)` in every thread of a grid of one dimension.

    Buffers arrive as pointers, sizes as i32 and floats as f32; so sizes do not multiply programs.
    """

    kernel: Callable[..., None]
    arguments: Mapping[str, Argument]
    blocks: tuple[Blocks, ...]
    """The grid is their product."""
    block: int = THREADS
    shared: int = 0
    """Bytes of shared memory for a block."""
    label: str = ""
    most_rows: int = 1
    """The largest row count that the plan covers."""

    @property
    def name(self) -> str:
        return f"{self.label or self.kernel.__name__}<<<{self.grid}, {self.block}, {self.shared}>>>"

    @property
    def grid(self) -> int:
        """Blocks at the largest row count."""
        return self.grid_at(self.most_rows)

    def grid_at(self, rows: int) -> int:
        return prod(blocks.at(rows) for blocks in self.blocks)

    @cached_property
    def parameters(self) -> list[tuple[str, Pointer | Size | float]]:
        """What the program's parameters hold, in order, each with the name of its argument."""
        return [(name, leaf) for name, argument in self.arguments.items() for leaf in _leaves(argument)]

    def values(self, rows: int, address: Callable[[str, Buffer], int]) -> list[int | float]:
        """Of the parameters. `address` gives where the buffer of an argument starts."""

        def resolved(name: str, leaf: Pointer | Size | float) -> int | float:
            if isinstance(leaf, Pointer):
                return address(name, leaf.buffer) + leaf.offset * leaf.dtype.itemsize if leaf.buffer else 0
            return leaf if isinstance(leaf, float) else size_at(leaf, rows)

        return [resolved(*parameter) for parameter in self.parameters]

    @cached_property
    def program(self) -> Program:
        program = _traced(self.kernel, self.block, tuple((name, _kind(x)) for name, x in self.arguments.items()))
        if program.shared != self.shared:
            raise RunError(f"{self.name} uses {program.shared} bytes of shared memory")
        return program


def _leaves(argument: Argument) -> Iterator[Pointer | Size | float]:
    if isinstance(argument, tuple):
        for part in argument:
            yield from _leaves(part)
    elif not isinstance(argument, Fixed | None):
        yield Pointer.to(argument) if isinstance(argument, Placed) else argument


@dataclass(frozen=True)
class _Address:
    dtype: DType


def _kind(argument: Argument) -> Hashable:
    """All that the program depends on."""
    match argument:
        case tuple():
            return tuple(map(_kind, argument))
        case Placed():
            return _kind(Pointer.to(argument))
        case Pointer():
            return _Address(argument.dtype)
        case Fixed() | None:
            return argument
    return DType.F32 if isinstance(argument, float) else DType.I32


@lru_cache(1024)
def _traced(kernel: Callable[..., None], threads: int, kinds: tuple[tuple[str, Hashable], ...]) -> Program:
    building = Tracer(Program(kernel.__name__, threads))

    def given(kind: Hashable) -> object:
        if isinstance(kind, tuple):
            return tuple(map(given, kind))
        if not isinstance(kind, DType | _Address):
            return kind.value if isinstance(kind, Fixed) else None
        register = building.register(kind if isinstance(kind, DType) else DType.I64)
        building.program.parameters.append(register.number)
        return Ptr(register, kind.dtype) if isinstance(kind, _Address) else register

    token = tracer.set(building)
    try:
        kernel(**{name: given(kind) for name, kind in kinds})
    finally:
        tracer.reset(token)
    return building.program


def own(launches: Sequence[Launch]) -> list[CudaLaunch]:
    """The launches, if they are all of the kind that a GPU runs."""
    for launch in launches:
        if not isinstance(launch, CudaLaunch):
            raise RunError(f"the CUDA lane runs its own launches, not {type(launch).__name__}")
    return cast(list[CudaLaunch], list(launches))
