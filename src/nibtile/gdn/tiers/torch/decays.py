"""The decays within chunks, for a gate `[..., tokens, 1]` or `[..., tokens, K]`. G is its running sum.

Both kinds give the causal products sum_d x_id k_jd e^(G_id - G_jd), for x = q and x = k, and their gradients.
"""

import torch
from torch import Tensor

from nibtile.gdn.params import GATE_GRID, LEAST_GATE

_FAINTEST = -60.0  # A smaller decay counts as 0, since its products would be subnormal, which a CPU is slow at.
_FAINTEST_FACTOR = -35.0  # of two that meet in a product


def _exp(logs: Tensor, faintest: float = _FAINTEST) -> Tensor:
    return logs.clamp(min=faintest).exp_().masked_fill_(logs < faintest, 0)


class HeadDecays:
    def __init__(self, gate: Tensor) -> None:
        coarse = (gate * GATE_GRID).round_() / GATE_GRID
        coarse, fine = coarse.cumsum(-2), (gate - coarse).cumsum(-2)
        self._between = _exp((coarse - coarse.mT).add_(fine).sub_(fine.mT).tril_()).tril_()
        self.from_start, self.to_end = _exp(coarse + fine), self._between[..., -1:, :].mT
        self.is_cleared = gate <= LEAST_GATE

    def products(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return q @ k.mT * self._between, k @ k.mT * self._between

    def product_gradients(self, q: Tensor, k: Tensor, pairs: Tensor, pulls: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of q, of the rows' k and of the columns' k, from the products' own gradients below the diagonal."""
        pairs, pulls = pairs * self._between, pulls * self._between
        return pairs @ k, pulls @ k, pairs.mT @ q + pulls.mT @ k

    def flushed(self, inverse: Tensor) -> Tensor:
        return inverse.masked_fill_(self._between == 0, 0)

    def for_each_gate(self, by_channel: Tensor) -> Tensor:
        return by_channel.sum(-1, keepdim=True)


def _halves(rows: Tensor, half: int) -> tuple[Tensor, Tensor]:
    """Views of the earlier and the later `half` tokens of each block."""
    earlier, later = rows.unflatten(-2, (-1, 2, half)).unbind(-3)
    return earlier, later


def _corners(matrix: Tensor, half: int) -> Tensor:
    """A view of each block's later rows and earlier columns."""
    blocks = matrix.unflatten(-1, (-1, 2, half)).unflatten(-4, (-1, 2, half))
    return blocks[..., 1, :, :, 0, :].diagonal(0, -4, -2).movedim(-1, -3)


class ChannelDecays:
    """By the levels of `gdn.common.channels`."""

    def __init__(self, gate: Tensor) -> None:
        before, after, self._levels = gate.clone(), torch.zeros_like(gate), {}
        for half in (1 << level for level in range(gate.shape[-2].bit_length() - 1)):
            (earlier, later), rest = _halves(before, half), _halves(after, half)[0]
            self._levels[half] = _exp(later, _FAINTEST_FACTOR), _exp(rest, _FAINTEST_FACTOR)
            rest += later[..., -1:, :]
            later += earlier[..., -1:, :].clone()
        self.from_start, self.to_end, self.is_cleared = _exp(before), _exp(after), gate <= LEAST_GATE

    def _operands(self, q: Tensor, k: Tensor, half: int) -> tuple[Tensor, Tensor, Tensor]:
        """The rows' q and k, and the columns' k."""
        (since, until), (earlier, later) = self._levels[half], _halves(k, half)
        return _halves(q, half)[1] * since, later * since, earlier * until

    def products(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        scores = torch.diag_embed((q * k).sum(-1).expand(self.to_end.shape[:-1]))
        overlaps = torch.zeros_like(scores)
        for half in self._levels:
            queries, keys, columns = self._operands(q, k, half)
            _corners(scores, half).copy_(queries @ columns.mT)
            _corners(overlaps, half).copy_(keys @ columns.mT)
        return scores, overlaps

    def product_gradients(self, q: Tensor, k: Tensor, pairs: Tensor, pulls: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        d_q, d_rows, d_columns = (torch.zeros_like(self.to_end) for _ in range(3))
        for half, (since, until) in self._levels.items():
            queries, keys, columns = self._operands(q, k, half)
            paired, pulled = _corners(pairs, half), _corners(pulls, half)
            _halves(d_q, half)[1].addcmul_(paired @ columns, since)
            _halves(d_rows, half)[1].addcmul_(pulled @ columns, since)
            _halves(d_columns, half)[0].addcmul_(paired.mT @ queries + pulled.mT @ keys, until)
        return d_q, d_rows, d_columns

    def flushed(self, inverse: Tensor) -> Tensor:
        return inverse.masked_fill_(inverse.abs() < 1e-30, 0)

    def for_each_gate(self, by_channel: Tensor) -> Tensor:
        return by_channel
