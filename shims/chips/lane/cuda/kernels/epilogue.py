"""What the kernels for packed weights share: which outputs a block takes, and what becomes of their sums."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from numerics import WeightFormat
from registry.ops.activations import Activation
from shims.chips.lane.cuda.kernels.formulas import activation
from shims.chips.lane.cuda.kernels.words import put
from shims.chips.lane.cuda.simt import Ptr, Val, when, where

Matrix: TypeAlias = tuple[Ptr, Ptr, Ptr, Val]
"""Weights [n, k], a bias or the null pointer, the result [rows, n], and n."""


class Scheme(NamedTuple):
    """All that is compiled into a matmul."""

    format: WeightFormat
    reads: int
    """The words of x, or 0 for f32."""
    writes: int = 0
    gate: Activation | None = None


@dataclass(frozen=True)
class Share:
    """Some outputs of one matrix, from `first` on. Merged matrices lie one after another along the grid."""

    weights: Ptr
    bias: Ptr
    out: Ptr
    n: Val
    first: Val
    residual: Ptr
    scheme: Scheme

    @staticmethod
    def of(matrices: Sequence[Matrix], residual: Ptr, scheme: Scheme, number: Val, span: int) -> "Share":
        weights, bias, out, n = matrices[0]
        for *following, its_n in matrices[1:]:
            shares = (n + (span - 1)) // span
            later = number >= shares
            weights, bias, out = (
                own.unless(later, other) for own, other in zip((weights, bias, out), following, strict=True)
            )
            number, n = where(later, number - shares, number), where(later, its_n, n)
        return Share(weights, bias, out, n, number * span, residual, scheme)

    def finish(self, row: Val, at: Val, sums: Sequence[Ptr]) -> None:
        """Write output `first + at`, from its sum and then that of any gate. A warp's lanes take 32 in a row."""
        column = self.first + at
        with when(column < self.n):
            result = sums[0][at]
            if self.scheme.gate:
                result = activation(self.scheme.gate)(sums[1][at]) * result
            else:
                result += self.bias.get(column, self.bias.present)
                result += self.residual.row(row, self.n).get(column, self.residual.present)
            put(self.out, row, column, self.n, result, self.scheme.writes)
