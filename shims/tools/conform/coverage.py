"""Whether adding a class would fail the chip's type check, and whether it answers for every class today.

mypy alone accepts a catch-all, a lookup or an untyped subject, so the source of `supports` is read as well.
"""

import ast
import inspect
import re
import textwrap
import typing
from collections.abc import Callable, Iterator

from numerics import ShimsError
from registry.ir import ClassId
from shims.planner.chip import Chip

WANTED = "`supports` must be a `match` on its parameter that names every class and ends in `assert_never`"

_WHOLE_FILE = re.compile(r"#\s*(type:\s*ignore|mypy:.*(ignore.errors|disable.error.code.*arg-type))")


def unanswered(chip: Chip) -> Iterator[tuple[ClassId, str]]:
    for cls in ClassId:
        try:
            if chip.supports(cls) is None:
                yield cls, f"supports() has no answer for {cls.name}"
        except ShimsError as error:
            yield cls, str(error)


def dodges(supports: Callable[..., object]) -> list[str]:
    """Each way in which this method would let a new class through unnoticed."""
    function = inspect.unwrap(getattr(supports, "__func__", supports))
    try:
        lines, first = inspect.getsourcelines(function)
        tree = ast.parse(f"if True:\n{textwrap.indent(''.join(lines), ' ')}")
    except (OSError, TypeError, SyntaxError):
        return [f"the source of `supports` cannot be read; {WANTED}"]
    ast.increment_lineno(tree, first - 2)
    file = inspect.getsourcefile(function)
    match tree.body:
        case [ast.If(body=[ast.FunctionDef() as definition])]:
            found = list(_Reader(definition, function, next(iter(inspect.signature(supports).parameters), "")).dodges())
        case _:
            found = [(first, WANTED)]
    silenced = [at for at, line in enumerate(lines, first) if re.search(r"#\s*type:\s*ignore|no_type_check", line)]
    silenced += [at for at, line in enumerate(inspect.findsource(function)[0], 1) if _WHOLE_FILE.match(line)]
    found += [(at, "this silences the type check") for at in silenced]
    return [f"{file}:{line}: {why}" for line, why in found]


class _Reader:
    def __init__(self, definition: ast.FunctionDef, function: Callable[..., object], subject: str) -> None:
        self._definition, self._subject = definition, subject
        self._scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}

    def dodges(self) -> Iterator[tuple[int, str]]:
        definition, subject = self._definition, self._subject
        parameters = {each.arg: each.annotation for each in (*definition.args.posonlyargs, *definition.args.args)}
        if self._value(parameters.get(subject)) is not ClassId:
            yield definition.lineno, f"`{subject}` is not annotated as ClassId, so mypy proves nothing about it"
        for node in ast.walk(definition):
            if isinstance(node, ast.Name) and node.id == subject and isinstance(node.ctx, ast.Store):
                yield (
                    node.lineno,
                    f"`{subject}` is assigned to, so the match need not see the class that was asked about",
                )
        for at, statement in enumerate(definition.body):
            if isinstance(statement, ast.Match) and ast.unparse(statement.subject) == subject:
                yield from self._in_match(statement, definition.body[at + 1 :])
                return
            if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
                yield statement.lineno, f"this answers without naming the classes; {WANTED}"
                return
        yield definition.lineno, WANTED

    def _in_match(self, match: ast.Match, after: list[ast.stmt]) -> Iterator[tuple[int, str]]:
        named: set[object] = set()
        cases, ending = list(match.cases), after
        last = cases[-1]
        if isinstance(last.pattern, ast.MatchAs) and not last.pattern.pattern and not last.guard:
            ending = cases.pop().body
        for case in cases:
            for pattern in _alternatives(case.pattern):
                member = self._value(pattern.value) if isinstance(pattern, ast.MatchValue) else None
                if not isinstance(member, ClassId):
                    yield pattern.lineno, f"`case {ast.unparse(pattern)}` does not name a class, and may catch any"
                elif case.guard is None:
                    named.add(member)
        names = {self._subject, getattr(last.pattern, "name", None)}
        match ending:
            case [ast.Expr(ast.Call(called, [ast.Name(name)])) | ast.Return(ast.Call(called, [ast.Name(name)]))] if (
                self._value(called) is typing.assert_never and name in names
            ):
                pass
            case _ if ending is last.body:
                yield (
                    last.pattern.lineno,
                    f"`case {ast.unparse(last.pattern)}` catches every class; call `assert_never`",
                )
            case _:
                yield last.pattern.lineno, f"the match does not end in `assert_never({self._subject})`"
        if missing := [cls.name for cls in ClassId if cls not in named]:
            yield match.lineno, f"the match does not name {', '.join(missing)}"

    def _value(self, expression: ast.expr | None) -> object:
        """What a dotted name stands for. Nothing is called."""
        match expression:
            case ast.Name(name):
                return self._scope.get(name)
            case ast.Attribute(owner, name):
                return getattr(self._value(owner), name, None)
            case ast.Constant(str(text)) if re.fullmatch(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", text):
                return self._value(ast.parse(text, mode="eval").body)
        return None


def _alternatives(pattern: ast.pattern) -> Iterator[ast.pattern]:
    match pattern:
        case ast.MatchOr(patterns):
            yield from (each for alternative in patterns for each in _alternatives(alternative))
        case ast.MatchAs(ast.pattern() as inner):
            yield from _alternatives(inner)
        case _:
            yield pattern
