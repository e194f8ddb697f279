"""Known gaps, on file, so that a tool fails only when something gets worse.

comparison = against_baseline(path, "check", report.findings(), update=update)
print(comparison.text())
ok = comparison.ok
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from numerics import ShimsError
from numerics.files import replacing
from registry.ir import printable
from shims.checkpoints.errors import CheckpointError, reading
from shims.checkpoints.files import read_json
from shims.report import Record

VERSION = 1
MOST_LISTED = 20

Status: TypeAlias = Literal["kernel", "unbounded", "emulated", "fallback", "emulated fallback", "refused", "failed"]
"""From best to worst. `kernel` is a kernel that passed; `unbounded`, one that ran with no contract to hold it to."""

_WORST_LAST: tuple[Status, ...] = get_args(Status)
_MAKESHIFTS: tuple[Status, ...] = ("emulated", "fallback", "emulated fallback")


class BaselineError(ShimsError):
    """A baseline file cannot be used."""


class Baseline(Record):
    version: int
    tool: str
    findings: dict[str, Status]
    edition: int = 1
    """Of the cases that the tool had when it wrote the file."""


class Change(Record):
    key: str
    was: Status | None
    """`None` when the baseline does not know the key."""
    now: Status

    def __str__(self) -> str:
        return f"{printable(self.key)}: {self.was or 'new'} -> {self.now}"


class Comparison(Record):
    path: str
    written: bool = False
    regressions: tuple[Change, ...] = ()
    improvements: tuple[Change, ...] = ()
    known: tuple[str, ...] = ()
    """The failures that are on file."""
    absent: tuple[str, ...] = ()
    """Keys on file that this run did not meet."""

    @property
    def ok(self) -> bool:
        return not self.regressions

    def text(self) -> str:
        outcome = "written" if self.written else f"regressions: {len(self.regressions)}"
        lines = [f"baseline {self.path}: {outcome}; known failures: {len(self.known)}"]
        for label, changes in ("worse", self.regressions), ("better", self.improvements):
            lines += [f"  {label}: {change}" for change in changes[:MOST_LISTED]]
            if len(changes) > MOST_LISTED:
                lines.append(f"  {label}: {len(changes) - MOST_LISTED} more")
        if self.absent:
            lines.append(f"  on file but not met in this run: {len(self.absent)}")
        if self.improvements:
            lines.append("Pass --update-baseline to keep the improvements.")
        return "\n".join(lines)


def against_baseline(
    path: str | os.PathLike[str],
    tool: str,
    findings: Mapping[str, Status],
    *,
    update: bool = False,
    failing: tuple[Status, ...] = ("failed",),
    presumed: Mapping[str, Status] | None = None,
    edition: int = 1,
) -> Comparison:
    """Compare with the file; or write it, if it does not exist or with `update`.

    A finding regresses when its status is worse than the one on file. One that is not on file regresses
    when its status is among `failing`, those that would fail the tool without a baseline; or when it
    is emulated or on the fallback while something better on file has gone, as when a fused op gives way to its parts.
    `presumed` gives a status to some keys, should they not be on file.
    """
    path = Path(path)
    before = read_baseline(path, tool)
    if before is None or update:
        baseline = Baseline(version=VERSION, tool=tool, findings=dict(sorted(findings.items())), edition=edition)
        with replacing(path) as file:
            file.write(f"{baseline.model_dump_json(indent=2, exclude_defaults=True)}\n".encode())
        known = tuple(key for key, status in findings.items() if status in failing)
        return Comparison(path=str(path), written=True, known=known)

    absent = tuple(key for key in before.findings if key not in findings)
    best_gone = min((_WORST_LAST.index(before.findings[key]) for key in absent), default=len(_WORST_LAST))
    unwelcome = (*failing, *(status for status in _MAKESHIFTS if _WORST_LAST.index(status) > best_gone))
    worse, better, same = [], [], []
    for key, now in findings.items():
        was = before.findings.get(key, (presumed or {}).get(key))
        change = Change(key=key, was=was, now=now)
        if now in unwelcome if was is None else _WORST_LAST.index(now) > _WORST_LAST.index(was):
            worse.append(change)
        elif was is not None and was != now:
            better.append(change)
        elif now in failing:
            same.append(key)
    return Comparison(
        path=str(path), regressions=tuple(worse), improvements=tuple(better), known=tuple(same), absent=absent
    )


def read_baseline(path: str | os.PathLike[str], tool: str) -> Baseline | None:
    """`None` if there is no file yet. Call it before a long run, to refuse a bad file at once."""
    try:
        with reading(path):
            if not Path(path).exists():
                if not Path(path).parent.is_dir():
                    raise BaselineError(f"{path}: its folder does not exist")
                return None
            contents = read_json(path)
            if isinstance(version := contents.get("version"), int) and version != VERSION:
                raise BaselineError(f"{path}: this is a baseline of version {version}; we read version {VERSION}")
            baseline = Baseline.model_validate(contents)
    except CheckpointError as error:
        raise BaselineError(f"{error}. It is not a baseline: mend it, remove it or name another file.") from None
    if baseline.tool != tool:
        raise BaselineError(f"{path}: this is the baseline of {baseline.tool!r}, not of {tool!r}. Name another file.")
    return baseline
