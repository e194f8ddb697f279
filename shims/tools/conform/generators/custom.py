"""Custom ops, each on the arguments that its `sample` describes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from numerics import DType, ShimsError
from registry.ir import GraphError, Node, TensorType
from shims.custom import CustomOp
from shims.custom.schema import REQUIRED, Parameter
from shims.importing import blamed
from shims.tools.conform.draw import CaseGenerator, Draw, Situation, cases, depth

SCALARS: Mapping[str, object] = {"int": 2, "float": 0.75, "bool": True}
"""For a parameter that has no default, and that the sample leaves out."""

PROBE = CustomOp("conform::muladd(Tensor a, Tensor b, float c) -> Tensor", parts=lambda a, b, c: a * b + c)
"""A chip must decompose or refuse an op that it does not know, so there is always one to ask about."""
PROBE.kernel(dtypes="f32")(lambda a, b, c: a * b + c)


def customs(chosen: Iterable[CustomOp]) -> Iterator[CaseGenerator]:
    """In each type that a kernel names."""
    for op in chosen:
        named = op.dtypes or (DType.F32,)
        for dtype in named:
            yield cases(depth(dtype is DType.F32 or len(named) == 1), _case, op, dtype)


def _case(d: Draw, op: CustomOp, dtype: DType) -> Node:
    """Where the op does not take the sizes that were drawn, such as none or a range of rows, it gets usual ones."""
    with suppress(GraphError):
        return _drawn(d, op, dtype)
    d.known.clear()
    d.rows = d.count = max(d.count, 1)
    d.situation = Situation(d.situation.name, (d.count,), terms=(32,), values=d.situation.values)
    try:
        return _drawn(d, op, dtype)
    except GraphError as error:
        raise ShimsError(f"cannot make a case of {op.name}: {error}. Say what it takes, with sample=") from None


def _drawn(d: Draw, op: CustomOp, dtype: DType) -> Node:
    rows, width = d.rows, d.terms()
    try:
        with blamed(f"the sample of {op.name}"):
            given = dict(op.sample(rows, width)) if op.sample else {}
    except ShimsError as error:
        raise GraphError(str(error)) from None

    def argument(parameter: Parameter) -> object:
        if not parameter.is_tensor:
            default = SCALARS.get(parameter.kind) if parameter.default is REQUIRED else parameter.default
            return given.get(parameter.name, default)
        match given.get(parameter.name, (rows, width)):
            case TensorType(shape, own):
                return d.input(shape, DType.of(own))
            case np.ndarray() as array:
                return d.holding(TensorType(array.shape, DType.of(array.dtype)), array)
            case [*shape]:
                return d.input(shape, dtype)
            case other:
                return other

    return op.build(op.schema.bind((), given | {each.name: argument(each) for each in op.schema.parameters}))
