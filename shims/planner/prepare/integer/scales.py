"""Step one: each float value that a chip reads or makes as static codes is quantized and dequantized again."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from numerics import FixedPoint, QuantFormat
from registry import ops
from registry.idioms.integer import Codes, Grid
from registry.ir import Input, Node, Place, State, TensorGraph, TensorType, Value, named
from registry.ops import Op
from registry.rewrites.dequantized import dequantized
from shims.calibration import Calibrated
from shims.calibration.ranges import WIDEST
from shims.planner.chip import Chip
from shims.planner.prepare.integer.grids import dequantize, mask_grid, quantize, rounded_weight, spanning
from shims.planner.prepare.integer.groups import Group, Groups, Read, is_from_integers
from shims.planner.prepare.integer.patterns import group_of
from shims.planner.prepare.integer.patterns.selections import Selection
from shims.planner.prepare.integer.twice import quantized
from shims.planner.record import Decision, PlanError

HEADROOM, MARGIN = 8, 32
"""A value that also holds masked elements spans so many times its range, and so much more.

Those then lie far below the others, for an exponential too, and a table still has several knots among the others.
"""


class Scales:
    """Which values of a graph in its calibrated form a chip with static formats rounds, and to what.

    `formats` has the activations with a grid of their own, and the weights. The model's own grids are not among them.
    """

    def __init__(self, graph: TensorGraph, chip: Chip, usual: QuantFormat, entries: Mapping[Value, Calibrated]) -> None:
        self._graph, self._chip, self._usual, self._entries = graph, chip, usual, entries
        self._groups = Groups(graph, chip.fixed_point or FixedPoint(), self._group_of)

        self._running: dict[Node, Group] = {}
        """By their last op."""
        self._in_floats: set[Node] = set()
        self._asked: dict[Value, list[QuantFormat]] = defaultdict(list)
        self._in_masks: set[Value] = set()
        self._in_others: set[Value] = set(graph.outputs.values())
        """The values that go into a softmax's mask, and those that go into anything else."""
        self._given: dict[Value, Grid] = {}
        """The grids to which the model itself quantizes values."""
        self._find_needs()

        self.formats: dict[Value, QuantFormat] = {}
        self._grids: dict[Value, Grid] = {}
        self._owner: dict[Value, Value] = {}
        """For each value that is on codes, the one whose grid it has."""
        self._choose_grids()

    def _group_of(self, op: Op, m: Groups) -> Group | None:
        group = group_of(op, m)
        if group is None or any(map(self._chip.pinned_away, group.ops)):
            return None
        return group if group.keeps_grid or isinstance(op, ops.QuantizeLinear) or self._made_in(group) else None

    def _made_in(self, group: Group) -> QuantFormat | None:
        """The format in which the first of its ops to read static codes reads them."""
        reads = (Read(op, n) for op in reversed(group.ops) for n in range(len(op.operands)))
        found = next(filter(None, map(self._answer, reads)), None)
        return found or (self._usual if is_from_integers(group.ops[-1]) else None)

    def _answer(self, read: Read) -> QuantFormat | None:
        return self._chip.static_format(read.reader, read.operand, self._graph)

    def _read_in(self, read: Read, group: Group) -> QuantFormat:
        return self._answer(read) or self._made_in(group) or self._usual

    def _find_needs(self) -> None:
        """From the results back: which groups run, and in which formats each value is read."""
        needed: set[Node] = {*self._graph.outputs.values(), *self._graph.updates.values()}
        for node in (node for node in reversed(self._graph.nodes) if node in needed):
            if (group := self._groups.get(node)) is None:
                needed.update(node.operands)
                continue
            needed.update(group.operands)
            if any(self._entries[x].fallback for x in (*group.ops, *group.operands) if x in self._entries):
                self._in_floats.update(group.ops)
                continue
            self._running[node] = group
            for read in group.reads:
                self._ask(read, group)

    def _ask(self, read: Read, group: Group) -> None:
        x, last = read.value, group.ops[0]
        in_mask = read.role == "mask" or (self._is_mask(last) and isinstance(read.reader, Selection | ops.Add))
        (self._in_masks if in_mask else self._in_others).add(x)
        only_moved = x not in self._groups.g.shared and all(isinstance(op, ops.Move) for op in group.ops[1:])
        if (read.reader is last or only_moved) and (grid := self._groups.grid_of(last)):
            self._given[x] = grid
        if group.keeps_grid:
            self._asked[x] += self._asked[last] or [self._usual] * isinstance(x, Input)
        elif read.role != "weight":
            self._asked[x].append(self._read_in(read, group))

    def _choose_grids(self) -> None:
        """From the inputs on. A value is made in the widest format in which it is read."""
        for node in self._graph.nodes:
            group = self._running.get(node)
            if len(node.types) > 1 or not node.type.dtype.is_float or node in self._owner:
                continue
            if self._groups.grid_of(node):
                self._owner[node] = node
            elif group and group.keeps_grid:
                if owner := self._owner.get(group.reads[0].value):
                    self._owner[node] = owner
            elif node in self._given:
                self._owner[node], self._grids[node] = node, self._given[node]
            elif isinstance(node, State) and (written := self._written(node)):
                self._give(written, zero_point=False)  # a state starts as zeros
                self._owner[node] = written
            elif node in self._entries and (group or self._asked[node]):
                self._give(node)
            for read in group.reads if group else ():
                if read.role == "weight" and (format := self._weight_format(read)):
                    self.formats[read.value] = format

    def _written(self, state: State) -> Value | None:
        """Its next value, if that is rows of codes written in place."""
        new = self._graph.updates.get(state)
        in_place = isinstance(new, ops.Scatter) and new.target is state
        return new if in_place and new in self._running and new in self._entries else None

    def _weight_format(self, read: Read) -> QuantFormat | None:
        """A weight that the model has quantized stays as it is, and so does one that no codes will meet."""
        x = read.reader.operands[0]
        meets_codes = x in self._owner or x not in self._groups.varying
        return self._answer(read) if meets_codes and dequantized(read.value) is None else None

    def _give(self, value: Value, zero_point: bool = True) -> None:
        group = self._running.get(value)
        formats = self._asked[value] or [(group and self._made_in(group)) or self._usual]
        format, entry = max(formats, key=lambda format: format.bits), self._entries[value]
        bits = self._override(value) or format.bits
        if self._holds_masks(value):
            bits = 16
        elif is_from_integers(value) and max(-entry.low, entry.high) <= 127:
            bits = 8  # which holds it exactly, and needs no table that interpolates
        format = format.model_copy(update={"bits": bits, "zero_point": format.zero_point and zero_point and bits <= 8})
        self._owner[value], self._grids[value], self.formats[value] = value, self._grid(value, format), format

    def _is_mask(self, value: Value) -> bool:
        """One that other ops read too keeps its own range, unless it was seen to hide something."""
        seen_to_hide = value in self._entries and self._entries[value].masked
        return value in self._in_masks and (value not in self._in_others or seen_to_hide)

    def _holds_masks(self, value: Value) -> bool:
        return self._is_mask(value) or self._entries[value].masked

    def _override(self, value: Value) -> int | None:
        """The calibration's bits for the value, or for one that is folded into its rescale."""
        group = self._running.get(value)
        entries = (self._entries[x] for x in (group.ops if group else [value]) if x in self._entries)
        return max((entry.bits for entry in entries if entry.bits), default=None)

    def _grid(self, value: Value, format: QuantFormat) -> Grid:
        if format.scale_by != "tensor":
            about = f"{self._chip.name}: activation() answered {format} for {value.name or value.mnemonic}"
            raise PlanError(f"{about}, but only a weight's static scales can go by {format.scale_by}")
        entry = self._entries[value]
        if self._is_mask(value):
            return mask_grid([entry.low, entry.high])
        reach = min(HEADROOM * max(-entry.low, entry.high) + MARGIN, WIDEST)
        low, high = (-reach, reach) if entry.masked else (entry.low, entry.high)
        grid = spanning(low, high, format.bits, format.zero_point)
        if is_from_integers(value) and grid.scale <= 1:  # whole numbers stay exact
            return replace(grid, scale=1.0, zero=grid.zero if grid.scale > 0.25 else 0)
        return grid

    def _narrower(self, read: Read, group: Group) -> QuantFormat | None:
        """The format of this read, if the value is wider only for the sake of another."""
        owner = self._owner.get(read.value)
        if owner not in self.formats or read.value not in self._entries or read.role != "activation":
            return None
        format, chosen = self._read_in(read, group), self._holds_masks(owner) or self._override(owner)
        return format if format.bits < self.formats[owner].bits and not chosen else None

    def is_weight(self, value: Value) -> bool:
        return value in self.formats and value not in self._grids

    def rounded(self, value: Value, x: Value) -> Value:
        """`x`, which stands for one of the values in `formats`, as it reads back from that value's codes."""
        return rounded_weight(x, self.formats[value]) if self.is_weight(value) else _on_grid(x, self._grids[value])

    def applied(self, record: list[Decision]) -> TensorGraph:
        """The graph with a quantize and a dequantize on each of those values."""
        graph, grids, new = self._graph, self._grids, dict[Node, Node]()
        reads = {read[:2]: (read, group) for group in self._running.values() for read in group.reads}

        basis = "by its worst case" if self._chip.calibration is None else "by the calibration"

        @cache
        def rounded(x: Value) -> Value:
            if x in self.formats:
                reason = "the model's own scales do not go by tensor" if dequantized(x) else basis
                record.append(quantized(x, self.formats[x], reason))
            return _on_grid(new[x], grids[x])

        @cache
        def narrowed(x: Value, format: QuantFormat) -> Value:
            record.append(replace(quantized(x, format, "another op reads it in more bits"), outcome="requantized"))
            return _on_grid(rounded(x) if x in grids else new[x], self._grid(x, format))

        @cache
        def weight(x: Value, format: QuantFormat) -> Value:
            record.append(quantized(x, format, "by the weight's own values"))
            with named(x.name):
                return rounded_weight(x, format)

        def kept(read: Read) -> Value:
            own, asked = dequantized(read.value), self._answer(read)
            if own and asked and own.bits > asked.bits:
                reason = f"the model's own weights of {own.bits} bits stay as they are"
                record.append(Decision.about(read.reader, "prepare", "refused", str(asked), reason))
            return new[read.value]

        def operand(op: Op, number: int) -> Value:
            x = op.operands[number]
            if (op, number) not in reads:
                return result(x)
            read, group = reads[op, number]
            if read.role == "weight":
                format = self._weight_format(read)
                return weight(x, format) if format else kept(read)
            if self._owner.get(x) in grids and (format := self._narrower(read, group)):
                return narrowed(x, format)
            return rounded(x) if x in grids else new[x]

        def result(x: Value) -> Value:
            """As a reader in floats has it. Only what the chip itself makes is rounded for those too."""
            return rounded(x) if x in grids and x in self._running else new[x]

        states: dict[State, State] = {}
        for node in graph.nodes:
            if isinstance(node, State) and node not in grids and (grid := grids.get(self._owner.get(node, node))):
                with named(node.name):
                    states[node] = State(node.key, TensorType(node.type.shape, grid.dtype), node.role)
                    new[node] = dequantize(Codes(states[node], grid), node.type.dtype)
            elif op := ops.as_op(node):
                new[op] = self._placed(op.reading(operand(op, n) for n in range(len(op.operands))), op, record)
            else:
                new[node] = node.over(new)
        updates = {
            states.get(state, state): result(value).operands[0] if state in states else result(value)
            for state, value in graph.updates.items()
        }
        return TensorGraph(graph.inputs, {name: result(value) for name, value in graph.outputs.items()}, updates)

    def _placed(self, op: Op, old: Op, record: list[Decision]) -> Op:
        """On the fallback, if the calibration keeps a value that it makes or reads in floats."""
        if old not in self._in_floats or isinstance(op, ops.Affine):
            return op
        if (fallback := self._chip.fallback) is None or self._chip.hosted:
            raise PlanError(
                f"the calibration sends {op.name or op.mnemonic} to the fallback, but there is none."
                " Pass fallback=, or --fallback lane."
            )
        record.append(Decision.about(op, "prepare", "pinned", op.cls.name, f"to {fallback.name}, by the calibration"))
        return op.placed(Place(fallback.index, pinned=True))


def _on_grid(x: Value, grid: Grid) -> Value:
    with named(x.key if isinstance(x, Input) else x.name):
        return dequantize(Codes(quantize(x, grid), grid), x.type.dtype)
