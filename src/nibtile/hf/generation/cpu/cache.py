"""A `DynamicCache` at fixed addresses. Its tensors become views of buffers with room to append, so it stays usable."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionLayer

from nibtile.hf.generation.cpu.eligible import require
from nibtile.runtime.checks import FLOATS
from nibtile.runtime.integers import round_up

_SPARE_TOKENS = 256  # or a quarter of those in use, if that is more


def length_of(cache: Any, batch: int, mask: Any) -> int:
    """Checks that the step can take the cache as it is now."""
    require(type(cache) is DynamicCache and not cache.offloading, "its cache is no plain DynamicCache")
    sizes = set()
    for layer in cache.layers:
        if type(layer) is DynamicLayer:
            require(layer.keys is not None and layer.keys.ndim == 4, "its cache is empty")
            sizes.add(layer.keys.shape[::2])
        else:
            require(
                type(layer) is LinearAttentionLayer and not layer.record_past, "its cache has another kind of layer"
            )
            require(layer.has_previous_state[0], "its cache is empty")
    require(len(sizes) == 1 and min(sizes)[0] == batch, "its cache's layers differ in size")
    length = min(sizes)[1]
    is_padding = mask is None or (isinstance(mask, Tensor) and mask.shape == (batch, length + 1) and mask[:, -1].all())
    require(is_padding, "its mask is more than padding")
    return length


class HeldCache:
    """
    Attributes:
        buffers: each layer's keys and values `[B, heads, capacity, D]`, or its convolution's and its rule's states.
        slots: int32 `[B, capacity]`: each key's number among all of them, or -1 if it is hidden.
        lengths: int32 `[B]`, with the new token.
    """

    def __init__(self, cache: Any, batch: int, length: int) -> None:
        self._cache, self.capacity = cache, round_up(length + max(_SPARE_TOKENS, length // 4), 64)
        self._grows = [type(layer) is DynamicLayer for layer in cache.layers]
        self.buffers = [
            [self._room_for(each, grows) for each in _tensors_of(layer)]
            for layer, grows in zip(cache.layers, self._grows, strict=True)
        ]
        self._views: list[tuple[Tensor | None, ...]] = [(None, None)] * len(self.buffers)
        self._numbers = torch.arange(batch * self.capacity, dtype=torch.int32, device="cpu").view(batch, -1)
        self.slots, self.lengths = self._numbers.clone(), self._numbers.new_zeros(batch)

    def _room_for(self, tensor: Tensor, grows: bool) -> Tensor:
        require(tensor.is_cpu and tensor.dtype in FLOATS, "its cache holds another kind of tensor")
        return tensor.new_zeros((*tensor.shape[:2], self.capacity, tensor.shape[3]) if grows else tensor.shape)

    def take_in(self, length: int, mask: Tensor | None) -> None:
        """Copies what is not yet in the buffers: all after the prompt, a draft or a beam's reordering."""
        for layer, grows, buffers, views in zip(
            self._cache.layers, self._grows, self.buffers, self._views, strict=True
        ):
            for tensor, buffer, view in zip(_tensors_of(layer), buffers, views, strict=True):
                if tensor is not view:
                    (buffer[:, :, :length] if grows else buffer).copy_(tensor)
        self.lengths.fill_(length + 1)
        seen = self._numbers[:, : length + 1]
        self.slots[:, : length + 1] = seen if mask is None else seen.where(mask.bool(), -1)

    def hand_back(self, length: int) -> None:
        for index, (layer, (first, second)) in enumerate(zip(self._cache.layers, self.buffers, strict=True)):
            if self._grows[index]:
                self._views[index] = layer.keys, layer.values = first.narrow(2, 0, length), second.narrow(2, 0, length)
                continue
            self._views[index] = layer.conv_states[0], layer.recurrent_states[0] = first, second
            if hasattr(layer, "cumulative_length_linear"):  # transformers 5.17 does not count
                layer.cumulative_length_linear.add_(1)


def _tensors_of(layer: Any) -> tuple[Tensor, Tensor]:
    return (
        (layer.keys, layer.values) if type(layer) is DynamicLayer else (layer.conv_states[0], layer.recurrent_states[0])
    )
