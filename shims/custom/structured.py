"""Ops from a YAML file, for kernels that need only their outputs allocated."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from numerics import DType, ShimsError, unknown
from registry.ir import TensorType
from shims.custom.document import Document, Where
from shims.custom.formula import Formula, formula
from shims.custom.functions import Function
from shims.custom.op import CustomOp
from shims.custom.schema import Schema
from shims.importing import imported

T = TypeVar("T")
OneOrMore = Annotated[list[T], BeforeValidator(lambda given: given if isinstance(given, list) else [given])]
Text = Annotated[
    str, BeforeValidator(lambda given: f"[{', '.join(map(str, given))}]" if isinstance(given, list) else given)
]
"""YAML takes `[2, k]` for a list of its own."""


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class _Output(_Part):
    size: Text
    dtype: str


class _Entry(_Part):
    text: str = Field(alias="schema")
    outputs: OneOrMore[_Output]
    kernel: str
    dtypes: OneOrMore[str] = []
    requires: OneOrMore[str] = []
    meaning: str | None = None
    parts: str | None = None
    error: str | None = None
    sample: str | None = None
    backward: str | None = None


class _File(_Part):
    version: Literal["1"]
    ops: OneOrMore[_Entry]


def defined(path: Path) -> dict[str, CustomOp]:
    document = Document(path)
    try:
        entries = _File.model_validate(document.data).ops
    except ValidationError as error:
        raise ShimsError("\n".join(_complaint(document, fault) for fault in error.errors()[:10])) from None
    with ExitStack() as undo:
        reader = _Reader(document, path.parent, undo)
        ops = [reader.op(entry, ("ops", number)) for number, entry in enumerate(entries)]
        undo.pop_all()
    return {op.name: op for op in ops}


def _complaint(document: Document, fault: Any) -> str:
    where = fault["loc"]
    field = next((part for part in reversed(where) if isinstance(part, str)), "the file")
    within = _Output if "outputs" in where[:-1] else _Entry if "ops" in where[:-1] else _File
    fields = [info.alias or name for name, info in within.model_fields.items()]
    match fault["type"]:
        case "extra_forbidden":
            why = unknown("field", field, fields)
        case "missing":
            why = f"{field} is missing"
        case "model_type":
            why = f"expected the fields {', '.join(fields)}, not {fault['input']!r:.60}"
        case _:
            why = f"{field} cannot be {fault['input']!r:.60}: {fault['msg']}"
    return f"{document.place(where)}: {why}"


class _Reader:
    def __init__(self, document: Document, folder: Path, undo: ExitStack) -> None:
        self._document, self._folder, self._undo = document, folder, undo

    def op(self, entry: _Entry, where: Where) -> CustomOp:
        at = self._document.at
        with at(*where, "schema"):
            schema = Schema.parse(entry.text)
        shape, functions = self._shape(schema, entry, where), {}
        for role in "kernel", "meaning", "parts", "error", "sample", "backward":
            if (reference := getattr(entry, role)) is not None:
                with at(*where, role):
                    functions[role] = self._function(reference)
                    if role in ("meaning", "parts", "error"):
                        schema.extras(role, functions[role])
        kernel, backward = functions.pop("kernel"), functions.pop("backward", None)
        with at(*where):
            op = CustomOp(entry.text, shape=shape, origin=self._document.place(where), **functions)
        self._undo.callback(op.remove)
        with at(*where, "dtypes"):
            dtypes = [DType.of(name.lower()) for name in entry.dtypes]
        with at(*where, "kernel"):
            op.kernel(dtypes=dtypes)(kernel)
        if backward:
            with at(*where, "backward"):
                op.backward(backward)
        return op

    def _shape(self, schema: Schema, entry: _Entry, where: Where) -> Callable[..., Sequence[TensorType]]:
        tensors = [each.name for each in schema.parameters if each.is_tensor]
        scalars = [name for name in schema.names if name not in tensors]

        def read(text: str, *inner: str | int) -> Formula:
            with self._document.at(*where, *inner):
                if inner[-1] == "dtype" and not text.endswith(".dtype"):
                    dtype = DType.of(text.lower())
                    return lambda scope: dtype
                return formula(text, tensors, scalars)

        if len(entry.outputs) != schema.results:
            with self._document.at(*where, "outputs"):
                raise ShimsError(f"the schema has {schema.results} results, but {len(entry.outputs)} are listed")
        conditions = {text: read(text, "requires", number) for number, text in enumerate(entry.requires)}
        outputs = [
            (read(output.size, "outputs", number, "size"), read(output.dtype, "outputs", number, "dtype"))
            for number, output in enumerate(entry.outputs)
        ]
        place = self._document.place(where)

        def shape(*arguments: object) -> list[TensorType]:
            scope = dict(zip(schema.names, arguments, strict=True))
            try:
                if unmet := [text for text, holds in conditions.items() if not holds(scope)]:
                    raise ShimsError(f"it requires {unmet[0]}")
                types = [TensorType(size(scope), dtype(scope)) for size, dtype in outputs]
                if not all(isinstance(type.shape, tuple) for type in types):
                    raise ShimsError("a size is a list, such as [k] or x.shape[:1]")
                return types
            except (ShimsError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
                raise ShimsError(f"{error} ({place})") from None

        return shape

    def _function(self, reference: str) -> Function:
        """A file is looked for beside the YAML file."""
        source, _, attribute = reference.rpartition(":")
        if source.endswith(".py"):
            reference = f"{self._folder / source}:{attribute}"
        if not callable(found := imported(reference)):
            raise ShimsError(f"{reference} is not a function")
        return found
