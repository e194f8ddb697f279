"""A YAML file as plain data, with the line on which each part of it stands."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import yaml

from numerics import ShimsError
from shims.decoding import decoded

MOST_BYTES = 1 << 20
DEEPEST = 16

Where: TypeAlias = tuple[str | int, ...]


class Document:
    """Every scalar is text, and every key is in lower case. Tags and aliases are refused."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: dict[Where, int] = {(): 1}
        try:
            with path.open("rb") as file:
                data = file.read(MOST_BYTES + 1)
            if len(data) > MOST_BYTES:
                raise ShimsError(f"over the limit of {MOST_BYTES:,} bytes")
            text = decoded(data)
        except (OSError, ValueError, ShimsError) as error:
            raise ShimsError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
        try:
            self.data = self._read(_untabbed(text))
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            line = mark.line + 1 if mark else text.count("\n", 0, getattr(error, "position", 0)) + 1
            problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
            bracketed = re.search(r": +\[", "".join(text.split("\n")[line - 1 : line]))
            advice = ". Put a formula that starts with [ in quotes" if bracketed else ""
            raise ShimsError(f"{path}, line {line}: not valid YAML: {problem}{advice}") from None

    def place(self, where: Sequence[str | int]) -> str:
        """Of that part, or of the nearest one around it that is there."""
        known = (tuple(where[:depth]) for depth in range(len(where), -1, -1))
        return f"{self._path}, line {next(self._lines[each] for each in known if each in self._lines)}"

    @contextmanager
    def at(self, *where: str | int) -> Iterator[None]:
        try:
            yield
        except ShimsError as error:
            raise ShimsError(f"{self.place(where)}: {error}") from error

    def _read(self, text: str) -> object:
        events: Iterator[yaml.Event] = yaml.parse(text, yaml.BaseLoader)
        documents = [self._value(next(events), events, ()) for e in events if isinstance(e, yaml.DocumentStartEvent)]
        if len(documents := [each for each in documents if each]) > 1:
            raise ShimsError(f"{self._path}: it holds {len(documents)} documents; list all the ops in one")
        return documents[0] if documents else None

    def _value(self, event: yaml.Event, events: Iterator[yaml.Event], where: Where) -> object:
        self._lines.setdefault(where, _line(event))
        if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None):
            raise self._fault(event, "tags and aliases are not read: write the value out")
        if isinstance(event, yaml.ScalarEvent):
            return event.value.strip()
        if len(where) >= DEEPEST:
            raise self._fault(event, f"nested more than {DEEPEST} deep")
        if isinstance(event, yaml.SequenceStartEvent):
            return [self._value(item, events, (*where, number)) for number, item in enumerate(_inside(events))]
        fields: dict[str, object] = {}
        for key in _inside(events):
            if not isinstance(key, yaml.ScalarEvent):
                raise self._fault(key, "a key must be a word")
            if (name := key.value.strip().lower()) in fields:
                raise self._fault(key, f"{name!r} is set twice")
            self._lines[*where, name] = _line(key)
            fields[name] = self._value(next(events), events, (*where, name))
        return fields

    def _fault(self, event: yaml.Event, why: str) -> ShimsError:
        return ShimsError(f"{self._path}, line {_line(event)}: {why}")


def _inside(events: Iterator[yaml.Event]) -> Iterator[yaml.Event]:
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        yield event


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1


def _untabbed(text: str) -> str:
    """The parser stops at a tab, even where it only ends a line."""
    return "\n".join(line.rstrip() for line in text.split("\n"))
