"""What a check finds, as Python values and as JSON."""

from collections.abc import Mapping
from typing import Self

from pydantic import computed_field

from numerics import Contract
from shims.report import Record, Report
from shims.tools.baseline import Comparison, Status
from shims.tools.placement import Placement


class LaunchCheck(Placement):
    """One op of the plan. `error`, `bound` and `ratio` are those of the element that is worst against its bound."""

    kernels: tuple[str, ...]
    parts: tuple[str, ...]
    """What was fused into it."""
    within: bool
    error: float
    """From the op's reference semantics on the same operands."""
    bound: float | None
    """`None` when its chip has no contract, or the chip's types may overflow."""
    ratio: float | None
    drift: float
    """The relative distance of its results from the unrounded float64 run of the whole graph, in the 2-norm."""
    reason: str

    def worse(self, other: Self) -> Self:
        """Whichever is worse against its bound, with the greater drift."""
        worst = max(self, other, key=lambda each: (each.ratio or 0, each.error))
        return worst.model_copy(update={"drift": max(self.drift, other.drift)})


class Agreement(Record):
    """The outputs against the unrounded float64 run of the graph as it was written."""

    rows: int
    drift: float
    kl: float | None = None
    """For a language model: the mean, in nats, of the KL divergence from the exact next-token distribution."""
    same_top: float | None = None
    """For a language model: the share of rows with the same likeliest token."""


class PlanCheck(Record):
    name: str
    rows: int
    """How many were followed launch by launch."""
    launches: tuple[LaunchCheck, ...]
    end: Agreement | None
    """`None` when one launch was checked alone, or a run did not finish."""


class CheckReport(Report):
    model: str
    chip: str
    contract: Contract | None
    fallback: str | None = None
    fallback_contract: Contract | None = None
    held: tuple[str, ...]
    plans: tuple[PlanCheck, ...]
    baseline: Comparison | None = None

    @property
    def broken(self) -> dict[str, LaunchCheck]:
        """The launches that break the contract, by `plan/launch`, in the order in which they ran."""
        return {key: launch for key, launch in self._keyed().items() if not launch.within}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def first_broken(self) -> str | None:
        return next(iter(self.broken), None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        """No launch breaks the contract; with a baseline, none has got worse."""
        return self.baseline.ok if self.baseline else not self.broken

    def contract_of(self, launch: LaunchCheck) -> Contract | None:
        return self.fallback_contract if launch.fallback else self.contract

    def findings(self) -> dict[str, Status]:
        """What a baseline records. A transfer only follows from where ops run, so it counts only if it fails."""
        findings: dict[str, Status] = {}
        for key, launch in self._keyed().items():
            if not launch.within:
                findings[key] = "failed"
            elif launch.transfer:
                continue
            elif launch.fallback:  # its parts are in its key, or it could take in one of the chip's kernels unseen
                parts = f" ({' + '.join(launch.parts)})" if launch.parts else ""
                findings[key + parts] = "emulated fallback" if launch.emulated else "fallback"
            else:
                findings[key] = "emulated" if launch.emulated else "kernel" if self.contract else "unbounded"
        return findings

    def __str__(self) -> str:
        from shims.tools.check.text import check_text

        return check_text(self)

    def _keyed(self) -> dict[str, LaunchCheck]:
        return {f"{plan.name}/{launch.name}": launch for plan in self.plans for launch in plan.launches}


class Setting(Record):
    label: str
    ends: Mapping[str, Agreement] = {}
    """By plan."""
    seconds: Mapping[str, float] = {}
    """By plan: for each token of a model, or each run of a graph."""
    emulated: int = 0
    """How many launches are emulated. Their time says nothing of the chip."""
    error: str | None = None


class SweepReport(Report):
    model: str
    settings: tuple[Setting, ...]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        """Every setting ran."""
        return all(setting.error is None for setting in self.settings)

    def __str__(self) -> str:
        from shims.tools.check.text import sweep_text

        return sweep_text(self)
