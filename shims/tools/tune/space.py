"""The values that a knob may be given."""

from collections.abc import Iterator
from enum import Enum
from types import NoneType
from typing import Annotated, Literal, get_args, get_origin

from pydantic import BaseModel


def choices(knobs: BaseModel, name: str) -> list[object]:
    """A knob's values worth trying: those listed under `tune` in its `json_schema_extra`, or else all that it has."""
    field, now = type(knobs).model_fields[name], getattr(knobs, name)
    if isinstance(extra := field.json_schema_extra, dict) and isinstance(listed := extra.get("tune"), list):
        return list(listed)
    if name == "threads" and isinstance(now, int):
        return list(dict.fromkeys(max(1, now >> halvings) for halvings in range(3)))
    return every_value(field.annotation)


def every_value(annotation: object) -> list[object]:
    """Of a bool, an enum or a literal, as a file of knobs would hold it. Other types have no fixed set."""
    return [value.value if isinstance(value, Enum) else value for value in _values(annotation)]


def _values(annotation: object) -> Iterator[object]:
    if get_origin(annotation) is Literal:
        yield from (value for value in get_args(annotation) if value is not None)
    elif annotation is bool:
        yield from (True, False)
    elif isinstance(annotation, type) and issubclass(annotation, Enum):
        yield from annotation
    elif get_origin(annotation) is Annotated:
        yield from _values(get_args(annotation)[0])
    elif NoneType in get_args(annotation):
        yield from (value for option in get_args(annotation) for value in _values(option))
