"""The indexers of sparse MLA, on `mla.index_topk`. Each gives `[B, S, k]` positions of keys, or -1.

transformers' own builds every head's scores in memory. Its constant factors change no choice, so they are left out.
"""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from nibtile import mla
from nibtile.hf.layers import latent, pooling
from nibtile.hf.layers.overrides import is_overridden, is_stock, override, remove_override
from nibtile.hf.layers.spans import is_spans
from nibtile.mla.indexer import MOST_FEATURES, MOST_HEADS

# By name, since what a forward computes cannot be seen from its parts.
_ROPE_FIRST = "DeepseekV32Indexer", "GlmMoeDsaIndexer", "AXK2Indexer"
_ROPE_LAST = "HYV4Indexer"
_OF_POOLS = "Glm5NextTextIndexer"
_ROPE = "_rope_of_nibtile"


def obstacle(indexer: Any) -> str | None:
    if type(indexer).__name__ not in (*_ROPE_FIRST, _ROPE_LAST, _OF_POOLS):
        return "its indexer is of another kind"
    if not is_stock(indexer, "forward") and not is_changed(indexer):
        return "something else has replaced its indexer's forward"
    return size_obstacle(indexer.n_heads, indexer.head_dim)


def size_obstacle(heads: int, width: int) -> str | None:
    return None if heads <= MOST_HEADS and width <= MOST_FEATURES else "its indexer has too many heads or features"


def is_changed(indexer: Any) -> bool:
    return is_overridden(indexer, "forward", _forward)


def change(indexer: Any) -> None:
    """Which rotary embedding a family's indexer takes differs between releases of transformers."""
    names = inspect.unwrap(type(indexer).forward).__code__.co_names
    vars(indexer)[_ROPE] = "apply_rotary_pos_emb" + "_interleave" * ("apply_rotary_pos_emb_interleave" in names)
    override(indexer, "forward", _forward)


def restore(indexer: Any) -> None:
    remove_override(indexer, "forward", _forward)
    vars(indexer).pop(_ROPE, None)


@torch.no_grad()
def _forward(indexer: Any, *args: Any, **kwargs: Any) -> Tensor:
    given = (
        dict(zip(("hidden_states", "q_resid", "position_embeddings", "attention_mask"), args, strict=False)) | kwargs
    )
    x, mask, cache = given["hidden_states"], given["attention_mask"], given.get("cache", given.get("past_key_values"))
    is_dense = mask.ndim == 3 and not is_spans(mask) and not (mask.dtype == torch.bool and mask.shape[1] == 1)
    if not latent.is_on(indexer) or mask.ndim == 1 or is_dense:
        return type(indexer).forward(indexer, *args, **kwargs)
    q = indexer.wq_b(given["q_resid"]).unflatten(2, (-1, indexer.head_dim))
    weights = indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype))
    keys = indexer.wk(x)
    keys = indexer.k_norm(keys.to(indexer.k_norm.weight.dtype)).to(keys.dtype)
    layer = None if cache is None else cache.layers[indexer.layer_idx]
    if type(indexer).__name__ == _OF_POOLS:
        return _by_pools(indexer, q, weights, keys, linear(x, indexer.index_kpool_compress_gate), mask, layer)
    q, keys = _rotated(indexer, q, keys, given["position_embeddings"])
    return (_by_counts if mask.ndim == 2 else _under_mask)(q, weights, keys, indexer.index_topk, mask, layer)


def _rotated(indexer: Any, q: Tensor, keys: Tensor, turns: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    rope, keys = indexer.qk_rope_head_dim, keys[:, :, None]
    start = indexer.head_dim - rope if type(indexer).__name__ == _ROPE_LAST else 0
    rotate = getattr(sys.modules[type(indexer).__module__], getattr(indexer, _ROPE))
    turned = rotate(q[..., start : start + rope], keys[..., start : start + rope], *turns, unsqueeze_dim=2)
    q, keys = (
        torch.cat([whole[..., :start], part, whole[..., start + rope :]], 3)
        for whole, part in zip((q, keys), turned, strict=True)
    )
    return q, keys[:, :, 0]


def _by_counts(q: Tensor, weights: Tensor, keys: Tensor, k: int, counts: Tensor, layer: Any) -> Tensor:
    """From transformers 5.26 on, the cache has keys by rank."""
    tokens = q.shape[1]
    new_counts = counts[:, -tokens - 1 :]
    if tokens > 1:
        keys = pooling.into_pools(keys, new_counts, 1, 1, None)[0][:, :, 0]
    if layer is not None:
        keys = pooling.store(layer, "indexer", keys, counts, tokens, 1)
    return pooling.positions_of(pooling.choose(q, weights, keys, pooling.seen_counts(new_counts), k), counts)


def _under_mask(q: Tensor, weights: Tensor, keys: Tensor, k: int, mask: Tensor, layer: Any) -> Tensor:
    """Before 5.26, it has them by position. The mask is spans, or one query's."""
    keys = (keys if layer is None else layer.update_indexer(keys)).to(q.dtype)
    batch, length = keys.shape[:2]
    if is_spans(mask):
        seen: Any = {"lengths": mask[-1, 0], "first_key": mask[0, 0] if len(mask) == 2 else None}
    else:  # each key is a page, and the hidden ones are in no pool
        slots = torch.arange(batch * length, dtype=torch.int32, device=q.device).view(batch, length)
        length, keys = mask.shape[2], keys.flatten(0, 1)[:, None]
        seen = {"lengths": slots.new_full((batch,), length), "block_table": slots[:, :length].where(mask[:, 0], -1)}
    return mla.index_topk(q, weights, keys, k=min(k, length), return_positions=True, **seen)


def _by_pools(
    indexer: Any, q: Tensor, weights: Tensor, keys: Tensor, gates: Tensor, mask: Tensor, layer: Any
) -> Tensor:
    """Whole pools are chosen. Before 5.26 the mask marks the real new tokens, and the cache has every token."""
    size, tokens, rows, is_marks = (
        indexer.index_kpool,
        q.shape[1],
        torch.cat([keys, gates], 2),
        mask.dtype == torch.bool,
    )
    if is_marks:
        rows = torch.cat([rows, mask[..., None]], 2)
        rows = rows if layer is None else layer.update_indexer(rows)
        counts, new_counts = (pad(each.cumsum(1), (1, 0)) for each in (rows[..., -1] != 0, mask))
        new_counts += counts[:, -1:] - new_counts[:, -1:]
        pools = pooling.into_pools(rows[..., :-1], counts, size, size, None)
    else:
        counts, new_counts = mask, mask[:, -tokens - 1 :]
        tail = None if layer is None else pooling.states_of(layer)[1].get("indexer")
        pools = pooling.into_pools(rows, new_counts, size, size, tail)
    keys, gates = pools[0].chunk(2, 3)
    keys = pooling.weighted_sums(keys, gates.float() + indexer.index_kpool_compress_ape.float())
    if layer is not None and not is_marks:
        keys = pooling.store(layer, "indexer", keys, counts, tokens, size, pools)

    seen, steps = pooling.seen_counts(new_counts).int(), torch.arange(size, dtype=torch.int32, device=q.device)
    chosen = pooling.choose(q, weights, keys, seen // size, indexer.index_topk // size)
    ranks = (chosen[..., None] * size + steps).flatten(2).clamp_(min=-1)
    if indexer.index_kpool_always_select_tail:
        unfinished = (seen // size * size)[..., None] + steps[:-1]
        ranks = torch.cat([unfinished.where(unfinished < seen[..., None], -1), ranks], 2)
    return pooling.positions_of(ranks, counts)
