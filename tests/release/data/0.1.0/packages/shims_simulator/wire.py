"""The host's copy of c/wire.h, which says what each field means."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from struct import Struct

from shims import DType, Region, Rows

VERSION = 1
GREETING, REQUEST, REPLY = Struct("=q"), Struct("=4q"), Struct("=3q")
MOST_AXES, MOST_VIEWS, ROWS = 8, 4, -1
VIEW = Struct(f"={5 + MOST_AXES}q")
HEAD = Struct(f"={3 + MOST_AXES}q")

Verb = IntEnum("Verb", "ALLOCATE FREE UPLOAD DOWNLOAD REPLAY", start=0)
Status = IntEnum("Status", "DONE REFUSED FAULTED", start=0)
Opcode = IntEnum(
    "Opcode",
    "CAST ADD SUB MUL DIV MAXIMUM MINIMUM NEG ABS LESS EQUAL AND OR NOT WHERE EXP LOG SQRT TANH SIGMOID ERF "
    "SIN COS FLOOR ROUND SUM MEAN MAX MIN DOT GATHER SCATTER",
    start=0,
)
TYPES = (DType.BOOL, DType.I8, DType.U8, DType.I16, DType.I32, DType.I64, DType.F32)


@dataclass(frozen=True)
class View:
    region: Region
    dtype: DType
    offset: int
    strides: tuple[int, ...]
    """In bytes. They line up with the command's last axes, and are 0 along any others."""
    step: int = 0
    per_row: int = 0


@dataclass(frozen=True)
class Command:
    """The simulator's `Launch`. It names regions, which have no address until the plan is loaded."""

    name: str
    opcode: Opcode
    shape: tuple[int | Rows, ...]
    views: tuple[View, ...]
    """The result, then the operands."""
    depth: int | Rows = 1

    def encoded(self, numbers: Mapping[Region, int]) -> bytes:
        views = b"".join(
            VIEW.pack(numbers[x.region], TYPES.index(x.dtype), x.offset, x.per_row, x.step, *_padded(x.strides, 0))
            for x in self.views
        )
        head = HEAD.pack(self.opcode, _size(self.depth), len(self.views) - 1, *_padded(self.shape, 1))
        return head + views.ljust(MOST_VIEWS * VIEW.size, b"\0")


def _size(dim: int | Rows) -> int:
    return ROWS if isinstance(dim, Rows) else dim


def _padded(dims: Sequence[int | Rows], filler: int) -> Iterator[int]:
    return map(_size, [filler] * (MOST_AXES - len(dims)) + list(dims))
