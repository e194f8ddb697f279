"""Identities, and activations that are spelled out."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import TypeAlias

from registry.ir import ClassId, Value
from registry.ops import Activate, Add, Div, Erf, Exp, Maximum, Mul, Neg, Op, Sigmoid, Sub, Tanh, Where
from registry.ops.activations import Activation
from registry.rewrites.graph import RuleGraph
from registry.rewrites.matching import close, either_way
from registry.rewrites.rule import Rewrite, rule

Polynomial: TypeAlias = Mapping[tuple[int, int], float]
"""The coefficient of each pair of powers of x and of its gate."""

_GELUS: Mapping[type, tuple[Activation, Polynomial]] = {
    Erf: ("gelu", {(1, 0): math.sqrt(0.5)}),
    Tanh: ("gelu_tanh", {(1, 0): math.sqrt(2 / math.pi), (3, 0): math.sqrt(2 / math.pi) * 0.044715}),
}
"""For each gate, the activation and what the gate is applied to."""
_GATED: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
DEEPEST = 6


@rule(stage="prepare", on=Mul | Div | Sub | Where)
def drop_identity(op: Op, g: RuleGraph) -> Rewrite:
    """x * 1, x / 1, x - 0 and where(true, x, y) are x; x + 0 is not, for x = -0"""
    match op:
        case Mul(x, one) | Div(x, one) if g.number(one) == 1:
            return x
        case Sub(x, zero) if (number := g.number(zero)) == 0 and math.copysign(1, number) > 0:
            return x
        case Where(condition, a, b) if (chosen := g.number(condition)) is not None:
            return a if chosen else b
    return None


@rule(ClassId.ACTIVATION, stage="prepare", on=Maximum)
def spelled_relu(op: Op, g: RuleGraph) -> Rewrite:
    """maximum(x, 0)"""
    x, zero = op.operands
    return Activate(x, "relu") if op.type.dtype.is_float and g.number(zero) == 0 else None


@rule(ClassId.ACTIVATION, stage="prepare", on=Mul | Div)
def spelled_silu(op: Op, g: RuleGraph) -> Rewrite:
    """x * sigmoid(x), or x / (1 + exp(-x))"""
    for x, gate in either_way(op, Mul):
        if isinstance(gate, Sigmoid) and gate.x is x:
            return Activate(x, "silu")
    match op:
        case Div(x, Add(Exp(Neg(same)), one)) if x is same and g.number(one) == 1:
            return Activate(x, "silu")
    return None


@rule(ClassId.ACTIVATION, stage="prepare", on=Mul | Div)
def spelled_gelu(op: Op, g: RuleGraph) -> Rewrite:
    """x * (1 + erf(x / sqrt(2))) / 2, or its tanh form, in any order of the factors"""

    def equals(value: Value, wanted: Polynomial, x: Value, gate: Value) -> bool:
        found = _expanded(value, x, gate, g, DEEPEST) or {}
        return found.keys() == wanted.keys() and all(close(found[n], wanted[n], x.type.dtype) for n in wanted)

    for gate in _terms(op, 4):
        if isinstance(gate, Erf | Tanh) and gate not in g.shared:
            kind, argument = _GELUS[type(gate)]
            for x in _terms(gate.x, 3):
                if equals(gate.x, argument, x, gate) and equals(op, _GATED, x, gate):
                    return Activate(x, kind)
    return None


def _terms(x: Value, depth: int) -> Iterator[Value]:
    """What it is a sum or a product of, to this depth."""
    if depth and isinstance(x, Add | Mul | Div):
        for operand in x.operands:
            yield operand
            yield from _terms(operand, depth - 1)


def _expanded(value: Value, x: Value, gate: Value, g: RuleGraph, depth: int) -> Polynomial | None:
    """Coefficients are positive, so no term cancels and takes an infinity with it."""
    if value is x or value is gate:
        return {(int(value is x), int(value is gate)): 1}
    if (number := g.number(value)) is not None:
        return {(0, 0): number} if number > 0 else None
    if not depth or not isinstance(value, Add | Mul | Div):
        return None
    a, b = (_expanded(operand, x, gate, g, depth - 1) for operand in value.operands)
    if not a or not b:
        return None
    if isinstance(value, Add):
        return {n: a.get(n, 0) + b.get(n, 0) for n in {*a, *b}}
    if isinstance(value, Div):
        return {n: c / b[0, 0] for n, c in a.items()} if b.keys() == {(0, 0)} and b[0, 0] else None
    total: dict[tuple[int, int], float] = {}
    for (i, j), (k, m) in product(a, b):
        total[i + k, j + m] = total.get((i + k, j + m), 0) + a[i, j] * b[k, m]
    return total
