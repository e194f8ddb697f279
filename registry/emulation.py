"""An op as a chip would compute it, going by its contract alone."""

from collections.abc import Sequence

from numerics.contract import Contract
from numerics.dtypes import Array, DType
from registry.meaning import meaning
from registry.ops import Op


def emulate(op: Op, operands: Sequence[Array], rows: int, contract: Contract) -> tuple[Array, ...]:
    """The op's results, floats as float64, rounded where the contract says that the chip rounds."""
    result = contract.arithmetic(op.cls).result
    results = meaning(op, operands, rows)
    if result is DType.F64:
        return results
    return tuple(
        type.dtype.round(result.round(values)) if type.dtype.is_float and type.quant is None else values
        for type, values in zip(op.types, results, strict=True)
    )
