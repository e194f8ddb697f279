"""What a tuning found: as Python values, as text, and as a file of knobs."""

import json
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path

from pydantic import JsonValue

from numerics.files import replacing
from registry.ir import printable
from shims.chips.knobs import VERSION
from shims.report import Record, Report
from shims.tools.tables import figure, table


class Attempt(Record):
    """One setting, timed in turns with the best before it."""

    knobs: Mapping[str, JsonValue]
    change: str
    kl: float | None = None
    """The greater of the mean KL divergences of the prompt and of the single tokens after it."""
    prompt_rate: float | None = None
    decode_rate: float | None = None
    """Tokens a second."""
    speedup: float | None = None
    verdict: str


class TuneReport(Report):
    model: str
    chip: str
    max_kl: float
    prompt: int
    answer: int
    """The lengths, in tokens, of the request whose time counts."""
    attempts: tuple[Attempt, ...]
    best: Attempt
    """Its speedup is over the first attempt, and was timed afresh."""

    def write(self, path: str | PathLike[str]) -> None:
        """For `--knobs`: JSON if the name ends in .json or TOML cannot hold a value, and else TOML."""
        knobs, path = {"version": VERSION, **self.best.knobs}, Path(path)
        toml = None if path.suffix.lower() == ".json" else self._toml(knobs)
        with replacing(path) as file:
            file.write(f"{toml or json.dumps(knobs, indent=2)}\n".encode())

    def _toml(self, knobs: Mapping[str, JsonValue]) -> str | None:
        lines = [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in knobs.items()]
        text = "\n".join([f"# {printable(self.model)} on {printable(self.chip)}: {self._outcome}", *lines])
        with suppress(tomllib.TOMLDecodeError):
            return text if tomllib.loads(text) == knobs else None
        return None

    @property
    def _outcome(self) -> str:
        return f"KL {self.best.kl:.2g} (at most {self.max_kl:g}), {figure(self.best.speedup)}x the starting knobs"

    def __str__(self) -> str:
        def row(each: Attempt) -> list[str]:
            figures = map(figure, (each.prompt_rate, each.decode_rate, each.speedup))
            return [each.change, "-" if each.kl is None else f"{each.kl:.1e}", *figures, each.verdict]

        heading = "change", "KL", "prompt tok/s", "decode tok/s", "speedup", "verdict"
        chosen = ", ".join(f"{name}={json.dumps(value)}" for name, value in self.best.knobs.items()) or "the defaults"
        title = f"{printable(self.model)}: a prompt of {self.prompt} tokens and an answer of {self.answer}"
        return "\n".join([title, *table(heading, map(row, self.attempts), "<>>>><"), f"{chosen}: {self._outcome}"])
