"""Where and how each op of a plan runs, as the reports give it."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from registry.ir import ClassId, walk
from registry.ops import Fused, Op, as_op, is_view
from shims.planner.compile import Step
from shims.planner.plan import Plan
from shims.report import Record

Kind: TypeAlias = Literal["kernel", "emulated", "transfer"]


class Placement(Record):
    name: str
    cls: ClassId
    emulated: bool
    transfer: bool
    """A crossing between the chips, which is neither a kernel nor emulated. Its chip is where it arrives."""
    chip: str
    fallback: bool
    engine: str | None

    @property
    def kind(self) -> Kind:
        return "transfer" if self.transfer else "emulated" if self.emulated else "kernel"

    @property
    def place(self) -> str:
        """`chip`, `chip vector`, `fallback` or `to fallback`"""
        side = "fallback" if self.fallback else "chip"
        return f"to {side}" if self.transfer else f"{side} {self.engine}" if self.engine else side


def placement(plan: Plan, step: Step) -> Placement:
    return Placement(
        name=step.name,
        cls=step.op.cls,
        emulated=step.emulated,
        transfer=step.crosses,
        chip=plan.chip_of(step),
        fallback=step.op.place.fallback,
        engine=step.op.place.engine,
    )


def fused_parts(op: Op) -> tuple[str, ...]:
    parts = walk(op.parts(), op.operands) if isinstance(op, Fused) else ()
    return tuple(node.mnemonic for node in parts if as_op(node) and not is_view(node))


def is_spread(launches: Iterable[Placement]) -> bool:
    """Whether places are worth showing: not all is on one chip that has no engines."""
    return any(launch.place != "chip" for launch in launches)
