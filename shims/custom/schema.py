"""An op's name, parameters and results, in the notation of torch's dispatcher."""

import inspect
import json
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real

import numpy as np

from numerics import ShimsError, unknown
from registry.ops.custom import Arguments

LONGEST = 2000
EXAMPLE = "demo::scale(Tensor x, float by=2.0) -> Tensor"
KINDS = ("Tensor", "int", "float", "bool", "str", "int[]", "float[]")
RESERVED = ("aten", "prim", "prims")
REQUIRED = inspect.Parameter.empty

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_SCHEMA = re.compile(rf"({_NAME})::({_NAME}) ?\((.*)\) ?-> ?(.+)")
_ITEM = re.compile(r"""(?:"[^"]*"|'[^']*'|\[[^\[\]]*\]|[^,])+""")
_PARAMETER = re.compile(rf"([^ ?]+)(\??) ({_NAME})(?: ?= ?(.+))?")
_RESULT = re.compile(rf"Tensor(?: {_NAME})?")
_PLAIN = {"int": int, "float": float, "bool": bool, "str": str}
_WORDS = {"None": None, "True": True, "False": False}


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str
    optional: bool = False
    default: object = REQUIRED

    @property
    def is_tensor(self) -> bool:
        return self.kind == "Tensor"

    def __str__(self) -> str:
        default = json.dumps(self.default) if isinstance(self.default, str | tuple) else repr(self.default)
        return f"{self.kind}{'?' * self.optional} {self.name}" + f"={default}" * (self.default is not REQUIRED)

    def plain(self, given: object) -> object:
        """A Python scalar, or a tuple of them. A tensor is left as it is."""
        if given is REQUIRED:
            raise ShimsError(f"no value is given for {self.name}")
        if self.optional if given is None else self.is_tensor or type(given) is _PLAIN.get(self.kind):
            return given
        try:
            if not self.kind.endswith("[]"):
                return _scalar(self.kind, given)
            if isinstance(given, list | tuple | np.ndarray):
                return tuple(_scalar(self.kind.removesuffix("[]"), item) for item in given)
        except (TypeError, OverflowError):
            pass
        raise ShimsError(f"{self.name} must be of the type {self.kind}, not {given!r:.60}")


def _scalar(kind: str, given: object) -> object:
    match kind, given:
        case "bool", bool() | np.bool_():
            return bool(given)
        case "int", Integral() as number if not isinstance(number, bool):
            return int(number)
        case "float", Real() as real if not isinstance(real, bool):
            return float(real)
        case "str", str():
            return given
    raise TypeError


@dataclass(frozen=True)
class Schema:
    name: str
    """With its namespace."""
    parameters: tuple[Parameter, ...]
    results: int

    @staticmethod
    def parse(text: str) -> "Schema":
        found = _SCHEMA.fullmatch(re.sub(r"\s", " ", text).strip()) if _short(text) else None
        if found is None:
            raise ShimsError(f"{text!r:.80} is not a schema, which reads like {EXAMPLE!r}")
        namespace, name, parameters, results = found.groups()
        try:
            if namespace in RESERVED:
                raise ShimsError(f"the namespace {namespace} is torch's own")
            return Schema(f"{namespace}::{name}", _parameters(parameters), _results(results))
        except ShimsError as error:
            raise ShimsError(f"in the schema of {namespace}::{name}: {error}") from None

    def __str__(self) -> str:
        return self.name + self.signature

    @property
    def signature(self) -> str:
        results = "Tensor" if self.results == 1 else f"({', '.join(['Tensor'] * self.results)})"
        return f"({', '.join(map(str, self.parameters))}) -> {results}"

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.parameters)

    def bind(self, positional: Sequence[object], named: Mapping[str, object]) -> Arguments:
        """The arguments of a call, in order and with defaults."""
        try:
            if len(positional) > len(self.names):
                raise ShimsError(f"it takes {len(self.names)} arguments, not {len(positional)}")
            for name in named:
                if name not in self.names[len(positional) :]:
                    twice = name in self.names
                    raise ShimsError(f"{name} is given twice" if twice else unknown("argument", name, self.names))
            rest = [named.get(each.name, each.default) for each in self.parameters[len(positional) :]]
            return tuple(map(Parameter.plain, self.parameters, [*positional, *rest]))
        except ShimsError as error:
            raise ShimsError(f"{self}: {error}") from None

    def with_tensors(self, arguments: Arguments, change: Callable[..., object]) -> Arguments:
        changed = list(arguments)
        for at in self._tensors:
            if changed[at] is not None:
                changed[at] = change(changed[at])
        return tuple(changed)

    @cached_property
    def _tensors(self) -> tuple[int, ...]:
        return tuple(at for at, parameter in enumerate(self.parameters) if parameter.is_tensor)

    def extras(self, role: str, function: object, allowed: Sequence[int] = (0,), more: str = "") -> int:
        """How many arguments a function takes after the schema's own: the first count allowed that suits it."""
        if not callable(function):
            raise ShimsError(f"{self.name}: its {role} must be a function, not {function!r:.60}")
        try:
            signature = inspect.signature(getattr(function, "py_func", function))
        except (TypeError, ValueError):  # it is compiled, and will speak for itself when it is called
            return allowed[0]
        theirs = [name for name, each in signature.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        in_order = all(theirs.index(name) == at for at, name in enumerate(self.names) if name in theirs)
        for count in allowed:
            if in_order and _binds(signature, len(self.names) + count):
                return count
        raise ShimsError(
            f"{self.name}: its {role} disagrees with its schema: it takes ({', '.join(signature.parameters)}),"
            f" but is called with ({', '.join(self.names)}){more}"
        )


def _short(text: object) -> bool:
    return isinstance(text, str) and len(text) <= LONGEST


def _binds(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def _parameters(text: str) -> tuple[Parameter, ...]:
    parameters: list[Parameter] = []
    for item in _ITEM.findall(text):
        parameter = _parameter(re.sub(r"^\s*(\S+)\s+", r"\1 ", item).strip())
        if any(parameter.name == earlier.name for earlier in parameters):
            raise ShimsError(f"two parameters are named {parameter.name}")
        if parameter.default is REQUIRED and any(earlier.default is not REQUIRED for earlier in parameters):
            raise ShimsError(f"{parameter.name} needs a default, as it follows a parameter that has one")
        parameters.append(parameter)
    if not any(each.is_tensor and not each.optional for each in parameters):
        raise ShimsError("an op takes at least one Tensor that is not optional")
    return tuple(parameters)


def _parameter(text: str) -> Parameter:
    if text == "*":
        raise ShimsError("leave out the *: any argument may be given by name")
    if text.startswith("Tensor("):
        raise ShimsError(f"{text!r}: an op neither changes nor aliases its arguments. Return a new tensor instead")
    if (found := _PARAMETER.fullmatch(text)) is None or keyword.iskeyword(found[3]):
        raise ShimsError(f"{text!r} is not a parameter, which reads like 'float by=2.0'")
    kind, optional, name, default = found.groups()
    if kind not in KINDS:
        raise ShimsError(unknown("type", kind, KINDS))
    parameter = Parameter(name, kind, bool(optional))
    if default is None:
        return parameter
    if parameter.is_tensor and default != "None":
        raise ShimsError(f"{text!r}: only a `Tensor?` has a default, which is None")
    return replace(parameter, default=parameter.plain(_literal(default)))


def _literal(text: str) -> object:
    if text in _WORDS:
        return _WORDS[text]
    if re.fullmatch(r"""(["'])[ -~]*\1""", text):
        return text[1:-1]
    if text.startswith("[") and text.endswith("]"):
        return [_number(item) for item in text[1:-1].split(",") if item.strip()]
    return _number(text)


def _number(text: str) -> float:
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return float(text)
    raise ShimsError(f"{text!r:.60} is not a default: write a number, a list of them, a string, True, False or None")


def _results(text: str) -> int:
    results = text[1:-1].split(",") if text.startswith("(") and text.endswith(")") else [text]
    if not all(_RESULT.fullmatch(" ".join(result.split())) for result in results):
        raise ShimsError(f"an op returns Tensor, or several as in (Tensor, Tensor), not {text!r:.60}")
    return len(results)
