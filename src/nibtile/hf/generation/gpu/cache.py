"""A `DynamicCache` in an arena, for the steps of one call. It grows with the tokens, one layer at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nibtile.hf.generation.caches import capacity_for, count_tokens, extras_of, is_recurrent, tensors_of, window_of
from nibtile.hf.generation.gpu.arena import Arena


class Start(NamedTuple):
    """What a prompt leaves."""

    cache: Any
    logits: Tensor  # float32 [B, vocabulary]
    positions: Tensor  # [B], of its last tokens
    shown: Tensor  # boolean [B, length]: the keys that are not padding


class Buffers(NamedTuple):
    """All that a step writes, or that changes between steps."""

    tokens: Tensor  # int64 [B]
    positions: Tensor  # int64 [B], of the last tokens that the cache holds
    lengths: Tensor  # int32 [B]
    slots: Tensor  # int32 [B, capacity]: each key's number among all of them, or -1 if it is hidden or to come
    first_keys: Tensor | None  # int32 [B], where only the keys before those are hidden
    counters: Tensor  # int32 [B], zeros
    layers: tuple[tuple[Tensor, Tensor], ...]  # as `caches.tensors_of`, with room. A window's keys are a ring.
    extras: tuple[dict[tuple[str, int], Tensor], ...]  # each layer's `caches.extras_of`, by name and tokens, with room
    logits: Tensor  # float32 [B, vocabulary]


class HeldCache:
    """
    Attributes:
        length: the tokens that the steps launched so far will leave in it.
    """

    def __init__(self, start: Start, arena: Arena, tokens: Tensor, is_fused: bool, has_rings: bool) -> None:
        """A fused step reads only the keys that there are. The other reads under a mask."""
        self._has_rings = has_rings
        self._cache, self._arena, self._is_fused, shown = start.cache, arena, is_fused, start.shown
        batch, self.length = shown.shape
        self._counted = self.length

        def numbers(name: str) -> Tensor:
            return arena.view(name, (batch,), torch.int32)

        first_keys, has_latents = (
            None,
            any(not is_recurrent(each) and each.keys.shape[1] == 1 for each in start.cache.layers),
        )
        if has_latents and (shown[:, 1:] >= shown[:, :-1]).all():
            first_keys = numbers("first keys").copy_(self.length - shown.sum(1))
        self.buffers = Buffers(
            tokens,
            arena.view("positions", (batch,), torch.int64).copy_(start.positions),
            numbers("lengths").fill_(self.length),
            shown,
            first_keys,
            numbers("counters").zero_(),
            (),
            (),
            arena.view("logits", start.logits.shape, torch.float32),
        )
        self._take_in(shown)

    def make_room(self) -> bool:
        """For one more token. Returns whether the buffers have moved."""
        slots = self.buffers.slots
        if self.length < slots.shape[1]:
            return False
        self.hand_back(self.length, copies=False)
        self.buffers = self.buffers._replace(layers=(), extras=())
        self._take_in(slots >= 0)
        return True

    def _take_in(self, shown: Tensor) -> None:
        arena, (batch, length) = self._arena, shown.shape
        if grows := arena.slots // (64 * batch) * 64 <= length:
            arena.slots = batch * capacity_for(length)
        capacity, layers = arena.slots // (64 * batch) * 64, []
        slots = arena.view("slots", (batch, capacity), torch.int32)
        torch.arange(batch * capacity, out=slots.view(-1))
        slots[:, :length].masked_fill_(~shown, -1)
        slots[:, length:] = -1
        for index, layer in enumerate(self._cache.layers):
            pair, window = [], window_of(layer)
            for place, tensor in enumerate(tensors_of(layer)):
                if is_recurrent(layer):
                    pair.append(arena.view((index, place), tensor.shape, tensor.dtype).copy_(tensor))
                    continue
                if grows:
                    arena.release((index, place))
                shape = (
                    *tensor.shape[:2],
                    min(capacity, window) if window and self._has_rings else capacity,
                    tensor.shape[3],
                )
                pair.append(buffer := arena.view((index, place), shape, tensor.dtype))
                if not self._is_fused:
                    buffer.zero_()
                if window is None:
                    buffer[:, :, :length] = tensor
                else:
                    buffer.index_copy_(2, _ring_places(buffer, length, window), tensor)
            layers.append((pair[0], pair[1]))
            if window is None:  # which frees what it had
                _put(layer, layers[-1], length, copies=False)
        extras = [self._take_in_extras(index, capacity, length, grows) for index in range(len(layers))]
        self.buffers = self.buffers._replace(slots=slots, layers=tuple(layers), extras=tuple(extras))

    def _take_in_extras(self, index: int, capacity: int, length: int, grows: bool) -> dict[tuple[str, int], Tensor]:
        buffers = {}
        for extra in extras_of(self._cache.layers[index]):
            tensor, key = extra.holder[extra.name], (index, *extra[1:])
            if grows:
                self._arena.release(key)
            buffer = self._arena.view(key, (len(tensor), extra.rows_for(capacity), tensor.shape[2]), tensor.dtype)
            buffer.zero_()[:, : tensor.shape[1]] = tensor
            buffers[extra.name, extra.tokens], extra.holder[extra.name] = buffer, buffer[:, : extra.rows_for(length)]
        return buffers

    def hand_back(self, length: int, copies: bool) -> None:
        """The cache gets the first `length` tokens. Only keys can be left out, and only one step's."""
        for layer, pair, extras in zip(self._cache.layers, self.buffers.layers, self.buffers.extras, strict=False):
            _put(layer, pair, length, copies)
            for extra in extras_of(layer):
                rows = extras[extra.name, extra.tokens][:, : extra.rows_for(length)]
                extra.holder[extra.name] = rows.clone() if copies else rows
            count_tokens(layer, length - self._counted)
        self._counted = length


def _ring_places(buffer: Tensor, length: int, window: int) -> Tensor:
    """Of the keys that transformers keeps."""
    return torch.arange(max(0, length - window + 1), length, device=buffer.device) % buffer.shape[2]


def _put(layer: Any, pair: tuple[Tensor, Tensor], length: int, copies: bool) -> None:
    if (window := window_of(layer)) is not None:
        layer.keys, layer.values = (each.index_select(2, _ring_places(each, length, window)) for each in pair)
    elif is_recurrent(layer):
        layer.conv_states[0], layer.recurrent_states[0] = (each.clone() if copies else each for each in pair)
    else:
        layer.keys, layer.values = (each[:, :, :length].clone() if copies else each[:, :, :length] for each in pair)
