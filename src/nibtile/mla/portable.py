"""The torch tier: an online softmax over blocks of keys, for many requests, queries and heads at a time."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nibtile.mla.paging import Paging, paging_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.library import plain_torch
from nibtile.runtime.packing import cut_tiles

# One pass holds float32 scores, queries, sums and keys of at most about 20 MiB each.
_PASS_ROWS = 4096  # queries times heads
_PASS_KEYS = 8192  # over all its requests
_PASS_SCORES = 2**22
_LEAST_KEYS = 128  # of one request, to keep the matrix products efficient


@dataclass(frozen=True)
class _Cache:
    latent: Tensor
    rope: Tensor
    block_table: Tensor | None
    in_slabs: bool
    paging: Paging

    def gather(self, requests: Tensor, keys: Tensor, ends: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Float32 latent and rope rows `[requests, keys, width]`, and which exist. The others are zeros."""
        outer, inner = requests[:, None], keys[None, :]
        if self.block_table is not None:
            page, offset = self.block_table[outer, inner // self.paging.page_size].long(), inner % self.paging.page_size
            if self.in_slabs:
                inner = page.clamp(-1, self.latent.shape[1]) * self.paging.page_size + offset
            else:
                outer, inner = page, offset
        at = outer.clamp(0, self.latent.shape[0] - 1), inner.clamp(0, self.latent.shape[1] - 1)
        present = (at[0] == outer) & (at[1] == inner) & (keys < ends[:, None])
        latent, rope = (cache[at].flatten(2) for cache in (self.latent, self.rope))
        if latent.is_cuda or not present.all():
            latent, rope = (rows.masked_fill_(~present[..., None], 0) for rows in (latent, rope))
        return latent.float(), rope.float(), present


@plain_torch
def attention(
    q_latent: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    lengths: Tensor,
    block_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    scale: float,
    causal: bool,
    right_padded: bool,
    slab_page_size: int,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    if out.numel() == 0:
        return
    (_, queries, heads), device = out.shape[:3], out.device
    paging = paging_of(latent_cache, block_table, slab_page_size)
    cache = _Cache(latent_cache, rope_cache, block_table, slab_page_size > 0, paging)
    lengths = lengths.long().clamp(0, paging.capacity)
    tile = queries if cu_seqlens_q is None else ceil_div(queries, max(len(lengths), 1))
    tile = max(1, min(tile, _PASS_ROWS // heads))
    group = max(1, min(_PASS_ROWS // (tile * heads), _PASS_KEYS // _LEAST_KEYS))

    if cu_seqlens_q is None:
        first_positions = (lengths - queries).clamp(min=0) if right_padded else lengths - queries
        for request in range(0, len(lengths), group):
            for query in range(0, queries, tile):
                at = slice(request, request + group), slice(query, query + tile)
                indices = torch.arange(query, min(query + tile, queries), device=device)
                visible = lengths[at[0], None].expand(-1, len(indices))
                if causal:
                    visible = visible.minimum(first_positions[at[0], None] + indices + 1)
                requests = torch.arange(request, request + len(visible), device=device)
                values, logs = _attend(q_latent[at], q_rope[at], cache, requests, visible, scale)
                out[at] = values
                if lse is not None:
                    lse[at] = logs
        return

    out.zero_()
    if lse is not None:
        lse.fill_(0 if len(lengths) else -math.inf)
    tiles = cut_tiles(cu_seqlens_q, queries, tile)
    for start in range(0, len(tiles.rows) if len(lengths) else 0, group):
        part = tiles.part(start, group)
        visible = lengths[part.sequence, None] + (part.rows + 1 - part.end[:, None] if causal else 0)
        visible = visible.where(part.live, 0)
        values, logs = _attend(q_latent[0, part.rows], q_rope[0, part.rows], cache, part.sequence, visible, scale)
        part.add_into(out[0], values)
        if lse is not None:
            part.add_into(lse[0], logs)


def _attend(
    q_latent: Tensor, q_rope: Tensor, cache: _Cache, requests: Tensor, visible: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Attend queries `[tiles, queries, H, ...]` to the first `visible [tiles, queries]` keys of their requests."""
    shape = q_latent.shape
    tiles, queries, heads = shape[:3]
    q_latent, q_rope = (q.flatten(3).flatten(1, 2).float() for q in (q_latent, q_rope))
    sums = q_latent.new_zeros(q_latent.shape)
    total = sums.new_zeros(tiles, queries * heads, 1)
    running_max = torch.full_like(total, -math.inf)

    ends = visible.amax(1)
    longest = cache.paging.capacity if ends.is_cuda else int(ends.max())  # a CUDA graph allows no read on the host
    step = max(_LEAST_KEYS, min(_PASS_KEYS // tiles, _PASS_SCORES // total.numel()))
    for start in range(0, longest, step):
        keys = torch.arange(start, min(start + step, longest), device=sums.device)
        latent, rope, present = cache.gather(requests, keys, ends)
        scores = (q_latent @ latent.mT).baddbmm_(q_rope, rope.mT).mul_(scale)
        hidden = ~present[:, None] | (keys >= visible[..., None])
        scores.view(tiles, queries, heads, -1).masked_fill_(hidden[:, :, None], -math.inf)

        new_max = running_max.maximum(scores.amax(-1, keepdim=True))
        shift = new_max.masked_fill(new_max == -math.inf, 0)
        weights, shrink = scores.sub_(shift).exp_(), (running_max - shift).exp_()
        total = total * shrink + weights.sum(-1, keepdim=True)
        sums.mul_(shrink).baddbmm_(weights, latent)
        running_max = new_max

    values = (sums / total).masked_fill_(total == 0, 0)
    return values.view(shape), (running_max + total.log()).view(shape[:3])
