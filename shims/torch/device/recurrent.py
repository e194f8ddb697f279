"""The cells that `nn.LSTM` and `nn.GRU` expect of any device but the CPU, in ops that autograd can follow.

Each takes the input's and the hidden state's share of its gates. The last result is scratch, which nothing reads.
"""

from collections.abc import Callable

from torch import Tensor
from torch._ops import OpOverload

from shims.torch.device.schemas import aten


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm(
    fed: Tensor, held: Tensor, cell: Tensor, fed_bias: Tensor | None = None, held_bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    admit, keep, candidate, show = (_biased(fed, fed_bias) + _biased(held, held_bias)).chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def gru(
    fed: Tensor, held: Tensor, hidden: Tensor, fed_bias: Tensor | None = None, held_bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    (fed_reset, fed_keep, fed_new), (reset, keep, new) = (
        _biased(*each).chunk(3, 1) for each in ((fed, fed_bias), (held, held_bias))
    )
    candidate = (fed_new + (fed_reset + reset).sigmoid() * new).tanh()
    return candidate + (fed_keep + keep).sigmoid() * (hidden - candidate), hidden.new_empty(0)


CELLS: dict[OpOverload, Callable[..., tuple[Tensor, ...]]] = {
    aten._thnn_fused_lstm_cell.default: lstm,
    aten._thnn_fused_gru_cell.default: gru,
}
