"""A static cache for steps that are replayed from a CUDA graph, where nothing may be counted on the host."""

from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache
from transformers.cache_utils import LinearAttentionLayer, StaticLayer, StaticSlidingWindowLayer


class _Layer(StaticLayer):
    """All layers share one length, which their owner advances. That saves each a kernel a step."""

    def __init__(self, capacity: int, length: Tensor) -> None:
        super().__init__(capacity)
        self.cumulative_length = length

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        places = torch.arange(keys.shape[2], device=keys.device) + self.cumulative_length
        return self.keys.index_copy_(2, places, keys), self.values.index_copy_(2, places, values)


def static_cache(config: Any, capacity: int, length: Tensor) -> Any:
    """None if the model's layers need another kind. A sliding layer keeps all its keys, and its mask the window."""
    cache = StaticCache(config=config, max_cache_len=capacity)
    for index, layer in enumerate(cache.layers):
        if type(layer) in (StaticLayer, StaticSlidingWindowLayer):
            cache.layers[index] = _Layer(capacity, length)
        elif type(layer) is not LinearAttentionLayer:
            return None
    return cache
