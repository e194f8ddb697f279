"""One call of an op as a graph."""

from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx.node import map_aggregate

from numerics import DType
from registry import idioms as ix
from registry.ir import Input, Node, State, TensorGraph, TensorType, Value, named
from shims.torch.aten import lower
from shims.torch.device import schemas
from shims.torch.device.errors import DeviceError
from shims.torch.device.strides import Window
from shims.torch.outs import UNCONVERTED
from shims.torch.tensors import torch_dtype

OVERWRITING = frozenset({"copy_", "fill_", "zero_"})
"""In-place ops that read nothing of their target, convert freely, and so can write straight into it."""


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int


class Resize(Exception):
    """An `out=` argument must first be given the shape of its result."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.shapes = shapes


def is_operand(number: object) -> bool:
    """Lowerings simplify by 0 and 1, so those are planned in, as are infinities."""
    if type(number) is float:
        return isfinite(number) and abs(number) < 3e38 and number not in (0, 1)
    return type(number) is int and abs(number) < 1 << 63 and number not in (0, 1)


class TracedGraph:
    """The graph of a call. Its ports are named by their place among the call's addresses.

    Those are the tensors in the order of the arguments, then any numbers that are operands, then the new results.
    """

    def __init__(
        self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], alignment: int, lift: bool
    ) -> None:
        self._op, self._alignment, self._lift = op, alignment, lift
        names = [each.name for each in op._schema.arguments]
        self._count = len(tensors_in((args, kwargs)))
        self._ports: list[Value] = []
        self._numbers: list[Input] = []
        self._targets: dict[str, tuple[Window, Value]] = {}
        self.leads: dict[int, int] = {}
        self.results: list[Result | None] = []
        targets = {name for _, name in schemas.written(op)}
        with named(op._opname):
            given = {
                name: self._target(name, x) if name in targets and isinstance(x, Tensor) else self._values(x)
                for name, x in [*zip(names, args, strict=False), *kwargs.items()]
            }
            functional = schemas.functional(op)
            keywords = {name: given[name] for name in kwargs if name not in targets}
            if "out" in targets and schemas.takes(functional, "dtype") and keywords.get("dtype") is None:
                keywords |= {"dtype": kwargs["out"].dtype} if "dtype" not in names[: len(args)] else {}
            values = lower(functional, [given[name] for name in names[: len(args)]], keywords)
            self.graph = self._graph([values] if isinstance(values, Node | None) else list(values))

    def _values(self, argument: Any) -> Any:
        def value(x: Any) -> Any:
            if isinstance(x, Tensor):
                window = Window(x, self._alignment)
                return window.read(self._port(Input, window))
            if self._lift and is_operand(x):
                type = TensorType((), DType.F32 if isinstance(x, float) else DType.I64)
                self._numbers.append(Input(str(self._count + len(self._numbers)), type))
                return self._numbers[-1]
            return x

        return map_aggregate(argument, value)

    def _target(self, name: str, x: Tensor) -> Value:
        window = Window(x, self._alignment)
        if window.repeats and self._op._opname not in ("fill_", "zero_"):
            raise DeviceError(f"{self._op}: several elements of {name} are one place in memory. Clone it first.")
        self._targets[name] = window, self._port(State, window)
        return window.read(self._targets[name][1])

    def _port(self, kind: type[Input | State], window: Window) -> Value:
        self.leads[len(self._ports)] = window.lead
        self._ports.append(kind(str(len(self._ports)), window.type))
        return self._ports[-1]

    def _graph(self, values: list[Value | None]) -> TensorGraph:
        outputs: dict[str, Value] = {}
        updates: dict[State, Value] = {}
        for name, value in self._checked(values).items():
            window, state = self._targets[name]
            assert isinstance(state, State)
            value = ix.cast(value, state.type.dtype)
            if window.exact and self._op._opname in OVERWRITING:
                outputs[state.key] = value
            else:
                updates[state] = window.written(state, value, alone=len(self._targets) == 1)
        for x in () if self._targets else values:
            self.results.append(None if x is None else result_of(x.type))
            if x is not None:
                outputs[str(self._count + len(self._numbers) + len(outputs))] = x
        return TensorGraph([*(x for x in self._ports if isinstance(x, Input)), *self._numbers], outputs, updates)

    def _checked(self, values: list[Value | None]) -> dict[str, Value]:
        """What to write to each target, in the schema's order."""
        names = [name for _, name in schemas.written(self._op)]
        found = {name: value for name, value in zip(names, values, strict=False) if value is not None}
        for name, value in found.items():
            have, want = torch_dtype(value.type.dtype), torch_dtype(self._targets[name][1].type.dtype)
            if not torch.can_cast(have, want) or (have is not want and self._op._opname in UNCONVERTED):
                raise DeviceError(f"{self._op}: the result type {have} can't be cast to the output type {want}")
        if wrong := {name: ix.dims(x) for name, x in found.items() if ix.dims(x) != self._targets[name][0].shape}:
            raise Resize(wrong)
        return found


def result_of(type: TensorType) -> Result:
    return Result(type.capacity, torch_dtype(type.dtype), type.size * type.dtype.itemsize)


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_aggregate(tree, lambda x: found.append(x) if isinstance(x, Tensor) else None)
    return found
