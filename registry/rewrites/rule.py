"""What a rule is."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import UnionType
from typing import Any, Literal, TypeAlias, get_args

from numerics import ShimsError, unknown
from registry.ir import ClassId, Node, Value
from registry.ops import Op
from registry.rewrites.graph import RuleGraph

Rewrite: TypeAlias = Value | Mapping[Value, Value] | None
"""What takes the op's place; or several values, each with its replacement; or `None` for no match."""

Propose: TypeAlias = Callable[[Op, RuleGraph], Rewrite]

RuleStage: TypeAlias = Literal["prepare", "optimize"]
"""Rules of `prepare` run before constants are folded and ops are placed; those of `optimize`, after."""


@dataclass(frozen=True, init=False)
class Rule:
    """A pure function that proposes a rewrite. The planner checks dataflow, asks the chip and keeps the record.

    `builds` lists the classes that it may bring into a graph, beside those of the ops that it replaces.
    It is tried on the ops of the types `on`.
    """

    name: str
    builds: tuple[ClassId, ...]
    propose: Callable[[Op, Any], Rewrite]  # a `Propose`, which a rule written for a `TensorGraph` may call too
    stage: RuleStage
    on: type | UnionType

    def __init__(
        self,
        name: str,
        builds: ClassId | Iterable[ClassId],
        propose: Propose,
        stage: RuleStage = "optimize",
        on: type | UnionType = Node,
    ) -> None:
        if not (isinstance(name, str) and callable(propose)):
            raise ShimsError(f"a rule takes a name, the classes that it builds and a function, not {name!r:.60}, ...")
        if stage not in get_args(RuleStage):
            raise ShimsError(f"rule {name!r}: {unknown('stage', stage, get_args(RuleStage))}")
        if not all(isinstance(kind, type) and issubclass(kind, Node) for kind in get_args(on) or [on]):
            raise ShimsError(f"rule {name!r}: on= takes types of op, as in ops.Add | ops.Sub, not {on!r:.60}")
        vars(self).update(name=name, builds=_classes(builds), propose=propose, stage=stage, on=on)

    @property
    def equation(self) -> str:
        return (self.propose.__doc__ or "").strip().partition("\n")[0]


def rule(*builds: ClassId, stage: RuleStage = "optimize", on: type | UnionType = Node) -> Callable[[Propose], Rule]:
    """Make a rule of a function, named after it. The first line of its docstring is its equation."""
    classes = _classes(builds)
    return lambda propose: Rule(propose.__name__, classes, propose, stage, on)


def _classes(builds: ClassId | Iterable[ClassId]) -> tuple[ClassId, ...]:
    given = tuple(builds) if isinstance(builds, Iterable) and not isinstance(builds, str) else (builds,)
    try:
        return tuple(map(ClassId, given))
    except ValueError as error:
        raise ShimsError(f"a rule lists the classes that it builds, as in @rule(ClassId.MOVE): {error}") from None
