"""Reading and writing the cache's rows."""

import torch
from torch import Tensor

from nibtile.mla.params import SCALE_GROUP, AppendParams, AttentionParams, GatherParams, Paging, stored_fp8
from nibtile.runtime.integers import row_passes
from nibtile.runtime.slots import redirected


def locate(
    cache: Tensor, table: Tensor | None, paging: Paging, requests: Tensor, keys: Tensor
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """An index of the cache for `keys [requests or 1, count]`, and which of them it has."""
    (pages, tokens), outer, inner = cache.shape[:2], requests[:, None], keys
    if table is not None:
        entries, offsets = table[outer, inner // paging.page_size].long(), inner % paging.page_size
        if paging.mode == "slabs":
            inner = entries.clamp(-1, tokens) * paging.page_size + offsets
        elif paging.mode == "slots":
            outer, inner = entries // tokens, entries % tokens
        else:
            outer, inner = entries, offsets
    at = outer.clamp(0, pages - 1), inner.clamp(0, tokens - 1)
    return at, (at[0] == outer) & (at[1] == inner)


def e4m3_values(codes: Tensor) -> Tensor:
    """Bytes in float32. A look-up is several times as fast as a CPU's conversion."""
    values = torch.arange(256, dtype=torch.uint8, device=codes.device).view(torch.float8_e4m3fn).float()
    return values.index_select(0, codes.flatten().int()).view(codes.shape)


def gather(
    params: AttentionParams, requests: Tensor, keys: Tensor, firsts: Tensor, ends: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Float32 latent and rope rows `[requests, keys, width]`, and which exist. The others are zeros."""
    at, present = locate(params.latent_cache, params.table, params.paging, requests, keys[None])
    present = present & (keys >= firsts[:, None]) & (keys < ends[:, None])
    rope = params.rope_cache[at].flatten(2)
    if params.latent_scales is None:
        latent = params.latent_cache[at].flatten(2)
    else:
        groups = e4m3_values(params.latent_cache[at]).view(*present.shape, -1, SCALE_GROUP)
        latent = groups.mul_(params.latent_scales[at][..., None]).flatten(2).to(rope.dtype)
    if latent.is_cuda or not present.all():
        latent, rope = (rows.masked_fill_(~present[..., None], 0) for rows in (latent, rope))
    return latent.float(), rope.float(), present


def _quantize(latent: Tensor) -> tuple[Tensor, Tensor]:
    groups = latent.float().unflatten(1, (-1, SCALE_GROUP))
    amax = groups.abs().amax(2, keepdim=True)
    scales = (amax / torch.full_like(amax, 448)).clamp_(min=2.0**-126)  # a GPU would multiply by a number's reciprocal
    codes = (groups / scales).clamp_(-448, 448).where(amax.isfinite(), 0).to(torch.float8_e4m3fn)
    return codes.flatten(1).view(torch.uint8), scales.where(amax.isfinite(), torch.nan).flatten(1)


def append(params: AppendParams) -> None:
    latent, rope, slots, latent_cache, rope_cache, latent_scales = params
    if latent_scales is not None:
        latent_cache, rope_cache, latent_scales = stored_fp8(latent_cache, rope_cache, latent_scales, rope.dtype)
    pages, tokens, width = latent_cache.shape
    for some in row_passes(len(slots) if pages else 0, width):
        source, wanted, any_valid = redirected(slots[some], pages * tokens)
        at = wanted // tokens, wanted % tokens
        writes = [(rope_cache, rope[some][source])]
        if latent_scales is None:
            writes.append((latent_cache, latent[some][source]))
        else:
            writes += zip((latent_cache, latent_scales), _quantize(latent[some][source]), strict=True)
        for cache, rows in writes:
            cache[at] = rows.where(any_valid, cache[at])


def gather_rows(params: GatherParams) -> None:
    codes, exponents, rest, indices, lengths, first, out, slots = params
    (queries, topk), (pages, tokens, width) = indices.shape, codes.shape
    places, own = torch.arange(topk, device=out.device), slice(first, first + topk)
    present = (indices >= 0) & (indices < pages * tokens) & (True if lengths is None else places < lengths[:, None])
    slots[:, own] = (torch.arange(queries, device=out.device)[:, None] * out.shape[1] + first + places).where(
        present, -1
    )
    for some in row_passes(queries if pages else 0, topk * width):
        chosen = indices[some].clamp(0, pages * tokens - 1)
        at = chosen // tokens, chosen % tokens
        scales = exponents[at].view(torch.float8_e8m0fnu).float()[..., None]
        out[some, own, :width] = e4m3_values(codes[at]).unflatten(2, (exponents.shape[2], -1)).mul_(scales).flatten(2)
        out[some, own, width:] = rest[at]
