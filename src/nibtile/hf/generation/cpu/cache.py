"""A `DynamicCache` at fixed addresses. Its tensors become views of buffers with room to append, so it stays usable."""

from typing import Any

import torch
from torch import Tensor

from nibtile.hf.generation.caches import capacity_for, count_tokens, is_recurrent, tensors_of, window_of
from nibtile.hf.generation.eligible import require


class HeldCache:
    """
    Attributes:
        buffers: each layer's keys and values `[B, heads, capacity, D]`, or its convolution's and its rule's states.
        slots: int32 `[B, capacity]`: each key's number among all of them, or -1 if it is hidden.
        lengths: int32 `[B]`, with the new token.
    """

    def __init__(self, cache: Any, batch: int, length: int) -> None:
        require(not any(map(window_of, cache.layers)), "it has a sliding window")
        self._cache, self.capacity = cache, capacity_for(length)
        self._grows = [not is_recurrent(layer) for layer in cache.layers]
        self.buffers = [
            [self._room_for(each, grows) for each in tensors_of(layer)]
            for layer, grows in zip(cache.layers, self._grows, strict=True)
        ]
        self._views: list[tuple[Tensor | None, ...]] = [(None, None)] * len(self.buffers)
        self._numbers = torch.arange(batch * self.capacity, dtype=torch.int32, device="cpu").view(batch, -1)
        self.slots, self.lengths = self._numbers.clone(), self._numbers.new_zeros(batch)

    def _room_for(self, tensor: Tensor, grows: bool) -> Tensor:
        return tensor.new_zeros((*tensor.shape[:2], self.capacity, tensor.shape[3]) if grows else tensor.shape)

    def take_in(self, length: int, mask: Tensor | None) -> None:
        """Copies what is not yet in the buffers: all after the prompt, a draft or a beam's reordering."""
        for layer, grows, buffers, views in zip(
            self._cache.layers, self._grows, self.buffers, self._views, strict=True
        ):
            for tensor, buffer, view in zip(tensors_of(layer), buffers, views, strict=True):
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
            count_tokens(layer, 1)
