"""An online softmax over blocks of keys, for many requests, queries and heads at a time."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nibtile.mla.heuristics import expanding_is_cheaper
from nibtile.mla.params import AttentionParams, PrefillParams
from nibtile.mla.tiers.torch.cache import gather
from nibtile.runtime.integers import row_passes
from nibtile.runtime.varlen import cut_tiles

# One pass holds float32 scores, queries, sums and keys of at most about 20 MiB each.
_PASS_ROWS = 4096  # queries times heads
_PASS_KEYS = 8192  # over all its requests, and in the expanded form over its heads
_PASS_SCORES = 2**22
_LEAST_KEYS = 128  # of one request, to keep the matrix products efficient
_EXPANDED_QUERIES = 1024  # each tile of them expands its keys anew

# Takes a call, both kinds of queries `[tiles, queries, H, ...]`, the tiles' requests, and how many keys each sees.
_Attend = Callable[[AttentionParams, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, ...]]


def attention(params: AttentionParams) -> None:
    _each_tile(params, _attend)


def prefill(prefill_params: PrefillParams) -> None:
    weight, most_queries, longest, params = prefill_params
    if params.out.numel() == 0:
        return
    if not expanding_is_cheaper("torch", params, most_queries, longest):
        _each_tile(params, partial(_attend_absorbed, weight.float()))
        return
    for some in row_passes(len(weight), min(params.busy_queries, _EXPANDED_QUERIES), _PASS_ROWS):
        _each_tile(params.with_heads(some), partial(_attend, weight=weight[some].float()))


def _each_tile(params: AttentionParams, attend: _Attend) -> None:
    q_latent, q_rope, out, lse = params.q_latent, params.q_rope, params.out, params.lse
    if out.numel() == 0:
        return
    (_, queries, heads), device, capacity = out.shape[:3], out.device, params.paging.capacity
    lengths = torch.full((params.requests,), capacity, device=device) if params.lengths is None else params.lengths
    lengths = lengths.long().clamp(0, capacity)
    tile = max(1, min(params.busy_queries, _PASS_ROWS // heads))
    group = max(1, min(_PASS_ROWS // (tile * heads), _PASS_KEYS // _LEAST_KEYS))

    if params.cu_seqlens_q is None:
        first_positions = (lengths - queries).clamp(min=0) if params.right_padded else lengths - queries
        for request in range(0, len(lengths), group):
            for query in range(0, queries, tile):
                at = slice(request, request + group), slice(query, query + tile)
                indices = torch.arange(query, min(query + tile, queries), device=device)
                visible = lengths[at[0], None].expand(-1, len(indices))
                if params.causal:
                    visible = visible.minimum(first_positions[at[0], None] + indices + 1)
                requests = torch.arange(request, request + len(visible), device=device)
                values, logs, maxima = attend(params, q_latent[at], q_rope[at], requests, visible)
                out[at] = values
                if lse is not None:
                    lse[at] = logs
                if params.max_logits is not None:
                    params.max_logits[at] = maxima
        return

    out.zero_()
    if lse is not None:
        lse.fill_(0 if len(lengths) else -math.inf)
    tiles = cut_tiles(params.cu_seqlens_q, queries, tile)
    for start in range(0, len(tiles.rows) if len(lengths) else 0, group):
        part = tiles.part(start, group)
        visible = lengths[part.sequence, None] + (part.rows + 1 - part.end[:, None] if params.causal else 0)
        visible = visible.where(part.live, 0)
        values, logs, _ = attend(params, q_latent[0, part.rows], q_rope[0, part.rows], part.sequence, visible)
        part.add_into(out[0], values)
        if lse is not None:
            part.add_into(lse[0], logs)


def _attend_absorbed(weight: Tensor, params: AttentionParams, q_nope: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    nope = q_nope.shape[3]
    acc, *by_row = _attend(params, torch.einsum("bshn,hnl->bshl", q_nope.float(), weight[:, :nope]), *others)
    return torch.einsum("bshl,hvl->bshv", acc, weight[:, nope:]), *by_row


def _attend(
    params: AttentionParams, q: Tensor, q_rope: Tensor, requests: Tensor, visible: Tensor, weight: Tensor | None = None
) -> tuple[Tensor, ...]:
    """With a `weight`, each head has its own keys and values. Rows go head by head."""
    shape, (tiles, queries, heads) = q.shape, q.shape[:3]
    key_heads, width = (1, math.prod(shape[3:])) if weight is None else (heads, weight.shape[1] - shape[3])
    q, q_rope = (each.flatten(3).transpose(1, 2).flatten(1, 2).float() for each in (q, q_rope))
    q = q.reshape(tiles * key_heads, -1, q.shape[2])
    acc = q.new_zeros(*q.shape[:2], width)
    row_sum = q.new_zeros(*q.shape[:2], 1)
    row_max = torch.full_like(row_sum, -math.inf)

    ends = visible.amax(1)
    firsts = torch.zeros_like(ends) if params.first_key is None else params.first_key[requests]
    # A CUDA graph allows no read on the host.
    first, end = (0, params.paging.capacity) if ends.is_cuda else (max(int(firsts.min()), 0), int(ends.max()))
    step = max(_LEAST_KEYS, min(_PASS_KEYS // len(q), _PASS_SCORES // row_sum.numel()))
    for start in range(first, end, step):
        keys = torch.arange(start, min(start + step, end), device=q.device)
        latent, rope, present = gather(params, requests, keys, firsts, ends)
        values = latent
        if weight is not None:
            expanded = (latent @ weight.flatten(0, 1).T).unflatten(2, (heads, -1)).transpose(1, 2).flatten(0, 1)
            latent, values = expanded.split([shape[3], width], 2)
        scores = q @ latent.mT
        scores.view(tiles, -1, len(keys)).baddbmm_(q_rope, rope.mT).mul_(params.scale)
        hidden = ~present[:, None] | (keys >= visible[..., None])
        scores.view(tiles, heads, queries, -1).masked_fill_(hidden[:, None], -math.inf)

        new_max = row_max.maximum(scores.amax(-1, keepdim=True))
        shift = new_max.masked_fill(new_max == -math.inf, 0)
        weights, rescale = scores.sub_(shift).exp_(), (row_max - shift).exp_()
        row_sum = row_sum * rescale + weights.sum(-1, keepdim=True)
        acc.mul_(rescale).baddbmm_(weights, values)
        row_max = new_max

    total = row_sum
    if params.sinks is not None:
        total = row_sum + (params.sinks.repeat_interleave(queries)[:, None] - row_max).exp_()
    result = (
        (acc / total)
        .masked_fill_(row_sum == 0, 0)
        .view(tiles, heads, queries, *(shape[3:] if weight is None else [width]))
    )
    by_row = (each.view(tiles, heads, queries) for each in (row_max + row_sum.log(), row_max))
    return tuple(each.transpose(1, 2) for each in (result, *by_row))
