"""FlashMLA's decode interface."""

import math
from typing import Any

import torch
from torch import Tensor

from nibtile import mla
from nibtile.mla.checks import check_scale
from nibtile.mla.params import SCALE_GROUP
from nibtile.runtime.checks import FLOATS, INDICES, check_output, check_tensor
from nibtile.runtime.plans import planned

__all__ = ["flash_mla_with_kvcache", "get_mla_metadata"]

_BYTES = (torch.float8_e4m3fn, torch.uint8, torch.int8)
_REFUSED = [
    "attn_sink",
    "extra_k_cache",
    "extra_indices_in_kvcache",
    "topk_length",
    "extra_topk_length",
    "enable_batch_invariant",
]


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Two placeholders: nibtile plans on the device, inside each call.

    They are small int32 tensors, beside `cache_seqlens` if that is given, so that callers can copy them into buffers.
    """
    lengths = args[0] if args else kwargs.get("cache_seqlens")
    device, batch = (lengths.device, lengths.numel()) if isinstance(lengths, Tensor) else (None, 0)
    return torch.zeros(1, 8, dtype=torch.int32, device=device), torch.zeros(batch + 1, dtype=torch.int32, device=device)


def _split_cache(cache: Tensor, latent: int, is_fp8: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Views of the latent features, the rope features and the scales."""
    if not is_fp8:
        return cache[..., :latent], cache[..., latent:], None
    codes, scales, rope = cache.view(torch.uint8).tensor_split([latent, latent + latent // SCALE_GROUP * 4], -1)
    return codes, rope, scales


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
    attn_sink: None = None,
    extra_k_cache: None = None,
    extra_indices_in_kvcache: None = None,
    topk_length: None = None,
    extra_topk_length: None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attention over a paged cache whose first `head_dim_v` features are also the values.

    Args:
        q: `[B, S, H, D]`.
        k_cache: `[pages, page_size, H_kv, D]`, where H_kv divides H. With `is_fp8_kvcache` it holds bytes: for each
            token the e4m3 values, a float32 scale for each 128 of them, and the rope features in `q`'s dtype.
        block_table: `[B, max_pages]`.
        cache_seqlens: `[B]`.
        tile_scheduler_metadata: unused, as `num_splits` is.
        softmax_scale: D^-0.5 by default.
        indices: `[B, S, topk]`, each query's slots or -1. Then the table, the lengths and `causal` are unused.
        out: where to write the output.

    The other arguments are refused, unless they have their defaults.

    Returns:
        The output `[B, S, H, head_dim_v]` and the log-sum-exp `[B, H, S]`, which is +inf for a row with no keys.
    """
    others = attn_sink, extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length
    for name, value in zip(_REFUSED, (*others, enable_batch_invariant or None), strict=True):
        if value is not None:
            raise NotImplementedError(f"{name} is not supported")
    check_tensor("q", q, ("B", "S", "H", "D"), FLOATS)
    (batch, _, heads, width), latent = q.shape, head_dim_v
    if not isinstance(latent, int) or not 0 < latent <= width or (is_fp8_kvcache and latent % SCALE_GROUP):
        multiple = f" and a multiple of {SCALE_GROUP}" if is_fp8_kvcache else ""
        raise ValueError(f"head_dim_v is {latent!r}, but must be a whole number from 1 to {width}{multiple}")
    if is_fp8_kvcache and latent == width == 512:  # one of them has the size of the layout below, and other scales
        raise NotImplementedError("with D = 512, an FP8 k_cache has DeepSeek-V4's layouts, which are not supported")
    token = latent + latent // SCALE_GROUP * 4 + (width - latent) * q.element_size() if is_fp8_kvcache else width
    shape, dtypes = ("pages", "page_size", "H_kv", token), _BYTES if is_fp8_kvcache else (q.dtype,)
    check_tensor("k_cache", k_cache, shape, dtypes, q.device)
    key_heads = k_cache.shape[2]
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"k_cache has {key_heads} heads, but that must divide the {heads} of q")
    if indices is None:
        check_tensor("block_table", block_table, (batch, "max_pages"), INDICES, q.device)
        check_tensor("cache_seqlens", cache_seqlens, (batch,), INDICES, q.device)
    scale = width**-0.5 if softmax_scale is None else softmax_scale
    check_scale("softmax_scale", scale)

    if out is not None:
        check_output("out", out, (*q.shape[:3], latent), (q.dtype,), q)

    outs, lses, size = [], [], heads // key_heads
    for head, group in enumerate(q.tensor_split(key_heads, 2) if key_heads > 1 else [q]):
        latent_cache, rope_cache, scales = _split_cache(k_cache[:, :, head], latent, is_fp8_kvcache)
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
        )
        outs.append(part)
        lses.append(lse)
    lse = lses[0] if key_heads == 1 else torch.cat(lses, 2)
    if out is None:
        out = outs[0] if key_heads == 1 else torch.cat(outs, 2)
    return out, lse.mT.contiguous().nan_to_num(math.nan, math.inf, math.inf)
