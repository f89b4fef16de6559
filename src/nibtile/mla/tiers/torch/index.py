"""`index_topk`: blocks of scores for many queries at a time, each merged into the best so far."""

import torch
from torch import Tensor

from nibtile.mla.params import IndexParams
from nibtile.mla.tiers.torch.cache import e4m3_values, locate
from nibtile.runtime.integers import row_passes
from nibtile.runtime.varlen import cut_tiles

_PASS_PAIRS = 4096  # queries times heads
_PASS_PRODUCTS = 2**22
_PASS_KEYS = 2**15  # over all its requests
_PASS_TILES = 64
_ABSENT = -(2**63)
_LAST_KEY = 2**31 - 1


def index_topk(params: IndexParams) -> None:
    out, (batch, queries, heads, _) = params.out, params.q.shape
    if out.numel() == 0:
        return
    out.fill_(-1)
    if params.requests == 0 or params.width == 0:
        return
    tile = max(1, min(params.busy_queries, _PASS_PAIRS // heads))
    group = max(1, min(_PASS_PAIRS // (tile * heads), _PASS_TILES))
    if params.cu_seqlens_q is None:
        requests, rows = torch.arange(batch, device=out.device), torch.arange(queries, device=out.device)
        for some in row_passes(batch, 1, group):
            for part in row_passes(queries, 1, tile):
                out[some, part] = _choose(params, (some, part), requests[some], (queries - 1 - rows[part])[None], True)
        return
    tiles = cut_tiles(params.cu_seqlens_q, queries, tile)
    for start in range(0, len(tiles.rows), group):
        some_tiles = tiles.part(start, group)
        later = some_tiles.end[:, None] - 1 - some_tiles.rows
        chosen = _choose(params, (0, some_tiles.rows), some_tiles.sequence, later, some_tiles.live)
        some_tiles.add_into(out[0], chosen + 1)


def _ordered(scores: Tensor, keys: Tensor) -> Tensor:
    """Distinct integers, in the order of the scores and then against that of the keys. NaN is the least."""
    bits = (scores + 0.0).view(torch.int32)
    ranks = (bits ^ (bits >> 31 & 2**31 - 1)).masked_fill_(scores.isnan(), 1 - 2**31)
    return ranks.long() << 32 | _LAST_KEY - keys


def _choose(params: IndexParams, at: tuple, requests: Tensor, later: Tensor, live: Tensor | bool) -> Tensor:
    """`[tiles, queries, k]`, for the queries `at` an index. `later` counts those after each in its request."""
    q, weights, k = params.q[at], params.weights[at].float(), params.out.shape[2]
    q = e4m3_values(q) if q.dtype == torch.uint8 else q.float()
    ends = params.lengths[requests, None].long().clamp(0, params.paging.capacity) - later * params.causal
    ends = (ends if params.key_ends is None else ends.minimum(params.key_ends[at])).clamp(max=params.width) * live
    starts = torch.zeros_like(ends) if params.first_key is None else params.first_key[requests, None].clamp(min=0)
    starts = starts if params.key_starts is None else starts.maximum(params.key_starts[at])

    best = ends.new_full((*q.shape[:2], k), _ABSENT)
    # A CUDA graph allows no read on the host.
    first, end = (0, params.width) if q.is_cuda else (int(starts.min()), int(ends.max()))
    step = min(_PASS_PRODUCTS // weights.numel(), _PASS_KEYS // len(q))
    waiting = []
    for start in range(first, end, step):
        keys = torch.arange(start, min(start + step, end), device=q.device)
        place, present = locate(params.key_cache, params.table, params.paging, requests, keys[None])
        rows = params.key_cache[place]
        rows = rows.float() if params.key_scales is None else e4m3_values(rows)
        products = (q.flatten(1, 2) @ rows.mT).relu_().unflatten(1, q.shape[1:3])
        scores = products.mul_(weights[..., None]).sum(2)
        if params.key_scales is not None:
            scores *= params.key_scales[place][:, None]
        seen = present[:, None] & (keys >= starts[..., None]) & (keys < ends[..., None])
        waiting.append(_ordered(scores, keys).masked_fill_(~seen, _ABSENT))
        if len(waiting) * step >= 4 * k or start + step >= end:
            best, waiting = torch.cat([best, *waiting], 2).topk(k, sorted=False).values, []

    keys = (_LAST_KEY - (best & _LAST_KEY)).sort().values
    chosen, keys = keys < _LAST_KEY, keys.clamp(max=params.width - 1).flatten(1)
    if params.returns_slots:
        (outer, inner), _ = locate(params.key_cache, params.table, params.paging, requests, keys)
        keys = outer * params.key_cache.shape[1] + inner
    return keys.view(best.shape).where(chosen, -1)
