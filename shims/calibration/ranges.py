"""`Calibration`, and its file."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError, model_validator

from numerics import ShimsError, whole
from numerics.files import replacing
from numerics.settings import Settings
from registry.ir import Constant, TensorGraph, Value, printable
from registry.ops import Conv, Linear
from shims.calibration.names import origins, value_names
from shims.decoding import decoded, once_each

VERSION = 1
MOST_LISTED = 8
MOST_BYTES = 1 << 28
"""Room for a million values."""
WIDEST = 1e38
NARROWEST = 1e-30
"""The limits of a range, between which its scale is a normal f32 at any number of bits."""


class CalibrationError(ShimsError):
    """A calibration cannot be made, read or used."""


class Calibrated(BaseModel):
    """What a calibration says of one value. Its codes span `low` to `high`, which include zero."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    low: float = Field(ge=-WIDEST, le=0, strict=True)
    high: float = Field(ge=0, le=WIDEST, strict=True)
    bits: int | None = Field(default=None, ge=2, le=16, strict=True)
    """Its width, in place of the one that the chip asks for."""
    fallback: StrictBool = False
    """Whether the ops that make it and read it run in float, on the fallback."""
    seen: tuple[float, float] | None = None
    """The least and the greatest element in the samples."""
    masked: StrictBool = False
    """Whether it also held huge or infinite elements, as of an attention mask. Neither range includes those."""
    weights: tuple[int, ...] | None = None
    """The shape of the weights that made it, which tells apart graphs whose names are alike."""

    @model_validator(mode="after")
    def _spans_something(self) -> Self:
        if self.high - self.low < NARROWEST:
            raise ValueError(f"low and high must be at least {NARROWEST} apart")
        return self


class Calibration(Settings):
    """The range of each float value of a graph, by name, from which a chip with static formats takes its scales.

    `calibrate` makes one. It belongs to no chip, and serves the same model at any batch size or row count.
    """

    values: dict[str, Calibrated]
    method: str = ""
    """How the ranges were chosen."""
    samples: int = 0
    """How many samples they were chosen from."""

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Calibration":
        """The calibration that `save` wrote, with any edits made since."""
        try:
            return Calibration.model_validate(_contents(Path(path)))
        except ValidationError as error:
            raise CalibrationError(f"{path}: {_first_fault(error)}") from None
        except OSError as error:
            raise CalibrationError(f"{path}: {error.strerror or error}") from None
        except ShimsError as error:
            raise CalibrationError(f"{path}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, a line for each value. An older file stays until the new one is whole."""
        head = {"version": VERSION, "method": self.method, "samples": self.samples}
        fields = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in head.items())
        lines = ",\n".join(
            f"    {json.dumps(name)}: {json.dumps(entry.model_dump(exclude_defaults=True))}"
            for name, entry in self.values.items()
        )
        with replacing(Path(path)) as file:
            file.write(f'{{\n{fields}  "values": {{\n{lines}\n  }}\n}}\n'.encode())

    def widened(self, *names: str, bits: int = 16) -> "Calibration":
        """A copy in which these values have `bits`, and ranges that clip nothing that was seen. `*` is a wildcard.

        From 12 bits on, one goes to headroom: other data will hold larger elements than the samples did.
        """
        changes, room = {}, 2 if whole("bits", bits, least=2) >= 12 else 1
        for name in self._matching(names):
            entry = self.values[name]
            least, greatest = entry.seen or (0, 0)
            low, high = min(entry.low, room * least), max(entry.high, room * greatest)
            changes[name] = {"bits": bits, "low": max(low, -WIDEST), "high": min(high, WIDEST)}
        return self._changed(changes)

    def on_fallback(self, *names: str) -> "Calibration":
        """A copy in which the ops that make and read these values run in float, on the fallback. `*` is a wildcard."""
        return self._changed({name: {"fallback": True} for name in self._matching(names)})

    def of(self, graph: TensorGraph) -> dict[Value, Calibrated]:
        """For tools: the entry of each float value of a graph in its calibrated form, unless that is another graph."""
        names = value_names(graph)
        if differences := list(self._differences(names)):
            raise CalibrationError(
                f"the calibration was made for another graph. {' '.join(differences)}"
                " Make one for this graph with shims calibrate."
            )
        return {x: self.values[names[origin]] for x, origin in origins(graph).items() if origin in names}

    def _differences(self, names: dict[Value, str]) -> Iterator[str]:
        known = set(names.values())
        if lacking := [name for name in names.values() if name not in self.values]:
            yield f"It has no range for {_listed(lacking)}."
        if spare := [name for name in self.values if name not in known]:
            yield f"The graph has no {_listed(spare)}."
        recorded = {x: self.values[name].weights for x, name in names.items() if name in self.values}
        if resized := [names[x] for x, shape in recorded.items() if shape and shape != weights_shape(x)]:
            yield f"The weights have another shape at {_listed(resized)}."

    def _matching(self, patterns: Iterable[str]) -> Iterator[str]:
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise CalibrationError(f"a value is named by a string, not by {pattern!r:.60}")
            escaped = pattern.replace("[", "[[]")
            found = [pattern] if pattern in self.values else [x for x in self.values if fnmatchcase(x, escaped)]
            if not found:
                raise CalibrationError(f"no value is named {pattern!r}. There are {_listed(list(self.values))}.")
            yield from found

    def _changed(self, changes: dict[str, dict[str, float]]) -> "Calibration":
        values = {name: entry.model_dump() | changes.get(name, {}) for name, entry in self.values.items()}
        try:
            return Calibration.model_validate({"values": values, "method": self.method, "samples": self.samples})
        except ValidationError as error:
            raise CalibrationError(_first_fault(error)) from None

    def __repr__(self) -> str:
        return f"<Calibration of {len(self.values)} values>"

    def __str__(self) -> str:
        entries = self.values.values()
        counts = {
            "with their own bits": sum(entry.bits is not None for entry in entries),
            "on the fallback": sum(entry.fallback for entry in entries),
            "with a mask left out": sum(entry.masked for entry in entries),
            "always zero": sum(entry.seen == (0, 0) and not entry.masked for entry in entries),
        }
        how = f", by {self.method} over {self.samples:,} sample{'s' * (self.samples != 1)}" if self.method else ""
        return "; ".join([f"{len(entries):,} values{how}", *(f"{n:,} {what}" for what, n in counts.items() if n)])


def weights_shape(value: Value) -> tuple[int, ...] | None:
    """Of the constant weights of the matmul or the convolution that makes a value."""
    if isinstance(value, Linear | Conv) and isinstance(weights := value.operands[1], Constant):
        return weights.type.capacity
    return None


def _contents(path: Path) -> dict[str, object]:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size > MOST_BYTES:
            raise CalibrationError(f"it is over the limit of {MOST_BYTES:,} bytes for a calibration")
        data = file.read()
    try:
        contents = json.loads(decoded(data), object_pairs_hook=once_each)
    except (ValueError, RecursionError) as error:
        raise CalibrationError(f"not valid JSON: {error}") from None
    if not isinstance(contents, dict) or not {"version", "values"} <= contents.keys():
        raise CalibrationError('not a calibration, which is a JSON object with "version" and "values"')
    if (version := contents.pop("version")) != VERSION:
        raise CalibrationError(f"this is a calibration of version {version!r:.20}; we read version {VERSION}")
    return contents


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    why = str(fault["ctx"]["error"]) if fault["type"] == "value_error" else fault["msg"]
    if fault["type"] == "extra_forbidden":
        why = f"unknown field. Valid: {', '.join(Calibrated.model_fields)}"
    return ": ".join([*(printable(str(part)) for part in fault["loc"]), why])


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else ""
    return ", ".join(map(repr, names[:MOST_LISTED])) + more
