"""FlashMLA's interface for decode and for sparse prefill."""

import math
from typing import Any

import torch
from torch import Tensor

from nibtile import mla
from nibtile.compat import flash_mla_v4
from nibtile.mla.checks import check_keys, check_scale, check_sinks
from nibtile.mla.params import SCALE_GROUP, AttentionParams, attention_op, split_cache
from nibtile.runtime.autograd import without_backward
from nibtile.runtime.checks import BYTES, FLOATS, INDICES, check_count, check_output, check_tensor
from nibtile.runtime.plans import planned

__all__ = ["flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Two placeholders: nibtile plans on the device, inside each call.

    They are small int32 tensors, beside `cache_seqlens` if that is given, so that callers can copy them into buffers.
    """
    lengths = args[0] if args else kwargs.get("cache_seqlens")
    device, batch = (lengths.device, lengths.numel()) if isinstance(lengths, Tensor) else (None, 0)
    return torch.zeros(1, 8, dtype=torch.int32, device=device), torch.zeros(batch + 1, dtype=torch.int32, device=device)


def _as_flash_mla(lse: Tensor) -> Tensor:
    return lse.nan_to_num(math.nan, math.inf, math.inf)


@planned
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse attention over keys whose first `d_v` features are also the values.

    Args:
        q: `[S, H, D]`.
        kv: `[T, 1, D]`.
        indices: `[S, 1, topk]`. One below 0, or from T on, names no key.
        attn_sink: `[H]`, as `mla.attention`'s `sinks`.
        topk_length: `[S]`, how many of each query's indices count.
        out: where to write the output.

    Returns:
        The output `[S, H, d_v]`, and the largest scaled score and the log-sum-exp, both `[S, H]`. A row with no keys
        gives 0, -inf and +inf.
    """
    check_tensor("q", q, ("S", "H", "D"), FLOATS)
    queries, heads, width = q.shape
    check_tensor("kv", kv, ("T", 1, width), (q.dtype,), q.device)
    check_tensor("indices", indices, (queries, 1, "topk"), INDICES, q.device)
    if not isinstance(d_v, int) or not 0 < d_v <= width:
        raise ValueError(f"d_v is {d_v!r}, but must be a whole number from 1 to {width}")
    if topk_length is not None:
        check_tensor("topk_length", topk_length, (queries,), INDICES, q.device)
    check_count("the number of queries times heads", queries * heads)
    check_scale("sm_scale", sm_scale)
    check_sinks(attn_sink, q, "attn_sink")
    out = q.new_empty(queries, heads, d_v) if out is None else out
    check_output("out", out, (queries, heads, d_v), (q.dtype,), q)
    (q_latent, q_rope), caches = q[:, None].tensor_split([d_v], 3), split_cache(kv, d_v, False)
    check_keys(q_rope, d_v, *caches, None, None, None, None, indices, None)

    lse, max_logits = (q.new_empty((queries, 1, heads), dtype=torch.float32) for _ in range(2))
    seen, sinks = (topk_length, indices[:, 0], None, None), None if attn_sink is None else attn_sink.contiguous()
    results = out[:, None], lse, sinks, max_logits.fill_(-math.inf)
    attention_op(AttentionParams(q_latent, q_rope, *caches, *seen, sm_scale, False, False, "slots", *results))
    tied = [
        without_backward("compat.flash_mla", each, q, kv, attn_sink)
        for each in (out, max_logits[:, 0], _as_flash_mla(lse[:, 0]))
    ]
    return tied[0], tied[1], tied[2]


@planned
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object = None,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attention over a paged cache whose first `head_dim_v` features are also the values.

    Args:
        q: `[B, S, H, D]`.
        k_cache: `[pages, page_size, H_kv, D]`, where H_kv divides H. With `is_fp8_kvcache` it holds bytes: for each
            token the e4m3 values, a float32 scale for each 128 of them, and the rope features in `q`'s dtype.
            With D = 512 they have DeepSeek-V4's layout of 584 bytes or V4.1's of 528, and need `indices`.
        block_table: `[B, max_pages]`.
        cache_seqlens: `[B]`.
        tile_scheduler_metadata: unused, as `num_splits` is.
        softmax_scale: D^-0.5 by default.
        indices: `[B, S, topk]`, each query's slots or -1. Then the table, the lengths and `causal` are unused.
        attn_sink: `[H]`, as `mla.attention`'s `sinks`.
        extra_k_cache: a second cache of V4 or V4.1, whose keys `extra_indices_in_kvcache` names, in the same softmax.
        topk_length: `[B]`, how many of each query's indices count. `extra_topk_length` is the second cache's.
        out: where to write the output.
        enable_batch_invariant: refused, unless it is False.

    Returns:
        The output `[B, S, H, head_dim_v]` and the log-sum-exp `[B, H, S]`, which is +inf for a row with no keys.
    """
    if enable_batch_invariant:
        raise NotImplementedError("enable_batch_invariant is not supported")
    check_tensor("q", q, ("B", "S", "H", "D"), FLOATS)
    (batch, _, heads, width), latent = q.shape, head_dim_v
    if not isinstance(latent, int) or not 0 < latent <= width or (is_fp8_kvcache and latent % SCALE_GROUP):
        multiple = f" and a multiple of {SCALE_GROUP}" if is_fp8_kvcache else ""
        raise ValueError(f"head_dim_v is {latent!r}, but must be a whole number from 1 to {width}{multiple}")
    scale = width**-0.5 if softmax_scale is None else softmax_scale
    check_scale("softmax_scale", scale)
    check_sinks(attn_sink, q, "attn_sink")
    if out is not None:
        check_output("out", out, (*q.shape[:3], latent), (q.dtype,), q)

    extra: Any = extra_k_cache, extra_indices_in_kvcache, extra_topk_length
    has_extra = any(each is not None for each in extra)
    if is_fp8_kvcache and latent == width == flash_mla_v4.WIDTH:
        sources = [flash_mla_v4.source_of(flash_mla_v4.ARGUMENTS[0], q, k_cache, indices, topk_length)]
        if has_extra:
            sources.append(flash_mla_v4.source_of(flash_mla_v4.ARGUMENTS[1], q, *extra))
        results = flash_mla_v4.attend(q.flatten(0, 1), sources, scale, attn_sink)
        values, lse = (each.unflatten(0, q.shape[:2]) for each in results)
        return values if out is None else out.copy_(values), _as_flash_mla(lse.mT.contiguous())
    if has_extra:
        raise NotImplementedError("extra_k_cache is supported only beside an FP8 k_cache of DeepSeek-V4 or V4.1")
    if topk_length is not None:
        check_tensor("topk_length", topk_length, (batch,), INDICES, q.device)
        topk_length = topk_length[:, None].expand(q.shape[:2])
    token = latent + latent // SCALE_GROUP * 4 + (width - latent) * q.element_size() if is_fp8_kvcache else width
    shape, dtypes = ("pages", "page_size", "H_kv", token), BYTES if is_fp8_kvcache else (q.dtype,)
    check_tensor("k_cache", k_cache, shape, dtypes, q.device)
    key_heads = k_cache.shape[2]
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"k_cache has {key_heads} heads, but that must divide the {heads} of q")
    if indices is None:
        check_tensor("block_table", block_table, (batch, "max_pages"), INDICES, q.device)
        check_tensor("cache_seqlens", cache_seqlens, (batch,), INDICES, q.device)

    outs, lses, size = [], [], heads // key_heads
    for head, group in enumerate(q.tensor_split(key_heads, 2) if key_heads > 1 else [q]):
        latent_cache, rope_cache, scales = split_cache(k_cache[:, :, head], latent, is_fp8_kvcache)
        q_latent, q_rope = group.tensor_split([latent], -1)
        part, lse = mla.attention(
            q_latent,
            q_rope,
            latent_cache,
            rope_cache,
            cache_seqlens,
            scale=scale,
            block_table=block_table,
            causal=causal,
            return_lse=True,
            out=out if out is None or key_heads == 1 else out[:, :, head * size : (head + 1) * size],
            indices=indices,
            latent_scales=scales,
            sinks=None if attn_sink is None else attn_sink[head * size : (head + 1) * size],
            topk_length=topk_length,
        )
        outs.append(part)
        lses.append(lse)
    lse = lses[0] if key_heads == 1 else torch.cat(lses, 2)
    if out is None:
        out = outs[0] if key_heads == 1 else torch.cat(outs, 2)
    return out, _as_flash_mla(lse.mT.contiguous())
