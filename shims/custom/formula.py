"""Sizes written as text, such as `x.shape[:-1] + [k]`. They are parsed and interpreted, and never run as code."""

import ast
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from numerics import ShimsError, unknown
from registry.ir import broadcast

LONGEST = 200
Scope: TypeAlias = Mapping[str, Any]
Formula: TypeAlias = Callable[[Scope], Any]


def _times(a: Any, b: Any) -> Any:
    if isinstance(a, tuple | str) or isinstance(b, tuple | str):
        raise ShimsError("* multiplies sizes, not lists")
    return a * b


def _broadcast(*shapes: Any) -> Any:
    if (shape := broadcast(*shapes)) is None:
        raise ShimsError(f"the shapes {' and '.join(str(list(each)) for each in shapes)} do not broadcast")
    return shape


_OPERATORS: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _times,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: lambda a, b: a - a // b * b,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {"min": min, "max": max, "len": len, "broadcast": _broadcast}


def formula(text: str, tensors: Collection[str], scalars: Collection[str]) -> Formula:
    """A function of the arguments by name, with a `TensorType` for each tensor."""

    def read(node: ast.expr | None) -> Formula:
        match node:
            case None:
                return lambda scope: None
            case ast.Constant(int(number)):
                return lambda scope: number
            case ast.Name(name) if name in scalars:
                return lambda scope: scope[name]
            case ast.Attribute(ast.Name(name), "shape" | "dtype" as field) if name in tensors:
                return lambda scope: getattr(scope[name], field)
            case ast.Name(name) if name in tensors:
                raise ShimsError(f"{name} is a tensor: write {name}.shape or {name}.dtype")
            case ast.Name(name) | ast.Attribute(ast.Name(name), "shape" | "dtype") if name not in scalars:
                raise ShimsError(unknown("argument", name, [*tensors, *scalars]))
            case ast.List(items) | ast.Tuple(items):
                return applied(lambda *sizes: sizes, *items)
            case ast.Subscript(whole, part):
                return applied(operator.getitem, whole, part)
            case ast.Slice(start, stop, step):
                return applied(slice, start, stop, step)
            case ast.UnaryOp(ast.USub(), operand):
                return applied(operator.neg, operand)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return applied(_OPERATORS[type(sign)], left, right)
            case ast.Compare(left, signs, others) if all(type(sign) in _OPERATORS for sign in signs):
                tests = [_OPERATORS[type(sign)] for sign in signs]
                return applied(lambda *x: all(test(x[at], x[at + 1]) for at, test in enumerate(tests)), left, *others)
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                return applied(_FUNCTIONS[name], *arguments)
        raise ShimsError(
            f"`{ast.unparse(node)}` is not allowed. A formula has integers, arguments, .shape and .dtype, lists,"
            f" slices, + - * // %, comparisons, and {', '.join(_FUNCTIONS)}"
        )

    def applied(function: Callable[..., Any], *nodes: ast.expr | None) -> Formula:
        operands = [read(node) for node in nodes]
        return lambda scope: function(*(operand(scope) for operand in operands))

    if len(text) > LONGEST:
        raise ShimsError(f"a formula has at most {LONGEST} characters")
    try:
        return read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError):
        raise ShimsError(f"{text!r} is not a formula, such as x.shape[:-1] + [k]") from None
