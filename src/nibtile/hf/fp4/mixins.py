"""For the models whose code expects more of a layer than its result."""

import math
from typing import Any

import torch
from torch import Tensor

from nibtile.fp8 import api as fp8
from nibtile.hf.fp4.experts import StandIn
from nibtile.hf.layers.overrides import Mixin
from nibtile.nn import FP4Experts
from nibtile.nn.fp8 import FP8Experts, FP8Linear


class Dequantizing(Mixin):
    """A linear layer whose weight is read. Each reading makes a dense copy, and the layer itself needs none."""

    @property
    def weight(self: Any) -> Tensor:
        return self.dequantize(self._like.dtype)


class _Facts:
    def __init__(self, shape: torch.Size, like: Tensor) -> None:
        self.shape, self.dtype, self.device = shape, like.dtype, like.device


class Typed(Mixin):
    """A linear layer whose input is cast to its weight's dtype."""

    @property
    def weight(self: Any) -> _Facts:
        return _Facts(self._packed("weight").shape, self._like)


class BlockDiagonal(Dequantizing):
    """DeepSeek-V4's, where each group of heads has its own rows."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if not isinstance(self, FP8Linear):
            return super().forward(x)  # type: ignore[misc]
        groups = x.shape[-2]
        return fp8.linear(x.flatten(-2), self._packed("weight"), None, groups).unflatten(-1, (groups, -1))


class Llama4Block(Mixin):
    """Its own `forward` gives every token to every expert, and most of them as zeros."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(self.experts, (FP4Experts, FP8Experts, StandIn)):
            return super().forward(hidden_states)  # type: ignore[misc]
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        ids = logits.topk(self.top_k, 1).indices
        return self.shared_expert(x) + self.experts(x, ids, scores.gather(1, ids)), logits


class DbrxBlock(Mixin):
    """Its experts get their ids by token, and so must get their rows."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        rows = hidden_states.reshape(math.prod(hidden_states.shape[:-1]), -1)
        return super().forward(rows).view(hidden_states.shape)  # type: ignore[misc]


BLOCKS: dict[str, type[Mixin]] = {"Llama4TextExperts": Llama4Block, "DbrxExperts": DbrxBlock}  # by their experts
