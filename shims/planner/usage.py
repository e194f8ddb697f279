"""How many bytes a schedule holds, and how many of its weights one run reads."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from registry.node import Constant
from registry.ops import Gather
from shims.planner.compile import Schedule, Step


@dataclass(frozen=True)
class Memory:
    """In bytes. Weights count as packed, or as stored where their op is emulated."""

    weights: int
    state: int
    arena: int
    weights_read: int
    """By one run at the largest row count. Of a table, only the gathered rows count."""


def memory(schedule: Schedule) -> Memory:
    held = {copy: nbytes for step in schedule.steps for copy, nbytes, _ in weights_of(step)}
    return Memory(
        weights=sum(held.values()),
        state=sum(schedule.places[state].buffer.nbytes for state in schedule.graph.states),
        arena=schedule.arena.nbytes,
        weights_read=sum(read for step in schedule.steps for _, _, read in weights_of(step)),
    )


def weights_of(step: Step) -> Iterator[tuple[Hashable, int, int]]:
    """For each constant operand: which copy it is, its bytes, and how many of them the step reads."""
    op = step.op
    for number, x in enumerate(op.operands):
        if isinstance(x, Constant):
            copy = step.site.operands[number].buffer if step.site else x.tensor
            share = min(1, op.type.size / max(1, x.type.size)) if isinstance(op, Gather) and number == 0 else 1
            yield copy, copy.nbytes, round(copy.nbytes * share)
