"""DeepSeek-V4's attention. A query sees a window of keys and some pools of earlier ones, and each key is its own value.

The layer's forward is replaced, since transformers' own makes a dense mask for each of the two. Its window also
counts padding, and before 5.26 so do its pools.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface, AttentionMaskInterface

from nibtile import mla
from nibtile.hf.layers import indexers, pooling
from nibtile.hf.layers.overrides import (
    is_overridden,
    is_stock,
    override,
    remove_override,
    restore_attention,
    switch_attention,
)
from nibtile.hf.layers.sparse import as_mask, as_slots
from nibtile.hf.layers.windows import new_windows, read_windows
from nibtile.runtime.autograd import wants_gradient
from nibtile.runtime.integers import row_passes

KIND = "compressed sparse attention"
IMPLEMENTATION = "nibtile_compressed"
_PASS_INDICES = 2**24


def matches(module: Module) -> bool:
    return type(module).__name__ == "DeepseekV4Attention"


def is_changed(module: Module) -> bool:
    return is_overridden(module, "forward", _forward)


def is_on(module: Any) -> bool:
    return is_changed(module) and module.config._attn_implementation == IMPLEMENTATION


def obstacle(layer: Any) -> str | None:
    if layer.config.output_attentions or not getattr(layer.config, "is_causal", True):
        return "its config asks for attention weights, or is not causal"
    if not is_stock(layer, "forward") and not is_changed(layer):
        return "something else has replaced its forward"
    return indexers.size_obstacle(layer.config.index_n_heads, layer.config.index_head_dim)


def change(layer: Any) -> None:
    switch_attention(layer, IMPLEMENTATION)
    override(layer, "forward", _forward)


def restore(layer: Any) -> None:
    remove_override(layer, "forward", _forward)
    restore_attention(layer, IMPLEMENTATION)


def _attend_eagerly(layer: Any, *args: Any, **options: Any) -> Any:
    return sys.modules[type(layer).__module__].eager_attention_forward(layer, *args, **options)


def _rotate(module: Any, x: Tensor, turns: tuple[Tensor, Tensor]) -> Tensor:
    """`[B, S, heads, D]`."""
    return sys.modules[type(module).__module__].apply_rotary_pos_emb(x, *turns, unsqueeze_dim=2)


def _pooled(module: Any, name: str, x: Tensor, counts: Tensor, first_positions: Any, cache_layer: Any) -> Tensor:
    """All the pools of a compressor or an indexer, `[B, pools, D]`. With twice the features, they overlap."""
    (size, features), tokens, new_counts = module.position_bias.shape, x.shape[1], counts[:, -x.shape[1] - 1 :]
    overlaps = features > module.head_dim
    tail = None if cache_layer is None else pooling.states_of(cache_layer)[1].get(name)
    rows = torch.cat([module.kv_proj(x), module.gate_proj(x)], 2)
    pools = pooling.into_pools(rows, new_counts, size, size * (1 + overlaps), tail)
    numbers = new_counts[:, :1] // size + torch.arange(pools[0].shape[1], device=x.device)
    rows, gates = pools[0].chunk(2, 3)
    gates = gates + module.position_bias.repeat(1 + overlaps, 1)
    if overlaps:  # the first half of the last pool's features, and the second half of its own
        half = module.head_dim
        rows = torch.cat([rows[:, :, :size, :half], rows[:, :, size:, half:]], 2)
        earlier = gates[:, :, :size, :half].masked_fill(numbers[..., None, None] == 0, -torch.inf)
        gates = torch.cat([earlier, gates[:, :, size:, half:]], 2)
    states = module.kv_norm(pooling.weighted_sums(rows, gates))
    turns = module.rotary_emb(states, position_ids=first_positions + numbers * size, layer_type="compress")
    states = _rotate(module, states[:, :, None], turns)[:, :, 0]
    return states if cache_layer is None else pooling.store(cache_layer, name, states, counts, tokens, size, pools)


def _first_positions(position_ids: Tensor, counts: Tensor) -> Tensor:
    """`[B, 1]`, of each row's first real token. Before transformers 5.26, the default positions count padding."""
    first_real = (counts[:, 1:] > counts[:, :-1]).byte().argmax(1, keepdim=True)
    return (position_ids - counts[:, :-1]).gather(1, first_real)


def _check_form(cache: Any) -> None:
    if any(gates is not None for layer in cache.layers for gates in getattr(layer, "buffer_gate", {}).values()):
        raise ValueError(
            "transformers' own layers filled this cache, and before 5.26 their pools have another form. Fill it again."
        )


def _forward(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: Any,
    position_ids: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    masks = attention_mask if isinstance(attention_mask, dict) else {"sliding_attention": attention_mask}
    x, windows, cache = hidden_states, masks["sliding_attention"], options.get("cache", options.get("past_key_values"))
    if windows is None or windows.dtype != torch.int32:  # the caller's own mask, or another attention function's
        return type(layer).forward(layer, x, position_embeddings, position_ids, attention_mask, **options)
    cos, sin = turns = position_embeddings[layer.rope_layer_type]
    low_rank = layer.q_a_norm(layer.q_a_proj(x))
    q = _rotate(layer, layer.q_b_norm(layer.q_b_proj(low_rank).unflatten(2, (-1, layer.head_dim))), turns)
    keys = _rotate(layer, layer.kv_norm(layer.kv_proj(x))[:, :, None], turns).transpose(1, 2)
    cache_layer = None if cache is None or layer.layer_idx >= len(cache.layers) else cache.layers[layer.layer_idx]
    if cache is not None and layer.layer_idx == 0:
        _check_form(cache)
    places, counts = read_windows(windows, layer.config.sliding_window, cache_layer)
    keys = (keys if cache is None else cache.update(keys, keys, layer.layer_idx)[0])[:, 0]

    pools, chosen, ends = keys[:, :0], None, counts[:, 1:] * 0
    if (compressor := layer.compressor) is not None:
        firsts = 0 if "compression" in masks else _first_positions(position_ids, counts)
        shared = x, masks.get("compression", counts), firsts, cache_layer
        pools, ends = (
            _pooled(compressor, "compressor", *shared),
            pooling.seen_counts(counts) // compressor.compress_rate,
        )
        if (indexer := getattr(compressor, "indexer", None)) is not None:
            with torch.no_grad():
                index_turns = indexer.rotary_emb(x, position_ids=position_ids, layer_type="compress")
                index_q = _rotate(indexer, indexer.q_b_proj(low_rank).unflatten(2, (-1, indexer.head_dim)), index_turns)
                index_keys, weights = _pooled(indexer, "indexer", *shared), indexer.scorer.weights_proj(x)
                chosen = pooling.choose(index_q, weights, index_keys, ends, indexer.index_topk)

    wants_weights = options.get("output_attentions", layer.config.output_attentions)
    out, weights = _attend(layer, q, keys, pools, places, chosen, ends, wants_weights)
    out = _rotate(layer, out, (cos, -sin)).reshape(*x.shape[:2], layer.config.o_groups, -1)
    return layer.o_b_proj(layer.o_a_proj(out).flatten(2)), weights


def _attend(
    layer: Any,
    q: Tensor,
    recent: Tensor,
    pools: Tensor,
    windows: Tensor,
    chosen: Tensor | None,
    ends: Tensor,
    wants_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """Without `chosen` pools, a query sees all those before its end. Passes of queries bound the indices."""
    keys = torch.cat([recent.to(q.dtype), pools.to(q.dtype)], 1)
    (batch, tokens), width = q.shape[:2], windows.shape[2] + (pools.shape[1] if chosen is None else chosen.shape[2])

    def indices_of(some: slice) -> Tensor:
        own = torch.arange(pools.shape[1], dtype=torch.int32, device=q.device) if chosen is None else chosen[:, some]
        is_seen = (own >= 0) & (own < ends[:, some, None])
        return torch.cat([windows[:, some], (own + recent.shape[1]).where(is_seen, -1)], 2)

    dropout = layer.attention_dropout if layer.training else 0.0
    if wants_weights or dropout or wants_gradient(q, keys, layer.sinks):
        mask = q.new_zeros(()).where(as_mask(indices_of(slice(None)), keys.shape[1]), torch.finfo(q.dtype).min)
        keys = keys[:, None]
        return _attend_eagerly(layer, q.transpose(1, 2), keys, keys, mask, scaling=layer.scaling, dropout=dropout)
    out, lengths = q.new_empty(q.shape), windows.shape[2] + ends
    for some in row_passes(tokens, batch * width, _PASS_INDICES):
        seen: Any = {"indices": as_slots(indices_of(some), keys.shape[1]), "topk_length": lengths[:, some]}
        inputs = q[:, some], q[:, some, :, :0], keys, keys[..., :0], None
        mla.attention(*inputs, scale=layer.scaling, sinks=layer.sinks, out=out[:, some], **seen)
    return out, None


AttentionInterface.register(IMPLEMENTATION, _attend_eagerly)
AttentionMaskInterface.register(IMPLEMENTATION, new_windows)
