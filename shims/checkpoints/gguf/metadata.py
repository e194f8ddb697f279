"""A GGUF file's keys and values, read with their types checked."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, TypeVar, cast

from shims.checkpoints.errors import CheckpointError

Value: TypeAlias = "bool | int | float | str | list[Value]"
T = TypeVar("T", bool, int, float, str)


@dataclass(frozen=True)
class Metadata:
    path: Path
    values: Mapping[str, Value]

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {cause}")

    def unsupported(self, key: str) -> CheckpointError:
        return self.error(f"{key} = {reprlib.repr(self.values[key])} may change the result, and is not supported")

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        if value is None or type(value) is kind:
            return value
        if kind is float and type(value) is int:
            return kind(value)
        raise self.error(f"{key} should be of type {kind.__name__}, but is {reprlib.repr(value)}")

    def need(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind)) is None:
            raise self.error(f"{key} is missing")
        return value

    def array(self, key: str, kind: type[T]) -> list[T] | None:
        value = self.values.get(key)
        if value is None or (isinstance(value, list) and all(type(item) is kind for item in value[:1])):
            return cast("list[T] | None", value)  # the format gives all of an array's items one type
        raise self.error(f"{key} should be an array of {kind.__name__}, but is {reprlib.repr(value)}")
