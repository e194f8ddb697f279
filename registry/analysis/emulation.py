"""An op as a chip would compute it, going by its contract alone.

Operands are rounded as they are read, every step to the accumulator, and results as they are written.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from numerics import EXACT, Array, Contract, DType, Rounding
from registry.ir import Constant, Value
from registry.ir.op import constant_values, each
from registry.ir.unit import Unit, exact
from registry.ops import Op


def unit_for(op: Op, contract: Contract, rows: int) -> Unit:
    return Unit(contract.arithmetic(op.cls), contract.attention if op.tiled else None, rows)


def emulate(op: Op, operands: Sequence[Array], rows: int, contract: Contract) -> tuple[Array, ...]:
    """The op's results, floats as float64, rounded where the contract says that the chip rounds."""
    if contract == EXACT:
        return op.evaluate(operands, rows)
    unit = unit_for(op, contract, rows)
    return _run(op, unit, [_read(op, unit, number, np.asarray(array)) for number, array in enumerate(operands)])


class Emulator:
    """`emulate` for the ops of a plan: each constant is decoded and rounded once, and kept only in that form."""

    def __init__(self, contract: Contract) -> None:
        self._contract, self._exact = contract, contract == EXACT
        self._constants: dict[Hashable, Array] = {}

    def __call__(self, op: Op, value: Callable[[Value], Array], rows: int) -> tuple[Array, ...]:
        """`value` gives the operands that are not constants."""
        unit = unit_for(op, self._contract, rows)
        operands = []
        for number, x in enumerate(op.operands):
            if not isinstance(x, Constant):
                operands.append(_read(op, unit, number, value(x)))
                continue
            key = x.tensor, x.type, _reading(op, unit, number)
            if key not in self._constants:
                self._constants[key] = _read(op, unit, number, constant_values(x))
            operands.append(self._constants[key])
        return op.evaluate(operands, rows) if self._exact else _run(op, unit, operands)


def _reading(op: Op, unit: Unit, number: int) -> Rounding | None:
    """How an operand is rounded. Quantized ones are only multiplied out; what is overwritten is not read."""
    type = op.operands[number].type
    if not type.dtype.is_float or number in op.overwrites().values():
        return None
    if type.quant is None:
        rounding = unit.to(unit.arithmetic.operands)
        return None if rounding.keeps(type.dtype) else rounding
    return None if DType.F64 in (unit.arithmetic.accumulator, type.dtype) else Rounding(DType.F32)


def _read(op: Op, unit: Unit, number: int, values: Array) -> Array:
    rounding = _reading(op, unit, number)
    return values if rounding is None else rounding(values)


def _run(op: Op, unit: Unit, operands: Sequence[Array]) -> tuple[Array, ...]:
    with np.errstate(all="ignore"):
        results = each(op.emulate(unit, operands))
    return tuple(
        exact(values if number in op.overwrites() else unit.write(values, type), type.dtype)
        for number, (values, type) in enumerate(zip(results, op.types, strict=True))
    )
