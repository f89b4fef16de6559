"""Calibrating a layer of experts, with one expert in memory at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from nibtile.checkpoint.pieces import Matrix
from nibtile.fp4.tiers.torch.activation import activate
from nibtile.hf.calibration.fitting import Statistics
from nibtile.hf.calibration.rounding import Pair, Rounder
from nibtile.hf.fp4.experts import Experts
from nibtile.runtime.integers import ceil_div

_ROWS = 2**12  # at a time
_LEAST_HELD_OUT = 256
_BORROWED = 0.25  # what a token that chose other experts counts, of a typical weight


class Routed(NamedTuple):
    """The arguments of a layer of experts, for all tokens."""

    x: Tensor
    ids: Tensor
    weights: Tensor

    def tokens_of(self, expert: int) -> tuple[Tensor, Tensor]:
        """Those that chose it, and their weights."""
        tokens, places = (self.ids == expert).nonzero().unbind(1)
        return tokens, self.weights[tokens, places]


class _Sample(NamedTuple):
    tokens: Tensor
    weights: Tensor  # a column
    is_held_out: bool


class ExpertsRun:
    """Each stream has its own routing. An expert is fitted to the tokens that the quantised model gives it."""

    def __init__(self, experts: Experts, streams: Sequence[Routed], is_held_out: Tensor, rounder: Rounder) -> None:
        self._experts, self._streams, self._rounder = experts, streams, rounder
        self._parts = [(is_held_out == each).nonzero()[:, 0] for each in (False, True)]
        self._is_held_out, self._typical = is_held_out, streams[1].weights.float().abs().mean()
        self._largest = streams[1].x.new_zeros(())  # of all experts' inputs to their down projections

    def results(self, matrices: Sequence[Matrix]) -> list[Tensor]:
        """For each stream. `matrices` has one expert's after another."""
        count, out = len(self._experts.slots), [torch.zeros_like(each.x) for each in self._streams]
        for expert in range(self._experts.number):
            *ups, down = matrices[expert * count : (expert + 1) * count]
            self._add_expert(expert, ups, down, out)
        # Any token may choose any expert, so an input scale must hold for the whole layer.
        self._rounder.note_inputs(matrices, self._streams[1].x)
        self._rounder.note_inputs(matrices[count - 1 :: count], self._largest, replaces=True)
        return out

    def _add_expert(self, expert: int, ups: Sequence[Matrix], down: Matrix, out: Sequence[Tensor]) -> None:
        samples, weighs_inputs = self._samples(expert), self._experts.weigh_inputs

        def inputs(stream: int, tokens: Tensor, weights: Tensor) -> Tensor:
            x = self._streams[stream].x[tokens]
            return x * weights.to(x.dtype) if weighs_inputs else x

        def hidden(stream: int, tokens: Tensor, weights: Tensor) -> Tensor:
            x = inputs(stream, tokens, weights)
            both = torch.cat([linear(x, pair[stream], bias) for pair, bias in first], 1)
            return activate(both, self._experts.activation)

        first = self._rounded(ups, samples, inputs)
        ((second, bias),) = self._rounded([down], samples, hidden)
        for stream, routed in enumerate(self._streams):
            chosen, weights = routed.tokens_of(expert)
            for tokens, weight in zip(chosen.split(_ROWS), weights[:, None].split(_ROWS), strict=True):
                result = linear(middle := hidden(stream, tokens, weight), second[stream], bias)
                out[stream].index_add_(0, tokens, result if weighs_inputs else result * weight.to(result.dtype))
                if middle.numel():
                    self._largest = self._largest.maximum(middle.abs().max())

    def _rounded(
        self, matrices: Sequence[Matrix], samples: Sequence[_Sample], inputs: Callable[[int, Tensor, Tensor], Tensor]
    ) -> list[tuple[Pair, Tensor | None]]:
        """With their biases."""
        statistics, like = None, self._streams[0].x
        if self._rounder.is_pending(matrices[0]):
            statistics = Statistics(matrices[0].values.shape[1], like.device)
            for tokens, weights, is_held_out in samples:  # an error counts as much as its token's weight
                factor = 1 if self._experts.weigh_inputs else (weights / self._typical).to(like.dtype)
                statistics.add(inputs(0, tokens, weights) * factor, inputs(1, tokens, weights) * factor, is_held_out)
        biases = (None if each.bias is None else each.bias.dense(like.dtype).to(like) for each in matrices)
        return list(zip(self._rounder.pairs(matrices, statistics), biases, strict=True))

    def _samples(self, expert: int) -> list[_Sample]:
        """Too few tokens are made up with others, evenly spaced. Those share the input's strong channels."""
        chosen, weights = self._streams[1].tokens_of(expert)
        samples, wanted = [], (2 * max(self._experts.slots[0].shape), _LEAST_HELD_OUT)
        for is_held_out, part, least in zip((False, True), self._parts, wanted, strict=True):
            own = self._is_held_out[chosen] == is_held_out
            tokens, counts = chosen[own], weights[own].float()
            if (lacking := least - len(tokens)) > 0:
                others = part[:: ceil_div(len(part), lacking)]
                tokens = torch.cat([tokens, others])
                counts = torch.cat([counts, (_BORROWED * self._typical).expand(len(others))])
            pieces = zip(tokens.split(_ROWS), counts[:, None].split(_ROWS), strict=True)
            samples += [_Sample(*each, is_held_out) for each in pieces]
        return samples
