"""The argument checks that MLA's operators share."""

import torch
from torch import Tensor

from nibtile.mla.params import SCALE_GROUP
from nibtile.runtime.checks import FLOATS, INDICES, check_boundaries, check_count, check_output, check_tensor


def check_cache(
    latent_cache: Tensor,
    rope_cache: Tensor,
    latent_scales: Tensor | None,
    shape: tuple[int | str, ...],
    rope_width: int,
    like: Tensor,
) -> None:
    """`shape` is the latent cache's. `like` has the device, and the dtype of all that is not FP8."""
    if latent_scales is None and isinstance(latent_cache, Tensor) and latent_cache.dtype == torch.float8_e4m3fn:
        raise TypeError("latent_scales is None, but must be a tensor when latent_cache is FP8")
    dtype = like.dtype if latent_scales is None else torch.float8_e4m3fn
    check_tensor("latent_cache", latent_cache, shape, (dtype,), like.device)
    pages, tokens, width = latent_cache.shape
    if tokens == 0 and shape[1] == "page_size":
        raise ValueError(f"latent_cache has shape {list(latent_cache.shape)}, but a page must hold a token")
    check_tensor("rope_cache", rope_cache, (pages, tokens, rope_width), (like.dtype,), like.device)
    if latent_scales is not None:
        if width % SCALE_GROUP:
            raise ValueError(f"latent_cache has {width} features, but must have a multiple of {SCALE_GROUP} in FP8")
        groups = width // SCALE_GROUP
        check_tensor("latent_scales", latent_scales, (pages, tokens, groups), (torch.float32,), like.device)


def typed_cache(
    latent_cache: Tensor, rope_cache: Tensor, latent_scales: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """An FP8 cache may come as three tensors of bytes. Any other is returned as it is."""
    if not isinstance(latent_scales, Tensor) or latent_scales.dtype != torch.uint8:
        return latent_cache, rope_cache, latent_scales
    parts = (
        ("latent_cache", latent_cache, 1),
        ("rope_cache", rope_cache, dtype.itemsize),
        ("latent_scales", latent_scales, 4),
    )
    for name, part, size in parts:
        check_tensor(name, part, ("pages", "page_size", "bytes"), (torch.uint8,))
        if part.stride(2) != 1 or any(each % size for each in (part.shape[2], part.stride(0), part.stride(1))):
            layout = f"shape {list(part.shape)} and strides {part.stride()}"
            raise ValueError(f"{name} has {layout}, but must hold whole items of {size} bytes")
    return latent_cache.view(torch.float8_e4m3fn), rope_cache.view(dtype), latent_scales.view(torch.float32)


def check_writable(latent_cache: Tensor, rope_cache: Tensor, latent_scales: Tensor | None) -> None:
    for name, cache in {"latent_cache": latent_cache, "rope_cache": rope_cache, "latent_scales": latent_scales}.items():
        if cache is not None:
            check_output(name, cache, cache.shape, (cache.dtype,), cache)
    # Inductor would copy the whole buffer for each type, and that of torch 2.11 copies it back wrongly.
    if not torch.compiler.is_compiling() or latent_scales is None or latent_scales.dtype == torch.uint8:
        return
    if latent_scales.stride(1) * 4 == latent_cache.stride(1):
        raise TypeError("latent_scales shares the cache's buffer, so under torch.compile all three views must be uint8")


def check_queries(name: str, q: Tensor, q_rope: Tensor, width: str, packed: bool) -> None:
    check_tensor(name, q, ("tokens", "H", width) if packed else ("B", "S", "H", width), FLOATS)
    check_tensor("q_rope", q_rope, (*q.shape[:-1], "R"), (q.dtype,), q.device)
    if q.shape[-1] == 0:
        raise ValueError(f"{name} has shape {list(q.shape)}, but must have at least one feature")
    check_count("the number of queries times heads", q.numel() // q.shape[-1])


def check_keys(
    q_rope: Tensor,
    latent_width: int,
    latent_cache: Tensor,
    rope_cache: Tensor,
    latent_scales: Tensor | None,
    lengths: Tensor | None,
    block_table: Tensor | None,
    first_key: Tensor | None,
    cu_seqlens_q: Tensor | None,
    indices: Tensor | None,
    topk_length: Tensor | None,
) -> None:
    """Check the cache, and all that says which of its rows a query sees."""
    pool = ("B", "T") if block_table is None and indices is None else ("pages", "page_size")
    check_cache(latent_cache, rope_cache, latent_scales, (*pool, latent_width), q_rope.shape[-1], q_rope)
    if indices is None:
        if topk_length is not None:
            raise ValueError("topk_length is given, but must be None without indices")
        return check_requests(
            "latent_cache", latent_cache, q_rope.shape[0], lengths, block_table, first_key, cu_seqlens_q
        )
    if cu_seqlens_q is not None:
        check_boundaries("cu_seqlens_q", cu_seqlens_q, q_rope.device)
    check_tensor("indices", indices, (*q_rope.shape[:-2], "topk"), INDICES, q_rope.device)
    check_count("topk", indices.shape[-1])
    if topk_length is not None:
        check_tensor("topk_length", topk_length, indices.shape[:-1], INDICES, q_rope.device)
    check_count("pages * page_size", latent_cache.shape[0] * latent_cache.shape[1])
    if first_key is not None:
        raise ValueError("first_key is given, but must be None with indices, which name slots and not positions")


def check_requests(
    name: str,
    cache: Tensor,
    batch: int,
    lengths: Tensor | None,
    block_table: Tensor | None,
    first_key: Tensor | None,
    cu_seqlens_q: Tensor | None,
) -> None:
    """What says which rows of a checked cache each request has. `batch` is the queries' first size."""
    if cu_seqlens_q is not None:
        check_boundaries("cu_seqlens_q", cu_seqlens_q, cache.device)
        batch = cu_seqlens_q.shape[0] - 1
    check_tensor("lengths", lengths, (batch,), INDICES, cache.device)
    if block_table is None:
        check_tensor(name, cache, (batch, "T", cache.shape[2]), (cache.dtype,))
        check_count("the cache's length", cache.shape[1])
    else:
        if cache.shape[1] == 0:
            raise ValueError(f"{name} has shape {list(cache.shape)}, but a page must hold a token")
        check_tensor("block_table", block_table, (batch, "max_pages"), INDICES, cache.device)
        check_count("max_pages * page_size", block_table.shape[1] * cache.shape[1])
        check_count("the number of pages", cache.shape[0], 2**31 - 1)
    if first_key is not None:
        check_tensor("first_key", first_key, (batch,), INDICES, cache.device)


def check_sinks(sinks: Tensor | None, q: Tensor, name: str = "sinks") -> None:
    if sinks is not None:
        check_tensor(name, sinks, (q.shape[-2],), FLOATS, q.device)


def check_scale(name: str, scale: float) -> None:
    if not isinstance(scale, (float, int)):
        raise TypeError(f"{name} is a {type(scale).__name__}, but must be a number")


def check_bound(name: str, bound: int | None) -> None:
    if bound is not None and not isinstance(bound, (int, torch.SymInt)):
        raise TypeError(f"{name} is a {type(bound).__name__}, but must be an int or None")
    if bound is not None and bound < 0:
        raise ValueError(f"{name} is {bound}, but must not be negative")
