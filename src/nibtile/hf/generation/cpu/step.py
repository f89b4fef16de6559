"""A whole decode step as one graph of the cpu tier's kernels. Only the embedding and the angles are torch's."""

from typing import Any

import torch
from torch import Tensor

from nibtile.hf.generation.caches import check_fit
from nibtile.hf.generation.cpu.cache import HeldCache
from nibtile.hf.generation.cpu.feed_forward import feed_forward
from nibtile.hf.generation.cpu.lowering import Lowering, normalise
from nibtile.hf.generation.cpu.mixers import Context, mix
from nibtile.hf.generation.decoder import Decoder
from nibtile.hf.generation.describing import describe, stack_of
from nibtile.layers.cpu.rows import clear, scale_and_add
from nibtile.runtime.cpu.launch import Graph


class Step:
    """For one cache, until that is full. Building it raises `Unsupported` for a model that it cannot compute."""

    def __init__(self, model: Any, cache: Any, length: int, tokens: Tensor, positions: Tensor) -> None:
        decoder, self._stack = describe(model), stack_of(model)
        self._angles = len(decoder.frequencies)
        check_fit(cache, decoder, len(tokens))
        self._cache = HeldCache(cache, len(tokens), length)
        step = Lowering(len(tokens), is_16_bit=decoder.embedding.itemsize == 2)
        self._hidden, self._logits = (
            step.rows("hidden", decoder.embedding.shape[1]),
            step.rows("logits", decoder.head.n),
        )
        self._turns = self._turns_at(positions).expand(2, len(tokens), -1).contiguous()
        self._graph = Graph()
        with self._graph.capture():
            self._launch(decoder, Context(step, self._cache, self._turns))

    def fits(self, batch: int, length: int) -> bool:
        return batch == len(self._hidden) and length < self._cache.capacity

    def __call__(self, length: int, tokens: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        """The logits `[B, 1, vocabulary]`."""
        self._cache.take_in(length, mask)
        self._hidden.copy_(self._stack.embed_tokens(tokens[:, 0]))
        self._turns.copy_(self._turns_at(positions))
        self._graph.replay()
        self._cache.hand_back(length + 1)
        return self._logits[:, None].clone()

    def _turns_at(self, positions: Tensor) -> Tensor:
        if not hasattr(self._stack, "rotary_emb"):
            return self._hidden.new_tensor([1, 0])[:, None, None].expand(2, 1, self._angles)
        if type(self._stack).__name__.startswith("Qwen3_5"):  # three rows turn, after any that makes the masks
            positions = positions[-3:] if positions.ndim == 3 else positions.expand(3, -1, -1)
        turns = self._stack.rotary_emb(self._hidden, positions)
        if isinstance(turns, Tensor):
            return torch.view_as_real(turns[:, 0]).movedim(2, 0)
        return torch.stack(turns)[:, :, 0, : self._angles]

    def _launch(self, decoder: Decoder, context: Context) -> None:
        step, hidden, scale = context.step, self._hidden, decoder.residual_scale
        normed = step.rows("normed", hidden.shape[1])
        branch = hidden if scale == 1 else step.rows("branch", hidden.shape[1])
        if decoder.embedding_scale != 1:
            scale_and_add(hidden, hidden, factor=decoder.embedding_scale)
        for index, layer in enumerate(decoder.layers):
            normalise(layer.mixer_norm, hidden, normed)
            step.project(mix(layer.mixer, index, normed, context), (layer.mixer.out, branch), adds=scale == 1)
            if scale != 1:
                scale_and_add(branch, hidden, factor=scale, residual=hidden)
                clear(branch)
            normalise(layer.feed_forward_norm, hidden, normed)
            feed_forward(layer.feed_forward, normed, branch, step)
            if scale != 1:
                scale_and_add(branch, hidden, factor=scale, residual=hidden)
        normalise(decoder.norm, hidden, normed)
        step.project(normed, (decoder.head, self._logits))
        if decoder.logits_scale != 1:
            scale_and_add(self._logits, self._logits, factor=decoder.logits_scale)
