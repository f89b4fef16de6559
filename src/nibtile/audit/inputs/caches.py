"""Arguments of MLA attention whose unused memory is poisoned."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

LIMITS = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 1e-5}
FULL = (512, 64)
SMALL = (128, 32)  # the narrowest that every tier has a kernel for


def problem(
    device: torch.device | str,
    lengths: Sequence[int],
    queries: int | list[int] = 1,
    heads: int = 4,
    widths: tuple[int, int] = SMALL,
    page_size: int | None = 16,
    dtype: torch.dtype = torch.bfloat16,
    capacity: int | None = None,
    first_key: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Arguments with NaN in every unused slot and garbage in every unused table entry.

    `queries` is S, or a list of counts to pack. A `page_size` of None is a contiguous cache.
    """
    batch, width, capacity = len(lengths), sum(widths), capacity or max(lengths, default=0) + 3
    arguments: dict[str, Any] = {"lengths": torch.tensor(lengths, dtype=torch.int32), "scale": 2.5 * width**-0.5}
    size = page_size or capacity
    per_request = -(-capacity // size)
    pages = torch.randperm(batch * per_request) if page_size else torch.arange(batch)
    filled = torch.arange(per_request * size) < arguments["lengths"][:, None]
    if first_key is not None:
        arguments["first_key"] = torch.tensor(first_key, dtype=torch.int32)
        filled &= torch.arange(per_request * size) >= arguments["first_key"][:, None]
    filled = filled.view(batch * per_request, size)
    cache = torch.empty(batch * per_request, size, width)
    cache[pages] = torch.randn_like(cache).masked_fill(~filled[..., None], torch.nan)
    if page_size:
        garbage = torch.randint(-(2**31), 2**31, pages.shape)
        arguments["block_table"] = pages.where(filled.any(1), garbage).view(batch, per_request).int()
    if isinstance(queries, list):
        arguments["cu_seqlens_q"] = torch.tensor([0, *queries]).cumsum(0).int()
    q = torch.randn(*([sum(queries)] if isinstance(queries, list) else [batch, queries]), heads, width)

    arguments = {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}
    arguments["q_latent"], arguments["q_rope"] = q.to(device, dtype).split(widths, -1)
    arguments["latent_cache"], arguments["rope_cache"] = cache.to(device, dtype).split(widths, -1)
    return arguments


def fp8_views(buffer: Tensor, latent_width: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """The three tensors of an FP8 cache in one buffer of bytes, in FlashMLA's order."""
    scales_end = latent_width + latent_width // 32
    return {
        "latent_cache": buffer[..., :latent_width].view(torch.float8_e4m3fn),
        "latent_scales": buffer[..., latent_width:scales_end].view(torch.float32),
        "rope_cache": buffer[..., scales_end:].view(dtype),
    }


def in_fp8(arguments: dict[str, Any], one_buffer: bool = True) -> dict[str, Any]:
    """The same problem on an FP8 cache, whose groups have unlike scales. Unused codes and scales are NaN."""
    latent, rope = arguments["latent_cache"].cpu(), arguments["rope_cache"].cpu()
    groups = latent.float().unflatten(2, (-1, 128))
    scales = (0.01 + 0.03 * torch.rand(groups.shape[:3])).where(groups[..., 0].isfinite(), torch.nan)
    codes = (groups * 40).flatten(2).to(torch.float8_e4m3fn)
    parts = {"latent_cache": codes, "latent_scales": scales, "rope_cache": rope}
    device = arguments["rope_cache"].device
    if not one_buffer:
        return arguments | {name: each.contiguous().to(device) for name, each in parts.items()}
    buffer = torch.cat([each.contiguous().view(torch.uint8) for each in parts.values()], 2).to(device)
    return arguments | fp8_views(buffer, latent.shape[2], rope.dtype)


def with_indices(arguments: dict[str, Any], topk: int) -> dict[str, Any]:
    """Each query sees its own random slots, of which some are -1 and some repeat. The first query sees none."""
    filled = arguments["latent_cache"].float().isfinite().all(2).flatten().nonzero().flatten().cpu()
    indices = filled[torch.randint(len(filled), (*arguments["q_rope"].shape[:-2], topk))]
    indices.masked_fill_(torch.rand(indices.shape) < 0.2, -1).view(-1, topk)[0] = -1
    return arguments | {"indices": indices.int().to(arguments["q_rope"].device)}


def v4_cache(pages: int, tokens: int, size: int) -> Tensor:
    """Random bytes `[pages, tokens, 1, size]` in FlashMLA's layout of 584 or 528, with unlike scales."""
    codes = (40 * torch.randn(pages, tokens, 512)).to(torch.float8_e4m3fn).view(torch.uint8)
    exponents = torch.randint(120, 123, (pages, tokens, 16), dtype=torch.uint8)
    if size == 528:
        return torch.cat([codes, exponents], 2)[:, :, None]
    rows = torch.cat([codes[..., :448], torch.randn(pages, tokens, 64).bfloat16().view(torch.uint8)], 2)
    exponents[..., 7] = 255
    return torch.cat([rows.flatten(1), exponents[..., :8].flatten(1)], 1).view(pages, tokens, 1, size)
