"""The rule driver: it checks a proposal's dataflow, asks the chip and keeps the record, once for all rules."""

from collections.abc import Mapping
from dataclasses import dataclass

from registry.ir.errors import GraphError
from registry.ir.graph import TensorGraph
from registry.ir.node import Node, Pick, Value, named, walk
from registry.ir.text import printable
from registry.ops import Fused, Op, as_op, is_view
from registry.rewrites.rule import Rule
from shims.planner.chip import Chip
from shims.planner.record import Decision, Outcome, PlanError
from shims.protocol import Native


@dataclass(frozen=True)
class Proposal:
    replacements: Mapping[Value, Value]
    built: list[Op]
    """The ops that it brings."""
    reads: set[Node]
    """The graph's values that they read."""
    absorbed: list[Node]
    """The nodes that would go, the replaced values among them."""


class Sweep:
    """One rule over one graph, last op first, so that the largest match wins. No two rewrites overlap.

    Every node has a time, after its operands. A rewrite needs a time after all that it reads and
    before all that read it; then no set of rewrites can close a cycle.
    """

    def __init__(self, rule: Rule, graph: TensorGraph, chip: Chip, fallback: bool = False) -> None:
        self.rule, self.graph, self.chip, self._chips = rule, graph, chip.sides[fallback], chip
        self.replacements: dict[Value, Value] = {}
        self.decisions: list[Decision] = []
        self._taken: set[Node] = set()
        self._moved: dict[Node, float] = {}
        for op in (op for op in reversed(graph.ops) if op.place.fallback == fallback):
            if op not in self._taken and (proposal := self._propose(op)) and self._taken.isdisjoint(proposal.absorbed):
                outcome, reason = self._decide(op, proposal)
                self.decisions.append(Decision.about(op, "optimize", outcome, rule.name, reason))
        self.decisions.reverse()

    def _propose(self, op: Op) -> Proposal | None:
        g = self.graph
        try:
            with named(op.name, op.place):
                rewrite = self.chip.ask(self.rule.propose, op, g)
        except GraphError as error:
            raise self._faulty(op, f"built an op that is not well formed: {error}") from error
        if rewrite is None or rewrite is op:
            return None
        replacements = {op: rewrite} if isinstance(rewrite, Node) else rewrite
        if not isinstance(replacements, Mapping) or not replacements:
            raise self._faulty(op, f"returned {rewrite!r}, not a value, a mapping of values or None")
        for old, new in replacements.items():
            if old not in g or not isinstance(new, Node) or old.type != new.type:
                raise self._faulty(op, f"cannot replace {old!r} by {new!r}: it must be in the graph and keep its type")
        fresh = walk(replacements.values(), stop=g)
        reads = {x for x in (*replacements.values(), *(x for node in fresh for x in node.operands)) if x in g}
        absorbed = [node for node in walk(replacements, stop=reads) if node.operands or node in replacements]
        built = [new_op for node in fresh if (new_op := as_op(node))]
        declared = {*self.rule.builds, *(old_op.cls for node in absorbed if (old_op := as_op(node)))}
        if stray := [new_op.cls.name for new_op in built if new_op.cls not in declared]:
            raise self._faulty(op, f"built {stray[0]}, which is not among the classes that it declares")
        return Proposal(dict(replacements.items()), built, reads, absorbed)

    def _decide(self, op: Op, proposal: Proposal) -> tuple[Outcome, str]:
        g, inside = self.graph, set(proposal.absorbed)
        if self.rule.name in self.chip.held:
            self._taken |= inside
            return "held", ""
        for node in proposal.absorbed:
            if node not in proposal.replacements and (g.leaves(node) or not inside.issuperset(g.users(node))):
                return "refused", f"the result of {node.mnemonic} is needed elsewhere too"
        if any(isinstance(new_op, Fused) for new_op in proposal.built) and (apart := self._apart(proposal)):
            return "refused", apart
        readers = (user for value in proposal.replacements for user in g.users(value) if user not in inside)
        earliest = max(map(self._time, proposal.reads), default=-1)
        latest = min(map(self._time, readers), default=len(g.nodes))
        if earliest >= latest or not proposal.reads.isdisjoint(proposal.replacements):
            return "refused", "one of its results is needed before all its operands are ready"
        for new_op in proposal.built:
            if objection := self._chips.of(new_op).objection(new_op, g):
                if self.rule.builds == (new_op.cls,) and self.chip.supports(new_op.cls) != Native():
                    self._taken |= inside  # no smaller match would fare better
                return "refused", objection.why
        time = self._time(op) if earliest < self._time(op) < latest else (earliest + latest) / 2
        self._moved.update(dict.fromkeys(inside, time))
        self._taken |= inside
        self.replacements.update(proposal.replacements)
        return "fired", ""

    def _apart(self, proposal: Proposal) -> str | None:
        """Why its ops cannot be fused, if they are not all in one partition."""
        parts = [op for node in proposal.absorbed if (op := as_op(node))]
        if len({op.place.fallback for op in parts}) > 1:
            return "its parts are on different chips"
        engines = sorted(
            {engine for op in parts if (engine := self.chip.fit(op, self.graph).engine) and not is_view(op)}
        )
        return f"its parts are on different engines: {' and '.join(engines)}" if len(engines) > 1 else None

    def _time(self, node: Node) -> float:
        if node in self._moved:
            return self._moved[node]
        if isinstance(node, Pick):
            return self._time(node.op)
        return self.graph.position[node] if node.operands else -1

    def _faulty(self, op: Op, fault: str) -> PlanError:
        return PlanError(f"{self.chip.name}: at {printable(op.name) or op.mnemonic}, rule {self.rule.name!r} {fault}")
