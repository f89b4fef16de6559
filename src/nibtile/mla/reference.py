"""The definitions, in float64, one request at a time. They take lengths, pages and slots that are in range."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def _requests(
    q: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    lengths: Tensor,
    *,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    first_key: Tensor | None = None,
    indices: Tensor | None = None,
    latent_scales: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> Iterator[tuple[Any, Tensor, Tensor, Tensor]]:
    """For each: the index of its queries, its latent and rope rows, and the mask `[queries, 1, keys]` to add."""
    page_size = latent_cache.shape[1]

    def read(at: tuple[Any, Tensor]) -> tuple[Tensor, Tensor]:
        latent = latent_cache[at]
        if latent_scales is not None:
            latent = (latent.float() * latent_scales[at].repeat_interleave(128, -1)).to(q.dtype)
        return latent.double(), rope_cache[at].double()

    if indices is not None:
        for query in torch.ones(indices.shape[:-1]).nonzero().tolist():
            slots = indices[*query][: None if topk_length is None else topk_length[*query]]
            slots = slots[slots >= 0]
            yield (*query, None), *read((slots // page_size, slots % page_size)), q.new_zeros(())
        return
    for request, length in enumerate(lengths.tolist()):
        rows = request if cu_seqlens_q is None else slice(*cu_seqlens_q[request : request + 2].tolist())
        keys = torch.arange(length, device=q.device)[0 if first_key is None else first_key[request] :]
        at = (request, keys) if block_table is None else (block_table[request, keys // page_size], keys % page_size)
        positions = torch.arange(length - len(q[rows]), length, device=q.device)
        yield rows, *read(at), torch.where((keys > positions[:, None, None]) & causal, -torch.inf, 0)


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Of `[queries, H, keys]`. A sink is one more term of the denominator."""
    lse = scores.logsumexp(-1)
    share = 1 if sinks is None else (lse - sinks).sigmoid()[..., None]
    return (scores.softmax(-1) * share).masked_fill(lse[..., None] == -torch.inf, 0), lse


def attention(
    q_latent: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    lengths: Tensor,
    *,
    scale: float,
    sinks: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp."""
    out = q_latent.new_zeros(q_latent.shape, dtype=torch.float64)
    lse = out.new_full(out.shape[:-1], -torch.inf)
    for rows, latent, rope, mask in _requests(q_latent, latent_cache, rope_cache, lengths, **options):
        scores = q_latent[rows].double() @ latent.T + q_rope[rows].double() @ rope.T
        weights, lse[rows] = _softmax(scale * scores + mask, sinks)
        out[rows] = weights @ latent
    return out, lse


def prefill(
    q_nope: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    lengths: Tensor,
    kv_b_weight: Tensor,
    *,
    scale: float,
    sinks: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Ordinary attention, over each head's own keys and values."""
    heads, nope = q_nope.shape[-2:]
    weight = kv_b_weight.double().reshape(heads, -1, kv_b_weight.shape[-1])
    out = weight.new_zeros(*q_nope.shape[:-1], weight.shape[1] - nope)
    lse = out.new_full(out.shape[:-1], -torch.inf)
    for rows, latent, rope, mask in _requests(q_nope, latent_cache, rope_cache, lengths, **options):
        keys, values = torch.einsum("hdl,tl->thd", weight, latent).tensor_split([nope], -1)
        scores = torch.einsum("shd,thd->sht", q_nope[rows].double(), keys) + q_rope[rows].double() @ rope.T
        weights, lse[rows] = _softmax(scale * scores + mask, sinks)
        out[rows] = torch.einsum("sht,thd->shd", weights, values)
    return out, lse


def quantize(latent: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and scales of an FP8 cache. This definition is in float32, since its bytes are the result."""
    groups = latent.float().unflatten(-1, (-1, 128))
    scales = (groups.abs().amax(-1, keepdim=True) / 448).clamp(min=2.0**-126)
    codes = (groups / scales).where(scales.isfinite(), 0).to(torch.float8_e4m3fn)
    return codes.flatten(-2), scales.where(scales.isfinite(), torch.nan).flatten(-2)


def index_scores(
    q: Tensor,
    weights: Tensor,
    key_cache: Tensor,
    lengths: Tensor,
    *,
    key_scales: Tensor | None = None,
    key_starts: Tensor | None = None,
    key_ends: Tensor | None = None,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    first_key: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Every query's score of every position, and that key's slot, which is -1 if the query does not see it."""
    scores = q.new_zeros(*q.shape[:-2], max(lengths.tolist(), default=0), dtype=torch.float64)
    slots, page_size = torch.full_like(scores, -1, dtype=torch.int64), key_cache.shape[1]
    for request, length in enumerate(lengths.tolist()):
        rows = request if cu_seqlens_q is None else slice(*cu_seqlens_q[request : request + 2].tolist())
        keys = torch.arange(length, device=q.device)[0 if first_key is None else first_key[request] :]
        at = (request, keys) if block_table is None else (block_table[request, keys // page_size], keys % page_size)
        products = q[rows].double() @ key_cache[at].double().T
        sums = (products.relu() * weights[rows].double()[..., None]).sum(1)
        scores[rows][:, keys] = sums if key_scales is None else sums * key_scales[at]
        seen = (keys <= torch.arange(length - len(sums), length, device=q.device)[:, None]) | (not causal)
        seen &= keys >= (0 if key_starts is None else key_starts[rows][:, None])
        seen &= keys < (length if key_ends is None else key_ends[rows][:, None])
        slots[rows][:, keys] = torch.where(seen, at[0] * page_size + at[1], -1)
    return scores, slots


def index_topk(
    q: Tensor,
    weights: Tensor,
    key_cache: Tensor,
    lengths: Tensor,
    k: int,
    return_positions: bool = False,
    **options: Any,
) -> Tensor:
    scores, slots = index_scores(q, weights, key_cache, lengths, **options)
    out = slots.new_full((*slots.shape[:-1], k), -1, dtype=torch.int32)
    for query in torch.ones(slots.shape[:-1]).nonzero().tolist():
        seen = (slots[*query] >= 0).nonzero()[:, 0]
        chosen = seen[(-scores[*query][seen]).sort(stable=True).indices[:k]].sort().values  # NaN sorts last
        out[*query, : len(chosen)] = chosen if return_positions else slots[*query][chosen]
    return out


def v4_rows(cache: Tensor, dtype: torch.dtype) -> Tensor:
    """The 512 features of each slot, from the bytes `[pages, page_size, 584 or 528]` of FlashMLA's V4 or V4.1 cache."""
    _, tokens, size = cache.shape
    if size == 528:
        codes, exponents, rest = cache.flatten(0, 1).split([512, 16, 0], 1)
    else:
        rows, scales = cache.flatten(1).split([tokens * 576, tokens * 8], 1)
        (codes, rest), exponents = rows.reshape(-1, 576).split([448, 128], 1), scales.reshape(-1, 8)[:, :7]
    scales = (2 ** (exponents.double() - 127)).repeat_interleave(codes.shape[1] // exponents.shape[1], 1)
    values = codes.view(torch.float8_e4m3fn).double() * scales
    return values if size == 528 else torch.cat([values, rest.contiguous().view(dtype).double()], 1)
