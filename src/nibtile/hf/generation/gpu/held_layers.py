"""The cache layers that a captured forward sees: views of a step's buffers, which count on the GPU."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticLayer

from nibtile.hf.layers.pooling import write_states
from nibtile.runtime.integers import ceil_div


class HeldKeys(StaticLayer):
    """All layers share one length. A layer with a window has it in its mask. `extras` are as in `Buffers`."""

    def __init__(
        self, keys: Tensor, values: Tensor, extras: dict[tuple[str, int], Tensor], length: Tensor, span: int
    ) -> None:
        super().__init__(span)
        self.keys, self.values = keys[:, :, :span], values[:, :, :span]
        self.cumulative_length, self.is_initialized, self.max_compression_len = length, True, span
        self.compression_tails = {name: each for (name, tokens), each in extras.items() if not tokens}
        self._extras = extras

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        place = self.cumulative_length[None]
        return self.keys.index_copy_(2, place, keys), self.values.index_copy_(2, place, values)

    def update_indexer(self, keys: Tensor) -> Tensor:
        return self._extras["indexer_keys", 1].index_copy_(1, self.cumulative_length[None], keys)

    def update_compressed_states(
        self, states: Tensor, counts: Tensor, tokens: int, size: int, name: str, tail: Tensor | None, pools: object
    ) -> Tensor:
        if tail is not None:
            self.compression_tails[name].copy_(tail)
        kept = self._extras[name, size][:, : ceil_div(self.max_cache_len, size)]
        return write_states(kept, states, counts[:, -tokens - 1 :], size)


class HeldRing(HeldKeys):
    """DeepSeek-V4's window, whose keys are its values. They come out in order, and the first may precede position 0."""

    def __init__(self, keys: Tensor, values: Tensor, *others: Any) -> None:
        super().__init__(keys, values, *others)
        self.keys, self.values = keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        return self.keys.shape[2], self.cumulative_length + 1 - self.keys.shape[2]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        size = self.keys.shape[2]
        places = (self.cumulative_length + torch.arange(1, size + 1, device=keys.device)) % size
        self.values.index_copy_(2, places[-1:], values)
        in_order = self.keys.index_copy_(2, places[-1:], keys).index_select(2, places)
        return in_order, in_order
