"""Errors carried through a choice of experts, and through a product by them."""

from dataclasses import replace

import numpy as np

from numerics.bounds import Ball
from numerics.dtypes import Array
from numerics.rounding import Rounding
from registry import ops
from registry.analysis.reference import descending, routes
from registry.bounds.products import product
from registry.ir.node import Constant, Input, Value


def top_k(value: Array, x: Ball) -> Ball:
    """A place in the order may go to any index if the value there is within rounding of another."""
    keys, order = descending(x.value)
    keys, reach = (np.take_along_axis(np.broadcast_to(a, keys.shape), order, -1) for a in (keys, x.reach))
    least_before = np.minimum.accumulate(keys - reach, -1)[..., :-1]
    most_after = np.maximum.accumulate((keys + reach)[..., ::-1], -1)[..., -2::-1]
    close = ~(least_before > most_after) & reach.any(-1, keepdims=True)
    unsure = np.zeros(keys.shape, bool)
    unsure[..., 1:] |= close
    unsure[..., :-1] |= close
    return Ball(value).freed(unsure[..., : value.shape[-1]])


def expert_product(op: ops.ExpertLinear, value: Array, x: Ball, weights: Ball, chosen: Array, to: Rounding) -> Ball:
    """Each expert's rows have the bound of an ordinary product."""
    radius, overflows = np.zeros(value.shape), np.zeros(value.shape, bool)
    for expert, read, written in routes(chosen, x.value.ndim):
        rows = _some(x, read)
        alone = ops.Linear(Input("x", replace(op.x.type, shape=rows.value.shape)), _matrix(op.weights, expert))
        ball = product(alone, value[written], rows, _some(weights, expert), to)
        radius[written], overflows[written] = ball.radius, ball.overflows
    return Ball(value, radius, overflows, to.dtype)


def _some(x: Ball, at: int | tuple[Array, ...]) -> Ball:
    radius, overflows = (np.broadcast_to(field, x.value.shape)[at] for field in (x.radius, x.overflows))
    return Ball(x.value[at], radius, overflows, x.held)


def _matrix(weights: Value, expert: int) -> Value:
    if isinstance(weights, Constant):
        return Constant(weights.tensor.at(expert), weights.quant)
    return Input("weight", replace(weights.type, shape=weights.type.shape[1:]))
