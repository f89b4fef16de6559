"""A whole decode step as one graph of the cpu tier's kernels. Only the embedding and the angles are torch's."""

from typing import Any

import torch
from torch import Tensor

from nibtile.hf.generation.cpu.cache import HeldCache
from nibtile.hf.generation.cpu.eligible import check_part, check_unhooked, require
from nibtile.hf.generation.cpu.feed_forward import feed_forward
from nibtile.hf.generation.cpu.lowering import Lowering
from nibtile.hf.generation.cpu.mixers import Context, mix
from nibtile.layers.cpu.rows import clear, scale_and_add
from nibtile.runtime.cpu.launch import Graph


class Step:
    """For one cache, until that is full. Building it raises `Unsupported` for a model that it cannot compute."""

    def __init__(self, model: Any, cache: Any, length: int, tokens: Tensor, positions: Tensor) -> None:
        self._decoder = decoder = model.model
        if "language_model" in decoder._modules:
            check_part(decoder, "Model")
            self._decoder = decoder = decoder.language_model
        check_part(decoder, "Model")
        check_part(decoder.rotary_emb, "RotaryEmbedding")
        check_unhooked(decoder.embed_tokens)
        require(
            len(decoder.layers) == decoder.config.num_hidden_layers == len(cache.layers),
            "its layers are not its config's",
        )

        self._cache, embedded = HeldCache(cache, len(tokens), length), decoder.embed_tokens(tokens[:, 0])
        step = Lowering(len(tokens), is_16_bit=embedded.itemsize == 2)
        self._hidden, self._logits = (
            step.rows("hidden", embedded.shape[1]),
            step.rows("logits", getattr(model.lm_head, "out_features", 0)),
        )
        self._turns = self._turns_at(positions).expand(2, len(tokens), -1).contiguous()
        self._graph = Graph()
        with self._graph.capture():
            self._launch(model, Context(step, self._cache, self._turns))

    def fits(self, batch: int, length: int) -> bool:
        return batch == len(self._hidden) and length < self._cache.capacity

    def __call__(self, length: int, tokens: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        """The logits `[B, 1, vocabulary]`."""
        self._cache.take_in(length, mask)
        self._hidden.copy_(self._decoder.embed_tokens(tokens[:, 0]))
        self._turns.copy_(self._turns_at(positions))
        self._graph.replay()
        self._cache.hand_back(length + 1)
        return self._logits[:, None].clone()

    def _turns_at(self, positions: Tensor) -> Tensor:
        if type(self._decoder).__name__.startswith("Qwen3_5"):  # three rows turn, after any that makes the masks
            positions = positions[-3:] if positions.ndim == 3 else positions.expand(3, -1, -1)
        turns = self._decoder.rotary_emb(self._hidden, positions)
        if isinstance(turns, Tensor):
            return torch.view_as_real(turns[:, 0]).movedim(2, 0)
        return torch.stack(turns)[:, :, 0, : turns[0].shape[2] // 2]

    def _launch(self, model: Any, context: Context) -> None:
        step, hidden, decoder = context.step, self._hidden, self._decoder
        normed, is_scaled = step.rows("normed", hidden.shape[1]), hasattr(decoder, "embedding_multiplier")
        # Granite scales the embedding, each branch and the logits. The others' branches add straight to the residual.
        branch = step.rows("branch", hidden.shape[1]) if is_scaled else hidden
        if is_scaled:
            scale_and_add(hidden, hidden, factor=decoder.embedding_multiplier)
        for index, layer in enumerate(decoder.layers):
            check_part(layer, "DecoderLayer")
            step.normalise(layer.input_layernorm, hidden, normed)
            projection, mixed = mix(layer, index, normed, context)
            step.project(mixed, (projection, branch), adds=not is_scaled)
            if is_scaled:
                scale_and_add(branch, hidden, factor=layer.residual_multiplier, residual=hidden)
                clear(branch)
            step.normalise(layer.post_attention_layernorm, hidden, normed)
            feed_forward(layer, normed, branch, step)
            if is_scaled:
                scale_and_add(branch, hidden, factor=layer.residual_multiplier, residual=hidden)
        step.normalise(decoder.norm, hidden, normed)
        step.project(normed, (model.lm_head, self._logits))
        if is_scaled:
            scale_and_add(self._logits, self._logits, factor=1 / model.config.logits_scaling)
