"""Arguments of `mla.index_topk` whose unused memory is poisoned."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nibtile.audit.inputs import caches

FP8 = torch.float8_e4m3fn


def problem(
    device: torch.device | str,
    lengths: Sequence[int],
    queries: int | list[int] = 1,
    k: int = 16,
    heads: int = 4,
    width: int = 128,
    page_size: int | None = 16,
    dtype: torch.dtype = torch.bfloat16,
    whole: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """As `caches.problem`. With `whole` numbers every tier's scores are exact, and many of them tie."""
    arguments = caches.problem(device, lengths, queries, heads, (width, 0), page_size, torch.float32, **options)
    q, keys = arguments.pop("q_latent"), arguments.pop("latent_cache")
    weights = torch.randn(q.shape[:-1]).to(device)
    scales = 2 ** torch.randn(keys.shape[:2]).clamp(-2, 2).to(device)
    if whole:
        q, keys, weights, scales = q.round(), keys.round(), (2 * weights).round(), 2 ** scales.log2().round()
    arguments = {name: each for name, each in arguments.items() if name not in ("q_rope", "rope_cache", "scale")}
    arguments |= {"q": q.to(dtype), "weights": weights, "key_cache": keys.to(dtype), "k": k}
    if dtype == FP8:
        arguments |= by_page(arguments["key_cache"], scales.where(keys[..., 0].isfinite(), torch.nan))
    return arguments


def by_page(codes: Tensor, scales: Tensor) -> dict[str, Tensor]:
    """Views of one buffer, in which a page has its keys and then their scales. That needs whole words of codes."""
    if codes.shape[1] * codes.shape[2] % 4 or codes.numel() == 0:
        return {"key_cache": codes, "key_scales": scales}
    parts = codes.flatten(1).view(torch.uint8), scales.view(torch.uint8)
    buffer = torch.cat(parts, 1).split([each.shape[1] for each in parts], 1)
    return {"key_cache": buffer[0].view(FP8).view(codes.shape), "key_scales": buffer[1].view(torch.float32)}
