"""The functions that define an op, each held to its schema whenever it is called."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from numerics import Array, DType, ShimsError
from registry.ir import Dim, Input, Node, State, TensorType, Value, walk
from registry.ir.unit import exact
from registry.ops.custom import Arguments, Custom, CustomParts
from shims.custom.schema import Schema
from shims.importing import blamed

Function: TypeAlias = Callable[..., Any]
"""The user's own. It takes the arguments of the schema, in order."""

_decomposing: ContextVar[tuple[str, ...]] = ContextVar("decomposing", default=())


def disagreement(schema: Schema, role: str, how: str) -> ShimsError:
    return ShimsError(f"{schema.name}: its {role} disagrees with its schema: {how}")


def each_result(schema: Schema, role: str, answer: object) -> tuple[Any, ...]:
    answers = () if answer is None else tuple(answer) if isinstance(answer, tuple | list) else (answer,)
    if len(answers) != schema.results:
        raise disagreement(schema, role, f"it gave {len(answers)} results, not {schema.results}")
    return answers


def read_only(array: Array) -> Array:
    view = array.view()
    view.setflags(write=False)
    return view


@dataclass(frozen=True)
class Functions:
    schema: Schema
    shape: Function | None
    meaning: Function | None
    parts: Function | None
    error: Function | None

    def __post_init__(self) -> None:
        name = self.schema.name
        for role, function in vars(self).items():
            if role != "schema" and function is not None:
                self.schema.extras(role, function)
        if self.meaning and self.parts:
            raise ShimsError(f"{name}: give a meaning or parts, not both: an op that has parts means what they mean")
        if self.error and not self.meaning:
            raise ShimsError(f"{name}: an error goes with a meaning; that of an op with parts is derived from them")

    def types(self, arguments: Arguments) -> tuple[TensorType, ...]:
        """Sizes may be torch's symbols, which only the user's function compares."""
        if self.shape is None:
            first, *others = (each for each in arguments if isinstance(each, TensorType))
            if any(other != first for other in others):
                raise ShimsError(
                    f"{self.schema.name} has no shape function, so its tensors must be of one shape and dtype"
                )
            return (first,) * self.schema.results
        return tuple(map(self._type, self._call("shape function", self.shape, arguments)))

    def decomposed(self, op: Custom) -> tuple[Value, ...]:
        assert self.parts is not None
        if op.mnemonic in (around := _decomposing.get()):
            raise ShimsError(f"{op.mnemonic} is among its own parts, so decomposing it would never end")
        results = self._call("decomposition", self.parts, op.arguments)
        for number, (result, type) in enumerate(zip(results, op.types, strict=True)):
            made = TensorType(result.type.shape, result.type.dtype) if isinstance(result, Node) else repr(result)[:60]
            if made != TensorType(type.shape, type.dtype):
                raise disagreement(self.schema, "decomposition", f"result {number} is {made}, not {type}")
        token = _decomposing.set((*around, op.mnemonic))
        try:
            for node in walk(results, stop=op.operands):
                if isinstance(node, Input | State):
                    raise disagreement(self.schema, "decomposition", f"it reads {node.key!r}, which is no argument")
                if isinstance(node, CustomParts):
                    node.parts()
        finally:
            _decomposing.reset(token)
        return results

    def meant(self, op: Custom, operands: Sequence[Array], rows: int) -> tuple[Array, ...]:
        assert self.meaning is not None
        results = self._on_arrays("meaning", self.meaning, op, operands)
        for number, (result, type) in enumerate(zip(results, op.types, strict=True)):
            if result.shape != type.at(rows) or result.dtype.kind not in ("biuf" if type.dtype.is_float else "biu"):
                how = f"result {number} is {result.dtype}{list(result.shape)}, not {type.dtype}{list(type.at(rows))}"
                raise disagreement(self.schema, "meaning", how)
        return tuple(exact(result, type.dtype) for result, type in zip(results, op.types, strict=True))

    def allowed(self, op: Custom, operands: Sequence[Array], rows: int) -> tuple[Array, ...]:
        if self.meaning is None:
            raise ShimsError(
                f"{op.mnemonic} has no meaning and no parts, so there is nothing to check a kernel against"
            )
        if self.error is None:
            return tuple(np.zeros(type.at(rows)) for type in op.types)
        errors = self._on_arrays("error", self.error, op, operands)
        try:
            return tuple(np.broadcast_to(abs(e), type.at(rows)) for e, type in zip(errors, op.types, strict=True))
        except (ValueError, TypeError):
            how = f"it gave the shapes {[list(e.shape) for e in errors]} for {', '.join(map(str, op.types))}"
            raise disagreement(self.schema, "error", how) from None

    def _on_arrays(self, role: str, function: Function, op: Custom, operands: Sequence[Array]) -> list[Array]:
        arrays = [read_only(exact(array, x.type.dtype)) for array, x in zip(operands, op.operands, strict=True)]
        with np.errstate(all="ignore"):
            return [np.asarray(result) for result in self._call(role, function, op.given(arrays))]

    def _call(self, role: str, function: Function, arguments: Arguments) -> tuple[Any, ...]:
        with blamed(f"the {role} of {self.schema.name}"):
            answer = function(*arguments)
        return each_result(self.schema, role, answer)

    def _type(self, answer: object) -> TensorType:
        if not isinstance(answer, TensorType) or not isinstance(answer.shape, tuple | list):
            raise disagreement(self.schema, "shape function", f"it gave {answer!r:.60}, not TensorType(shape, dtype)")
        return TensorType(tuple(map(self._size, answer.shape)), DType.of(answer.dtype))

    def _size(self, size: Any) -> Dim:
        if isinstance(size, float | str | tuple | list | None) or (isinstance(size, Integral) and int(size) < 0):
            raise disagreement(self.schema, "shape function", f"it gave the size {size!r:.60}")
        return int(size) if isinstance(size, Integral) else size
