"""Counts of a schedule: the bytes that it holds, reads and moves, and the work on each engine."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from registry.analysis.work import Meter
from registry.ir import Constant
from registry.ops import Relayout, Transfer
from shims.planner.compile import Schedule, Step
from shims.planner.passes.order import partitions


@dataclass(frozen=True)
class Memory:
    """In bytes. The arena holds activations and scratch. Weights count as packed, or as stored if emulated."""

    weights: int
    state: int
    arena: int
    weights_read: int
    """By one run at the largest row count: of a table the gathered rows, and of experts one for each choice."""


def memory(schedule: Schedule) -> Memory:
    meter = Meter.at_most(schedule.graph)
    weights = [weight for step in schedule.steps for weight in _weights_of(step, meter)]
    return Memory(
        weights=sum({copy: nbytes for copy, nbytes, _ in weights}.values()),
        state=sum(schedule.places[state].buffer.nbytes for state in schedule.graph.states),
        arena=sum(arena.nbytes for arena in schedule.arenas),
        weights_read=sum(read for _, _, read in weights),
    )


def _weights_of(step: Step, meter: Meter) -> Iterator[tuple[Hashable, int, int]]:
    """For each constant operand: which copy it is, its bytes, and how many of them the step reads."""
    read = step.op.work(meter).read
    for number, x in enumerate(step.op.operands):
        if isinstance(x, Constant):
            copy = step.site.operands[number].buffer if step.site else x.tensor
            yield copy, copy.nbytes, round(copy.nbytes * read.get(number, 1))


@dataclass(frozen=True)
class Partition:
    """Steps that run one after another on one engine of one chip."""

    chip: str
    fallback: bool
    engine: str | None
    steps: tuple[str, ...]
    multiply_adds: int
    """At the largest row count, with every KV cache full."""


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
