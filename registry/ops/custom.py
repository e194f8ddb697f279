"""Ops that users define. They share one class, and a chip tells them apart by the kernels that each brings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from numerics.dtypes import Array, DType
from numerics.errors import ShimsError
from registry.ir.classes import ClassId
from registry.ir.node import Computed, Node, Value
from registry.ir.site import Launch, Site
from registry.ir.types import TensorType
from registry.ops.composite import Decomposable

Arguments: TypeAlias = tuple[object, ...]
"""One for each parameter of a schema. What stands for a tensor depends on who is called."""

OnArrays: TypeAlias = Callable[["Custom", Sequence[Array], int], tuple[Array, ...]]
"""(op, its operands' values, the row count) to an array for each result"""


@dataclass(frozen=True)
class Kernel:
    chip: str
    """What a chip asks for it by."""
    dtypes: tuple[DType, ...]
    """Those that the op's first tensor may have; any, if there are none."""
    lower: Callable[["Custom", Site], Sequence[Launch]]

    def takes(self, dtype: DType) -> bool:
        return not self.dtypes or dtype in self.dtypes


@dataclass(frozen=True, eq=False)
class Definition:
    """What the planner knows of a custom op. Its functions check what the user's own answer."""

    name: str
    parameters: tuple[str, ...]
    types: Callable[[Arguments], tuple[TensorType, ...]]
    parts: Callable[["Custom"], tuple[Value, ...]] | None
    meaning: OnArrays
    """For an op with no parts, as is `error`."""
    error: OnArrays
    """How far each result may lie from the meaning before it is rounded, in unit roundoffs of the accumulator."""
    advice: str
    """What to add when a kernel is beyond its bound."""
    kernels: list[Kernel] = field(default_factory=list)

    def node(self) -> type["Custom"]:
        """A class of its own, so that two ops on the same arguments are never taken for one."""
        kind: type[Custom] = type("Custom", (CustomParts if self.parts else Custom,), {})
        kind.definition, kind.mnemonic = self, self.name
        return kind


class Custom(Computed):
    """Its `mnemonic` is its name, such as `demo::muladd`."""

    arguments: Arguments
    definition: ClassVar[Definition]

    @property
    def cls(self) -> ClassId:
        return ClassId.CUSTOM

    def fields(self) -> Iterator[tuple[str, object]]:
        return zip(self.definition.parameters, self.arguments, strict=True)

    def given(self, operands: Sequence[object]) -> Arguments:
        """Its arguments, with these in place of its operands."""
        supply = iter(operands)
        return tuple(next(supply) if isinstance(argument, Node) else argument for argument in self.arguments)

    def infer(self) -> tuple[TensorType, ...]:
        try:
            return self.definition.types(self.given([TensorType(x.type.shape, x.type.dtype) for x in self.operands]))
        except ShimsError as error:
            self.require(False, str(error))
            raise

    def meant(self, operands: Sequence[Array], rows: int) -> tuple[Array, ...]:
        return self.definition.meaning(self, operands, rows)

    def refusal(self, *chips: str) -> str | None:
        """Why none of its kernels for these chips will do, for `fits`; `None` if one will."""
        kernels, dtype = self._kernels(chips), self.operands[0].type.dtype
        if not kernels:
            return f"{self.mnemonic} has no kernel for {' or '.join(map(repr, chips))}"
        if not any(kernel.takes(dtype) for kernel in kernels):
            taken = dict.fromkeys(each for kernel in kernels for each in kernel.dtypes)
            return f"the kernels of {self.mnemonic} take {', '.join(taken)}, not {dtype}"
        return None

    def launches(self, at: Site, *chips: str) -> Sequence[Launch]:
        """From the first of these chips that it has a kernel for, for `lower`."""
        for kernel in self._kernels(chips):
            if kernel.takes(self.operands[0].type.dtype):
                return kernel.lower(self, at)
        raise ShimsError(self.refusal(*chips))

    def _kernels(self, chips: Sequence[str]) -> list[Kernel]:
        return [kernel for chip in chips for kernel in self.definition.kernels if kernel.chip == chip]


class CustomParts(Custom, Decomposable):
    """A custom op that has a decomposition, which is also its meaning."""

    def parts(self) -> tuple[Value, ...]:
        assert self.definition.parts is not None
        return self.definition.parts(self)
