"""The second device of a chip that has static formats and was given no fallback."""

from collections.abc import Sequence

import numpy as np

from numerics import Array, Contract, FixedPoint, Kept, QuantFormat
from registry.analysis.emulation import emulate
from registry.ir import ClassId, Launch, Rows, Site, TensorGraph
from registry.ops import Affine, Cast, DequantizeLinear, Move, Op, QuantizeLinear
from shims.protocol import ChipRule, Fits, Link, Native, Position, Refuse, Support
from shims.runtime.launches import PythonLaunch
from shims.runtime.link import HostLink

HOST_CONTRACT = Contract(name="Host", cache=Kept.EXACT, state=Kept.EXACT, fixed_point=FixedPoint())
ONLY_EDGES = Refuse("it only quantizes and dequantizes, so name a fallback")


class Host:
    """What a driver does around an integer chip, in NumPy: it quantizes the inputs and dequantizes the outputs."""

    def name(self) -> str:
        return "host"

    def supports(self, cls: ClassId) -> Support:
        return Native() if cls in (ClassId.AFFINE, ClassId.ELEMENTWISE, ClassId.MOVE) else ONLY_EDGES

    def fits(self, op: Op, g: TensorGraph) -> Fits | Refuse:
        """It also changes the order and the width of the floats that it converts."""
        rearranges = isinstance(op, Move | Cast) and all(x.type.dtype.is_float for x in (op, *op.operands))
        return Fits() if isinstance(op, Affine) or rearranges else ONLY_EDGES

    def activation(self, consumer: Op, operand: int, g: TensorGraph) -> QuantFormat | None:
        return None

    def rules(self) -> Sequence[tuple[Position, ChipRule]]:
        return ()

    def numerics(self) -> Contract | None:
        return HOST_CONTRACT

    def link(self) -> Link:
        return _Driver()


class _Driver(HostLink):
    def lowers(self, cls: ClassId) -> bool:
        return True

    def lower(self, op: Op, at: Site) -> Sequence[Launch]:
        match op:
            case QuantizeLinear(by_tensor=True) if op.dtype.is_integer and op.dtype.itemsize < 4:
                return [PythonLaunch(quantize, (op.limits, *at.results, *at.operands))]
            case DequantizeLinear(by_tensor=True):
                return [PythonLaunch(dequantize, (*at.results, *at.operands))]
        return [PythonLaunch(convert, (op, Rows(1, 1), *at.results, *at.operands))]


def quantize(limits: tuple[int, int], out: Array, x: Array, scale: Array, zero: Array | int = 0) -> None:
    if np.isnan(x).any():
        raise ValueError("it holds a NaN, which no integer code stands for")
    with np.errstate(over="ignore"):
        out[...] = (np.rint(x / scale) + zero).clip(*limits)


def dequantize(out: Array, codes: Array, scale: Array, zero: Array | int = 0) -> None:
    out[...] = (codes.astype(out.dtype) - np.asarray(zero, out.dtype)) * scale


def convert(op: Op, rows: int, out: Array, *operands: Array) -> None:
    (out[...],) = emulate(op, operands, rows, HOST_CONTRACT)
