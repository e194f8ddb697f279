"""Counts of a schedule: the bytes that it holds, reads and moves, and the work on each engine."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from registry.analysis.work import Meter
from registry.ir.node import Constant
from registry.ops import ExpertLinear, Gather, Op, Relayout, Transfer
from shims.planner.compile import Schedule, Step
from shims.planner.passes.order import partitions


@dataclass(frozen=True)
class Memory:
    """In bytes. Weights count as packed, or as stored where their op is emulated."""

    weights: int
    state: int
    arena: int
    weights_read: int
    """By one run at the largest row count: of a table the gathered rows, and of experts one for each choice."""


def memory(schedule: Schedule) -> Memory:
    held = {copy: nbytes for step in schedule.steps for copy, nbytes, _ in weights_of(step)}
    return Memory(
        weights=sum(held.values()),
        state=sum(schedule.places[state].buffer.nbytes for state in schedule.graph.states),
        arena=sum(arena.nbytes for arena in schedule.arenas),
        weights_read=sum(read for step in schedule.steps for _, _, read in weights_of(step)),
    )


def weights_of(step: Step) -> Iterator[tuple[Hashable, int, int]]:
    """For each constant operand: which copy it is, its bytes, and how many of them the step reads."""
    op = step.op
    for number, x in enumerate(op.operands):
        if isinstance(x, Constant):
            copy = step.site.operands[number].buffer if step.site else x.tensor
            yield copy, copy.nbytes, round(copy.nbytes * _share_read(op, number))


def _share_read(op: Op, operand: int) -> float:
    match op, operand:
        case (Gather(stack, index), 0) | (ExpertLinear(_, stack, index), 1):
            return min(1, index.type.size / max(1, stack.type.capacity[0]))
    return 1


@dataclass(frozen=True)
class Partition:
    """Steps that run one after another on one engine of one chip."""

    chip: str
    fallback: bool
    engine: str | None
    steps: tuple[str, ...]
    multiply_adds: int
    """At the largest row count, with every cache full."""


@dataclass(frozen=True)
class Traffic:
    """Steps that only move values, and the bytes of those values at the largest row count."""

    count: int
    nbytes: int


def partitions_of(schedule: Schedule) -> tuple[Partition, ...]:
    meter, names = Meter.at_most(schedule.graph), {step.op: step.name for step in schedule.steps}
    return tuple(
        Partition(
            schedule.chip.devices[device].name,
            device > 0,
            engine,
            tuple(map(names.__getitem__, ops)),
            sum(meter.op(op).multiply_adds for op in ops),
        )
        for (device, engine), ops in partitions(names)
    )


def traffic(schedule: Schedule, kind: type[Transfer | Relayout]) -> Traffic:
    meter = Meter.at_most(schedule.graph)
    sizes = [meter.nbytes(step.op) for step in schedule.steps if isinstance(step.op, kind)]
    return Traffic(len(sizes), round(sum(sizes)))
