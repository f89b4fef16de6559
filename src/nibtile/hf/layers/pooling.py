"""Sparse attention's cached states, which go by a row's real tokens and not by its padding.

*Counts* `[B, tokens + 1]` say how many real tokens a row has before each of some tokens, and after the last. A real
token's *rank* is the count before it, and a *pool* is a run of `size` ranks. These are the formats of transformers'
caches from 5.26 on.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nibtile import mla
from nibtile.runtime.integers import ceil_div


def seen_counts(counts: Tensor) -> Tensor:
    """`[B, tokens]`: how many real tokens each sees. Padding sees none."""
    return counts[:, 1:] * (counts[:, 1:] > counts[:, :-1])


def into_pools(rows: Tensor, counts: Tensor, size: int, width: int, tail: Tensor | None) -> tuple[Tensor, Tensor]:
    """Deal `rows [B, tokens, D]` into the pools they may reach, `[B, pools, width, D]`, from the unfinished one on.

    With a `width` of twice the size, each pool comes after the one before it. Also returns the pool that is then
    unfinished, which is the next call's `tail`. Ranks still to come are zeros.
    """
    batch, tokens, features = rows.shape
    room, first = ceil_div(tokens, size) * size, counts[:, :1] // size
    line = pad(rows.new_zeros(batch, width, features) if tail is None else tail, (0, 0, 0, room + 1))
    places = (counts[:, :-1] - first * size + width - size).where(seen_counts(counts) > 0, width + room)
    pools = line.scatter(1, places[..., None].expand_as(rows), rows)[:, :-1].unfold(1, width, size).mT
    return pools[:, :-1], pools[torch.arange(batch, device=rows.device), counts[:, -1] // size - first[:, 0]]


def weighted_sums(rows: Tensor, gates: Tensor) -> Tensor:
    """Of `[B, pools, width, D]`, by each feature's softmax over its pool."""
    return (rows * gates.softmax(2, dtype=torch.float32).to(rows.dtype)).sum(2)


def states_of(layer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A cache layer's pooled states and their tails, by name. Before 5.26 only DeepSeek-V4's has a place for them."""
    own = vars(layer)
    if "compressed_kv" in own:
        return layer.compressed_kv, layer.buffer_kv
    return own.get("compressed_states", {}), own.get("compression_tails", {})


def write_states(kept: Tensor, states: Tensor, counts: Tensor, size: int) -> Tensor:
    """In place. `counts` are the new tokens'."""
    places = counts[:, :1] // size + torch.arange(states.shape[1], device=states.device)
    return kept.scatter_(1, places[..., None].expand_as(states), states)


def store(
    layer: Any, name: str, states: Tensor, counts: Tensor, tokens: int, size: int, pools: tuple[Any, Any] = (None, None)
) -> Tensor:
    """Add the new tokens' states to a cache layer, and return all of its own. `pools` are `into_pools`' results."""
    if hasattr(layer, "update_compressed_states"):
        return layer.update_compressed_states(states, counts, tokens, size, name, pools[1], pools[0])
    all_states, tails = states_of(layer)
    kept = states[:, :0] if all_states[name] is None else all_states[name]
    kept = pad(kept, (0, 0, 0, ceil_div(layer.cumulative_length, size) - kept.shape[1]))
    all_states[name], tails[name] = write_states(kept, states, counts[:, -tokens - 1 :], size), pools[1]
    return kept


def choose(q: Tensor, weights: Tensor, keys: Tensor, ends: Tensor, k: int) -> Tensor:
    """The places of each query's best `keys [B, count, D]` among those before its end."""
    lengths = ends.new_full(ends.shape[:1], keys.shape[1])
    options: dict[str, Any] = {"causal": False, "key_ends": ends, "return_positions": True}
    return mla.index_topk(q, weights, keys.to(q.dtype), lengths, min(k, keys.shape[1]), **options)


def positions_of(ranks: Tensor, counts: Tensor) -> Tensor:
    """Or -1 for -1. The `counts` are of all tokens, and a static cache's count up to 0 before those."""
    counts = counts.int()
    found = torch.searchsorted(counts, ranks.flatten(1), right=True, out_int32=True)
    return found.add_(counts[:, :1] - 1).view(ranks.shape)
