"""The second device of a chip that has static formats and was given no fallback."""

from collections.abc import Sequence

from numerics import Contract, Kept, QuantFormat
from registry.ir import ClassId, TensorGraph
from registry.ops import Affine, Cast, Op
from shims.protocol import ChipRule, Fits, Link, Native, Position, Refuse, Support
from shims.runtime.link import HostLink

ONLY_EDGES = Refuse("it only quantizes and dequantizes. Pass fallback=, or --fallback lane, to run the op in floats")


class Host:
    """What a driver does around an integer chip, in NumPy: it quantizes the inputs and dequantizes the outputs."""

    def name(self) -> str:
        return "host"

    def supports(self, cls: ClassId) -> Support:
        return Native() if cls in (ClassId.AFFINE, ClassId.ELEMENTWISE) else ONLY_EDGES

    def fits(self, op: Op, g: TensorGraph) -> Fits | Refuse:
        widens = isinstance(op, Cast) and op.dtype.is_float and op.x.type.dtype.is_float
        return Fits() if isinstance(op, Affine) or widens else ONLY_EDGES

    def activation(self, consumer: Op, operand: int, g: TensorGraph) -> QuantFormat | None:
        return None

    def rules(self) -> Sequence[tuple[Position, ChipRule]]:
        return ()

    def numerics(self) -> Contract | None:
        return Contract(name="Host", cache=Kept.EXACT, state=Kept.EXACT)

    def link(self) -> Link:
        return HostLink()
