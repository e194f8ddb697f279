"""The planner's only way to a chip: it puts the questions, and checks the answers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from numerics.contract import Contract
from numerics.errors import ShimsError, unknown
from numerics.quant import QuantFormat
from registry.ir.classes import ClassId
from registry.ir.graph import TensorGraph
from registry.ir.node import Node
from registry.ir.site import Launch, Site
from registry.ir.text import call_text
from registry.ops import ChainedProduct, IntLinear, Op, Transfer
from registry.rewrites.canonical import PATTERNS
from registry.rewrites.fusion import SHARED
from registry.rewrites.rule import Rule
from shims.planner.record import PlanError, Refusal
from shims.planner.split import Split
from shims.protocol import (
    After,
    Before,
    Choosing,
    Decompose,
    End,
    Fits,
    Holding,
    Link,
    Linked,
    Native,
    Position,
    Rated,
    Rates,
    Refuse,
    Shim,
    Support,
)
from shims.runtime.link import PaperLink

P = ParamSpec("P")
T = TypeVar("T")
QUESTIONS = ("name", "supports", "fits", "activation", "rules", "numerics")


@dataclass(frozen=True)
class Objection:
    """Why an op will not run whole."""

    why: str
    final: bool = False
    """The chip will not have its parts either."""


class Chip:
    def __init__(self, shim: Shim, held: Iterable[str] = ()) -> None:
        if isinstance(shim, type):
            raise PlanError(f"{shim.__name__} is a class: pass an instance of it")
        held = as_names(held)
        self.fallback = Chip(shim.fallback) if isinstance(shim, Split) else None
        self.pins = shim.pins if isinstance(shim, Split) else ()
        shim = shim.chip if isinstance(shim, Split) else shim
        if missing := [question for question in QUESTIONS if not callable(getattr(shim, question, None))]:
            raise PlanError(f"{type(shim).__name__} is not a chip: it lacks {', '.join(missing)}")
        self.shim = shim
        self.name = type(shim).__name__
        self.name = str(self.ask(shim.name))
        choices = as_names(self.ask(shim.choices)) if isinstance(shim, Choosing) else ()
        if isinstance(shim, Choosing) and (chosen := [name for name in held if name in choices]):
            self.shim = self.ask(shim.holding, chosen)
        self.contract = self._checked("numerics", self.ask(shim.numerics), Contract, type(None))
        for cls in self.contract.classes if self.contract else ():
            if cls not in list(ClassId):
                raise PlanError(f"{self.name}: in its contract, {unknown('class', cls, ClassId)}")
        self.table = self._table()
        held = check_held(held, (rule for side in self.sides for rule in side.table), choices)
        self.held: tuple[str, ...] = check_held(as_names(shim.held if isinstance(shim, Holding) else ()), self.table)
        for side in self.sides:
            side.held = tuple(dict.fromkeys(held + side.held))
        self._support: dict[ClassId, Support | None] = {}
        self._fits: WeakKeyDictionary[Op, Fits] = WeakKeyDictionary()

    @property
    def sides(self) -> tuple["Chip", ...]:
        """This chip and any fallback, so that `place.fallback` indexes them."""
        return (self,) if self.fallback is None else (self, self.fallback)

    def of(self, node: Node) -> "Chip":
        """The chip on which a node has been placed."""
        return self.fallback if self.fallback and node.place.fallback else self

    @cached_property
    def rates(self) -> Rates | None:
        if not isinstance(self.shim, Rated):
            return None
        try:
            rates = self.ask(self.shim.rates)
        except PlanError:
            raise
        except ShimsError as error:  # from Rates itself, which cannot know whose they are
            raise PlanError(f"{self.name}: {error}") from error
        return self._checked("rates", rates, Rates)

    @cached_property
    def link(self) -> Link:
        return self.having("link", self.ask(self.shim.link), Link) if isinstance(self.shim, Linked) else PaperLink()

    def having(self, question: str, answer: T, protocol: type) -> T:
        """An answer, once it is known to have all that the protocol lists."""
        if isinstance(answer, type):
            raise PlanError(f"{self.name}: {question}() answered the class {answer.__name__}, not an instance of it")
        if missing := [name for name in vars(protocol) if not name.startswith("_") and not hasattr(answer, name)]:
            raise PlanError(f"{self.name}: {question}() answered {answer!r:.60}, which lacks {', '.join(missing)}")
        return answer

    def ask(self, method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the chip's code, so that a fault in it is reported as the chip's."""
        try:
            return method(*args, **kwargs)
        except ShimsError:
            raise
        except Exception as error:
            about = f" on {args[0]!r}" if args else ""
            name = getattr(method, "__name__", "a method")
            raise PlanError(f"{self.name}: {name}() failed{about}: {type(error).__name__}: {error}") from error

    def supports(self, cls: ClassId) -> Support | None:
        """`None` when the chip has no answer, as when it is older than the class."""
        if cls not in self._support:
            answer = self._if_answered(self.shim.supports, cls)
            self._support[cls] = self._checked("supports", answer, Native, Decompose, Refuse, type(None))
        return self._support[cls]

    def objection(self, op: Op, g: TensorGraph) -> Objection | None:
        """`None` when the class is native and the op fits."""
        match self.supports(op.cls):
            case Refuse(why):
                return Objection(why, final=True)
            case Decompose():
                return Objection(f"the chip decomposes {op.cls.name}")
            case Native() if overflow := self._overflow(op):
                return Objection(overflow)
            case Native():
                fit = self._checked("fits", self._if_answered(self.shim.fits, op, g), Fits, Refuse, type(None))
                if isinstance(fit, Fits):
                    self._fits[op] = fit
                    return None
                if fit is not None:
                    return Objection(fit.why)
        return Objection(f"the chip has no answer for {op.cls.name}")

    def _overflow(self, op: Op) -> str | None:
        product = op.product() if isinstance(op, ChainedProduct) else op
        if not isinstance(product, IntLinear) or self.contract is None:
            return None
        bits, terms = self.contract.arithmetic(op.cls).integer_bits, product.weight.type.shape[1]
        return f"a sum of {terms} products may overflow its contract's {bits} bits" if product.overflows(bits) else None

    def fit(self, op: Op, g: TensorGraph) -> Fits:
        """Its engine and layouts. An op that the chip will not run has neither."""
        if op not in self._fits and not isinstance(op, Transfer):
            self.objection(op, g)
        return self._fits.get(op) or Fits()

    def activation(self, consumer: Op, operand: int, g: TensorGraph) -> QuantFormat | None:
        answer = self._if_answered(self.shim.activation, consumer, operand, g)
        format = self._checked("activation", answer, QuantFormat, type(None))
        if format is not None and not consumer.operands[operand].type.dtype.is_float:
            about = f"operand {operand} of {call_text(consumer)}"
            raise PlanError(f"{self.name}: activation() answered {format} for {about}, which holds no floats")
        return format

    def lower(self, op: Op, at: Site) -> tuple[Launch, ...]:
        launches = self.ask(self.link.lower, op, at)
        if not isinstance(launches, Sequence) or not all(hasattr(launch, "name") for launch in launches):
            raise PlanError(f"lower() answered {launches!r:.60}, not a list of launches")
        return tuple(launches)

    def reject(self, refusals: list[Refusal]) -> None:
        """A stage ends here if any op cannot run. If this returns, as it does for a survey, they are emulated."""
        if refusals:
            raise PlanError.listing(refusals)

    def _if_answered(self, method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return self.ask(method, *args, **kwargs)
        except PlanError as error:
            cause = error.__cause__
            if isinstance(cause, AssertionError) and str(cause).startswith("Expected code to be unreachable"):
                return None
            raise

    def _checked(self, question: str, answer: T, *kinds: type) -> T:
        if not isinstance(answer, kinds):
            wanted = " or ".join(f"{kind.__name__}(...)" for kind in kinds if kind is not type(None))
            raise PlanError(f"{self.name}: {question}() answered {answer!r}, not {wanted}")
        return answer

    def _table(self) -> tuple[Rule, ...]:
        def rules() -> list[tuple[Position, Rule]]:
            pairs = list(self.shim.rules())
            if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
                raise PlanError(f"{self.name}: rules() gives each rule with its place, as in [(End, my_rule)]")
            return pairs

        table = list(SHARED)
        last_after: dict[str, str] = {}
        for position, own in self.ask(rules):
            names = [rule.name for rule in table]
            if self._checked("rules", own, Rule).name in names:
                raise PlanError(f"{self.name}: there is already a rule named {own.name!r}")
            place = self._checked("rules", End() if position is End else position, Before, After, End)
            if not isinstance(place, Before | After):
                table.append(own)
            elif (anchor := place.rule.name if isinstance(place.rule, Rule) else place.rule) not in names:
                raise PlanError(f"{self.name}: cannot place {own.name!r}: {unknown('rule', anchor, names)}")
            elif isinstance(place, Before):
                table.insert(names.index(anchor), own)
            else:
                table.insert(names.index(last_after.get(anchor, anchor)) + 1, own)
                last_after[anchor] = own.name
        return tuple(table)


def as_names(held: Iterable[str]) -> tuple[str, ...]:
    """One name by itself is not a sequence of letters."""
    if not isinstance(held, Iterable):
        raise PlanError(f"held is a list of the names of rules, not {held!r}")
    return (held,) if isinstance(held, str) else tuple(held)


def check_held(held: Iterable[str], table: Iterable[Rule], choices: Iterable[str] = ()) -> tuple[str, ...]:
    names = list(dict.fromkeys([*(rule.name for rule in table), *(pattern.name for pattern in PATTERNS), *choices]))
    held = tuple(dict.fromkeys(held))
    for name in held:
        if name not in names:
            raise PlanError(unknown("rule", name, names))
    return held
