"""The public operator that chooses sparse attention's keys: check, allocate, call the op."""

import torch
from torch import Tensor

from nibtile.mla.checks import check_bound, check_requests
from nibtile.mla.params import IndexParams, index_topk_op
from nibtile.runtime.checks import FLOATS, INDICES, MAX_COUNT, check_count, check_output, check_tensor
from nibtile.runtime.plans import planned

MOST_HEADS = 128
MOST_FEATURES = 128
MOST_KEYS = 2**24


@planned
def index_topk(
    q: Tensor,
    weights: Tensor,
    key_cache: Tensor,
    lengths: Tensor,
    k: int,
    *,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    first_key: Tensor | None = None,
    key_starts: Tensor | None = None,
    key_ends: Tensor | None = None,
    key_scales: Tensor | None = None,
    max_length: int | None = None,
    return_positions: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Each query's k keys of the highest score, `sum(weights[h] * relu(q[h] . key) for h in heads)`.

    Ties go to the earlier key, and a NaN score is the lowest. There is no gradient. The arguments not named here are
    `attention`'s.

    Args:
        q: `[B, S, H, D]`, or `[tokens, H, D]` with `cu_seqlens_q`. H and D are at most 128. With an FP8 cache it may
            be e4m3, with its scales in the weights.
        weights: `q.shape[:-1]`, of any sign.
        key_cache: `[pages, page_size, D]` with `block_table`, and `[B, T, D]` without.
        key_starts: `q.shape[:-2]`. Each query's keys before that position are hidden too.
        key_ends: the same for the keys from that position on.
        key_scales: float32 `key_cache.shape[:2]` and not negative, which makes `key_cache` an e4m3 one.
        max_length: a bound on `lengths`, by default what the table or the cache can hold, and at most 2^24. It sizes
            the workspace, so the result for a longer request is undefined.
        return_positions: name the keys by their positions in the request, and not by their slots.

    Returns:
        int32 `[B, S, k]` or `[tokens, k]`: the slots, as `attention` takes them for `indices`, in the keys' order. A
        query that sees fewer than k keys has -1 after them.
    """
    fp8 = () if key_scales is None else (torch.float8_e4m3fn,)
    check_tensor("q", q, ("B", "S", "H", "D") if cu_seqlens_q is None else ("tokens", "H", "D"), FLOATS + fp8)
    (*queries, heads, width), device = q.shape, q.device
    if not (0 < heads <= MOST_HEADS and 0 < width <= MOST_FEATURES):
        raise ValueError(f"q has shape {list(q.shape)}, but must have 1 to {MOST_HEADS} heads and features")
    check_count("the number of queries times heads", q.numel() // width)
    check_tensor("weights", weights, q.shape[:-1], FLOATS, device)
    if not isinstance(k, (int, torch.SymInt)):
        raise TypeError(f"k is a {type(k).__name__}, but must be an int")
    check_bound("k", k)
    check_count("k", k)
    check_bound("max_length", max_length)

    if not fp8 and isinstance(key_cache, Tensor) and key_cache.dtype == torch.float8_e4m3fn:
        raise TypeError("key_scales is None, but must be a tensor when key_cache is FP8")
    check_tensor("key_cache", key_cache, ("pages", "page_size", width), fp8 or (q.dtype,), device)
    check_requests("key_cache", key_cache, q.shape[0], lengths, block_table, first_key, cu_seqlens_q)
    if fp8:
        check_tensor("key_scales", key_scales, key_cache.shape[:2], (torch.float32,), device)
    for name, bounds in {"key_starts": key_starts, "key_ends": key_ends}.items():
        if bounds is not None:
            check_tensor(name, bounds, queries, INDICES, device)
    if not return_positions:
        check_count("pages * page_size", key_cache.shape[0] * key_cache.shape[1])
    if out is None:
        out = q.new_empty((*queries, k), dtype=torch.int32)
    check_output("out", out, (*queries, k), (torch.int32,), q)

    def batched(rows: Tensor) -> Tensor:
        return rows if cu_seqlens_q is None else rows[None]

    # Triton has no FP8 type on some GPUs.
    q, key_cache = (each.view(torch.uint8) if each.dtype in fp8 else each for each in (q, key_cache))
    starts, ends = (None if each is None else batched(each) for each in (key_starts, key_ends))
    inputs = batched(q.detach()), batched(weights.detach()), key_cache.detach(), key_scales, lengths, block_table
    options = causal, MAX_COUNT if max_length is None else max_length, not return_positions
    params = IndexParams(*inputs, first_key, cu_seqlens_q, starts, ends, *options, batched(out))
    check_count("a request's capacity, or max_length", params.width, MOST_KEYS)
    index_topk_op(params)
    return out
