"""A whole decode step of a Llama-like model as one graph of the cpu tier's kernels.

It reads the layers' own tensors, so nothing is copied or merged in memory: projections that share an input share its
preparation, and run with no barrier between them. Activations stay float32 from the embedding to the logits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nibtile.fp4.packed import operand_of
from nibtile.fp4.tiers.cpu import gemv
from nibtile.fp4.tiers.cpu.experts import activate_rows
from nibtile.fp4.tiers.cpu.weights import weights_of
from nibtile.layers.cpu import dense
from nibtile.layers.cpu.attention import History, attend
from nibtile.layers.cpu.norm import rms_norm
from nibtile.nn import FP4Linear
from nibtile.runtime.cpu import host
from nibtile.runtime.cpu.launch import Graph
from nibtile.runtime.integers import round_up

_SPARE_TOKENS = 256  # or a quarter of those in use, if that is more


class Step:
    """For one `DynamicCache`, whose tensors become views of a buffer with room to append."""

    def __init__(self, model: Any, cache: Any) -> None:
        self._decoder, self._cache, keys = model.model, cache, cache.layers[0].keys
        self._batch, key_heads, length, width = keys.shape
        self._capacity = round_up(length + max(_SPARE_TOKENS, length // 4), 64)
        self._kept = keys.new_zeros(2 * len(cache.layers), self._batch, key_heads, self._capacity, width)
        self._views: Sequence[Tensor | None] = [None] * len(self._kept)
        self._visible = keys.new_ones(self._batch, self._capacity, dtype=torch.uint8)
        self._position = keys.new_zeros((), dtype=torch.int64)
        self._is_16_bit = keys.itemsize == 2
        self._hidden, self._cos, self._sin, self._logits = map(
            self._rows, (model.lm_head.in_features, width, width, model.lm_head.out_features)
        )
        self._graph = Graph()
        with self._graph.capture():
            self._launch(model, key_heads, width)

    def fits(self, batch: int, length: int) -> bool:
        return batch == self._batch and length < self._capacity

    def __call__(self, tokens: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        """The logits `[B, 1, vocabulary]`."""
        layers = self._cache.layers
        length = layers[0].keys.shape[2]
        for at, view in enumerate(self._views):
            held = layers[at // 2].values if at % 2 else layers[at // 2].keys
            if held is not view:  # after the prompt, a draft or a beam's reordering
                self._kept[at, :, :, :length] = held
        self._hidden.copy_(self._decoder.embed_tokens(tokens[:, 0]))
        for kept, new in zip((self._cos, self._sin), self._decoder.rotary_emb(self._hidden, positions), strict=True):
            kept.copy_(new[:, 0])
        self._visible[:, : length + 1] = True if mask is None else mask.bool()
        self._position.fill_(length)
        self._graph.replay()
        self._views = views = self._kept[:, :, :, : length + 1].unbind()
        for layer, keys, values in zip(layers, views[0::2], views[1::2], strict=True):
            layer.keys, layer.values = keys, values
        return self._logits[:, None].clone()

    def _rows(self, width: int) -> Tensor:
        return self._kept.new_empty((self._batch, width), dtype=torch.float32)

    def _launch(self, model: Any, key_heads: int, width: int) -> None:
        hidden, first = self._hidden, self._decoder.layers[0]
        heads, inner = first.self_attn.q_proj.out_features // width, first.mlp.down_proj.in_features
        sizes = hidden.shape[1], (heads + 2 * key_heads) * width, heads * width, 2 * inner, inner
        normed, qkv, attended, gate_up, gated = map(self._rows, sizes)
        qkv_parts = qkv.split([heads * width, key_heads * width, key_heads * width], 1)
        q, k, by_head, attended_by_head = (each.unflatten(1, (-1, width)) for each in (*qkv_parts[:2], qkv, attended))
        norm_rows, gate_up_parts, caches = (hidden[:, None], normed[:, None]), gate_up.chunk(2, 1), self._kept.unbind()

        for index, layer in enumerate(self._decoder.layers):
            attention, mlp = layer.self_attn, layer.mlp
            _normalise(layer.input_layernorm, *norm_rows)
            self._project(normed, (attention.q_proj, attention.k_proj, attention.v_proj), qkv_parts)
            if "q_norm" in attention._modules:
                _normalise(attention.q_norm, q, q)
                _normalise(attention.k_norm, k, k)
            history = History(caches[2 * index], caches[2 * index + 1], self._visible, self._position)
            attend(by_head, self._cos, self._sin, history, attention.scaling, attended_by_head)
            self._project(attended, [attention.o_proj], [hidden], residual=hidden)
            _normalise(layer.post_attention_layernorm, *norm_rows)
            self._project(normed, (mlp.gate_proj, mlp.up_proj), gate_up_parts)
            activate_rows(gate_up, "silu", gated)
            self._project(gated, [mlp.down_proj], [hidden], residual=hidden)
        _normalise(self._decoder.norm, *norm_rows)
        self._project(normed, [model.lm_head], [self._logits])

    def _project(
        self, x: Tensor, layers: Sequence[Any], outs: Sequence[Tensor], residual: Tensor | None = None
    ) -> None:
        prepared = gemv.prepare(x, self._is_16_bit) if any(type(each) is FP4Linear for each in layers) else None
        for place, (layer, out) in enumerate(zip(layers, outs, strict=True)):
            if prepared is not None and type(layer) is FP4Linear:
                weight = operand_of(layer.weight)
                weights = weights_of(weight, layer.bias, host.instruction_set())
                gemv.gemv(prepared, weights, weight.format, out, residual=residual, independent=place > 0)
            else:
                dense.gemv(x, layer.weight, layer.bias, out, residual=residual, independent=place > 0)


def _normalise(norm: Any, x: Tensor, out: Tensor) -> None:
    rms_norm(x, norm.weight, norm.variance_epsilon, out)
