"""Stage 4: give every value a place, and lower every op to launches. Nothing is compiled or read yet."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from numerics.errors import ShimsError
from registry.graph import TensorGraph
from registry.node import Constant, Node, State, Value
from registry.ops import Op
from shims.planner.aliasing import is_view, make_safe, owners
from shims.planner.arena import Lifetime, lay_out
from shims.planner.chip import Chip
from shims.planner.load import Residence
from shims.planner.record import Decision, Refusal
from shims.protocol import Buffer, Launch, Packing, Placed, Region, Site


@dataclass(frozen=True, eq=False)
class Step:
    """One op of the plan, with the launches that run it. An emulated op has no site and no launches."""

    name: str
    """Unique in the plan, such as `layers.3.mlp:gated_linear`."""
    op: Op
    site: Site | None
    launches: tuple[Launch, ...]

    @property
    def emulated(self) -> bool:
        return self.site is None


@dataclass(frozen=True)
class Schedule:
    graph: TensorGraph
    steps: tuple[Step, ...]
    places: Mapping[Value, Placed]
    """Every value but the constants, which have a place for each way in which they are packed."""
    arena: Region


def compile_graph(graph: TensorGraph, chip: Chip, residence: Residence, record: list[Decision]) -> Schedule:
    graph, commits = make_safe(graph, record)
    refused = {op: objection.why for op in graph.ops if (objection := chip.objection(op, graph))}

    @contextmanager
    def lowering(op: Op) -> Iterator[None]:
        try:
            yield
        except ShimsError as error:
            refused[op] = f"it was accepted, but cannot be lowered: {error}"

    link = chip.link
    order = sorted((op for op in graph.ops if not is_view(op)), key=lambda op: op in commits)
    has_kernels = {cls: chip.ask(link.lowers, cls) for cls in {op.cls for op in order}}
    scratch: dict[Op, int] = {}
    wanted: dict[tuple[Op, int], tuple[Constant, Packing]] = {}
    for op in (op for op in order if has_kernels[op.cls] and op not in refused):
        with lowering(op):
            weights = ((i, x) for i, x in enumerate(op.operands) if isinstance(x, Constant))
            wanted |= {(op, i): (x, chip.ask(link.packing, op, i)) for i, x in weights}
            scratch[op] = chip.ask(link.scratch, op)
    places, scratches, arena = _place(graph, order, commits, scratch, chip, residence)
    constants = dict(zip(wanted, residence.place_constants(list(wanted.values())), strict=True))

    steps = []
    for op, name in zip(order, _names(order), strict=True):
        step = Step(name, op, None, ())
        if op in scratch:
            operands = tuple(constants.get((op, i)) or places[x] for i, x in enumerate(op.operands))
            site = Site(operands, tuple(places[result] for result in op.results), scratches[op], op.operands)
            with lowering(op):
                step = Step(name, op, site, chip.lower(op, site))
        if op in refused:
            record.append(Decision.about(op, "compile", "refused", op.cls.name, refused[op]))
        elif step.emulated:
            record.append(Decision.about(op, "compile", "emulated", op.cls.name, "the chip has no kernel for it"))
        steps.append(step)
    chip.reject([Refusal(op, chip.name, refused[op]) for op in graph.ops if op in refused])
    return Schedule(graph, tuple(steps), places, arena)


def _place(
    graph: TensorGraph,
    order: Sequence[Op],
    commits: Mapping[Node, State],
    scratch: Mapping[Op, int],
    chip: Chip,
    residence: Residence,
) -> tuple[dict[Value, Placed], dict[Op, Buffer], Region]:
    """State lies in the residence; all else shares one arena, by liveness."""
    owner = {**owners(graph), **commits}
    values = [*graph.inputs, *graph.states, *(result for op in graph.ops for result in op.results)]
    layouts = {type: chip.ask(chip.link.layout, type) for type in {value.type for value in values}}
    lives: dict[Value, Lifetime] = {}

    def touch(touched: Sequence[Value], time: int) -> None:
        for value in (owner.get(value, value) for value in touched):
            if not isinstance(value, Constant | State):
                lives.setdefault(value, Lifetime(layouts[value.type].nbytes, time, time)).last = time

    touch(graph.inputs, -1)
    for time, op in enumerate(order):
        touch([*op.operands, *op.results], time)
    touch(list(graph.outputs.values()), len(order))
    pads = {op: Lifetime(scratch[op], time, time) for time, op in enumerate(order) if op in scratch}

    blocks = [*lives.values(), *pads.values()]
    offsets, size = lay_out(blocks, residence.alignment)
    arena = Region("arena", size)
    buffers = [Buffer(arena, offset, block.nbytes) for offset, block in zip(offsets, blocks, strict=True)]
    homes = dict(zip(lives, buffers, strict=False))
    homes.update((state, residence.place_state(state, layouts[state.type]).buffer) for state in graph.states)
    places = {value: Placed(value.type, homes[owner.get(value, value)], layouts[value.type]) for value in values}
    return places, dict(zip(pads, buffers[len(lives) :], strict=True)), arena


def _names(order: Sequence[Op]) -> list[str]:
    uses: Counter[str] = Counter()
    names = []
    for op in order:
        name = f"{op.name}:{op.mnemonic}" if op.name else op.mnemonic
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name}#{uses[name]}")
    return names
