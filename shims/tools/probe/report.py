"""What a probe finds, as Python values and as JSON."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

from pydantic import computed_field

from numerics import Approximation, Arithmetic, Contract
from numerics.contract import Function
from shims.report import Record, Report
from shims.tools.probe.source import source

Agreement: TypeAlias = Literal["exact", "bounded", "none"]


class Trial(Record):
    """Random sums of one kind, none of which helped to choose the arithmetic."""

    length: int
    distribution: str
    sums: int
    predicted: int
    """How many of them came out bit for bit as predicted."""


class Nearest(Record):
    """An arithmetic that predicts more sums than the report's own, but not all."""

    arithmetic: Arithmetic
    share: float


class FunctionError(Record):
    """The largest errors of an elementwise function on a sample of arguments, with its last rounding."""

    name: Function
    refused: str | None = None
    """Why the chip does not run it. Then nothing was measured."""
    emulated: bool = False
    relative: float | None = None
    absolute: float | None = None
    ulps: float | None = None
    approximation: Approximation | None = None
    """What a contract should say: twice the error beyond the last rounding, rounded up to a power of two."""


class Difference(Record):
    """Where a chip's declaration is not what was found."""

    subject: str
    declared: str
    found: str
    contradicts: bool
    """Not so if the chip only does better than it promises."""


class ProbeReport(Report):
    """A matmul's arithmetic as its outputs show it. `str()` gives the text that the command prints."""

    target: str
    given: str
    """The type of the values that it was given."""
    emulated: bool
    """The chip has no kernel for a matmul, so its emulation was probed."""
    fit: Agreement
    """`exact`: `arithmetic` predicts every sum. `bounded`: they all lie within its bounds. `none`: not even that."""
    arithmetic: Arithmetic
    trials: tuple[Trial, ...]
    nearest: Nearest | None = None
    undetermined: Mapping[str, tuple[str | int | bool | None, ...]] = {}
    """For a field of `arithmetic` or its adder, all the values that the experiments could not tell apart."""
    notes: tuple[str, ...] = ()
    functions: tuple[FunctionError, ...] = ()
    contract: Contract | None
    """With what was found; a chip's keeps the rest of its declaration. `None` if nothing fits."""
    declared: Contract | None = None
    differences: tuple[Difference, ...] = ()
    calls: int
    shapes: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def share(self) -> float:
        """Of the random sums, the share that `arithmetic` predicts bit for bit."""
        return share_of(self.trials)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def source(self) -> str | None:
        """`contract` as a Python expression, in names that `shims` exports."""
        return None if self.contract is None else source(self.contract)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        """Nothing that was found contradicts the declaration."""
        return not any(each.contradicts for each in self.differences)

    def __str__(self) -> str:
        from shims.tools.probe.text import probe_text

        return probe_text(self)


def share_of(trials: tuple[Trial, ...]) -> float:
    return sum(each.predicted for each in trials) / sum(each.sums for each in trials)
