"""Calibrating a layer of experts, with one expert in memory at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from nibtile.checkpoint.pieces import Matrix
from nibtile.fp4.tiers.torch.activation import activate
from nibtile.hf.calibration.fitting import Statistics
from nibtile.hf.calibration.rounding import Rounder
from nibtile.hf.fp4.experts import Experts
from nibtile.runtime.integers import ceil_div

_ROWS = 2**12  # at a time
_LEAST_HELD_OUT = 256
_BORROWED = 0.25  # what a token that chose other experts counts, of a typical weight
_Layer = tuple[Tensor, Tensor | None]  # a dense weight, and its bias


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
            self._add_expert(expert, matrices[expert * count : (expert + 1) * count], out)
        # Any token may choose any expert, so an input scale must hold for the whole layer.
        self._rounder.note_inputs(matrices, self._streams[1].x)
        self._rounder.note_inputs(matrices[count - 1 :: count], self._largest, replaces=True)
        return out

    def _add_expert(self, expert: int, matrices: Sequence[Matrix], out: Sequence[Tensor]) -> None:
        for stream, layers in enumerate(self._calibrated(matrices, self._samples(expert))):
            chosen, weights = self._streams[stream].tokens_of(expert)
            for tokens, weight in zip(chosen.split(_ROWS), weights[:, None].split(_ROWS), strict=True):
                hidden = self._hidden(layers[:-1], stream, tokens, weight)
                out[stream].index_add_(0, tokens, self._result(layers[-1], hidden, weight))
                if hidden.numel():
                    self._largest = self._largest.maximum(hidden.abs().max())

    def _inputs(self, stream: int, tokens: Tensor, weights: Tensor) -> Tensor:
        x = self._streams[stream].x[tokens]
        return x * weights.to(x.dtype) if self._experts.weigh_inputs else x

    def _hidden(self, ups: Sequence[_Layer], stream: int, tokens: Tensor, weights: Tensor) -> Tensor:
        x = self._inputs(stream, tokens, weights)
        return activate(torch.cat([linear(x, *each) for each in ups], 1), self._experts.activation)

    def _result(self, down: _Layer, hidden: Tensor, weights: Tensor) -> Tensor:
        result = linear(hidden, *down)
        return result if self._experts.weigh_inputs else result * weights.to(result.dtype)

    def _calibrated(self, matrices: Sequence[Matrix], samples: Sequence[_Sample]) -> list[list[_Layer]]:
        """One expert, for each stream.

        Its uncalibrated matrices' errors may happen to cancel. So it must also win as a whole, or they all stay.
        """
        ups = self._drafted(matrices[:-1], samples, self._inputs)
        down = self._drafted(matrices[-1:], samples, lambda stream, *rest: self._hidden(ups[stream], stream, *rest))
        exact, fitted = (first + second for first, second in zip(ups, down, strict=True))
        plain = [(self._rounder.uncalibrated(each), bias) for each, (_, bias) in zip(matrices, exact, strict=True)]
        excess = 0.0
        for tokens, weights, _ in (each for each in samples if each.is_held_out):
            wanted, ours, theirs = (
                self._result(each[-1], self._hidden(each[:-1], 0, tokens, weights), weights).float()
                for each in (exact, fitted, plain)
            )
            excess += ((ours - wanted).square() - (theirs - wanted).square()).sum().item()
        self._rounder.commit(reverts=excess > 0)
        return [exact, plain if excess > 0 else fitted]

    def _drafted(
        self, matrices: Sequence[Matrix], samples: Sequence[_Sample], inputs: Callable[[int, Tensor, Tensor], Tensor]
    ) -> list[list[_Layer]]:
        """Matrices that share an input, for each stream."""
        statistics, like = None, self._streams[0].x
        if self._rounder.is_pending(matrices[0]):
            statistics = Statistics(matrices[0].values.shape[1], like.device)
            for tokens, weights, is_held_out in samples:  # an error counts as much as its token's weight
                factor = 1 if self._experts.weigh_inputs else (weights / self._typical).to(like.dtype)
                statistics.add(inputs(0, tokens, weights) * factor, inputs(1, tokens, weights) * factor, is_held_out)
        biases = [None if each.bias is None else each.bias.dense(like.dtype).to(like) for each in matrices]
        streams = zip(*self._rounder.draft(matrices, statistics), strict=True)
        return [list(zip(each, biases, strict=True)) for each in streams]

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
