"""The adapters of MLA attention."""

from typing import Any

import torch
from torch import Tensor

from nibtile import compat
from nibtile.audit.inputs.caches import LIMITS, SMALL, v4_cache
from nibtile.audit.trial import Trial
from nibtile.audit.trials.mla import attention
from nibtile.compat.flash_mla_v4 import ARGUMENTS
from nibtile.mla import reference


def flash_mla(device: torch.device) -> Trial:
    given = attention(device, heads=16).arguments

    def definition(q: Tensor, k_cache: Tensor, block_table: Tensor, cache_seqlens: Tensor, head_dim_v: int) -> Any:
        (q_latent, q_rope), (latent, rope) = q.split(SMALL, -1), k_cache[:, :, 0].split(SMALL, -1)
        out, lse = reference.attention(
            q_latent, q_rope, latent, rope, cache_seqlens, scale=q.shape[3] ** -0.5, block_table=block_table
        )
        return out, lse.mT.where(lse.mT.isfinite(), torch.inf)

    arguments = {
        "q": torch.cat([given["q_latent"], given["q_rope"]], -1),
        "k_cache": torch.cat([given["latent_cache"], given["rope_cache"]], -1)[:, :, None],
        "block_table": given["block_table"],
        "cache_seqlens": given["lengths"],
        "head_dim_v": SMALL[0],
    }
    batched = dict.fromkeys(("q", "block_table", "cache_seqlens"), 0)
    return Trial(compat.flash_mla.flash_mla_with_kvcache, definition, arguments, LIMITS[torch.bfloat16], batched)


def flash_mla_sparse(device: torch.device, heads: int = 16, topk: int = 70, widths: tuple[int, int] = SMALL) -> Trial:
    given = attention(device, heads=heads, widths=widths, topk=topk, sinks=True).arguments

    def definition(q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int, **others: Tensor) -> Any:
        lengths = others["topk_length"]
        inputs: Any = *q[:, None].split(widths, 3), *kv.split(widths, 2), lengths
        options: Any = {"indices": indices, "sinks": others["attn_sink"], "topk_length": lengths[:, None]}
        out, lse = (each[:, 0] for each in reference.attention(*inputs, scale=sm_scale, **options))
        scores = sm_scale * q.double() @ kv[indices[:, 0], 0].double().mT
        is_seen = (indices >= 0) & (torch.arange(topk, device=q.device) < lengths[:, None, None])
        return out, scores.where(is_seen, -torch.inf).amax(2), lse.where(lse.isfinite(), torch.inf)

    arguments = {
        "q": torch.cat([given["q_latent"], given["q_rope"]], -1)[:, 0],
        "kv": torch.cat([given["latent_cache"], given["rope_cache"]], -1).flatten(0, 1)[:, None],
        "indices": given["indices"],
        "sm_scale": given["scale"],
        "d_v": widths[0],
        "attn_sink": given["sinks"],
        "topk_length": given["topk_length"][:, 0],
    }
    batched = dict.fromkeys(("q", "indices", "topk_length"), 0)
    return Trial(compat.flash_mla.flash_mla_sparse_fwd, definition, arguments, LIMITS[torch.bfloat16], batched)


def flash_mla_v4(device: torch.device, sizes: tuple[int, int] = (584, 584), heads: int = 4, queries: int = 1) -> Trial:
    """`sizes` are the two caches' bytes a token."""

    def definition(q: Tensor, attn_sink: Tensor, **others: Any) -> Any:
        keys, chosen, first = [], [], 0
        for names in ARGUMENTS:
            cache, indices, lengths = (others[name] for name in names)
            is_seen = (indices >= 0) & (torch.arange(indices.shape[2], device=q.device) < lengths[:, None, None])
            keys.append(reference.v4_rows(cache[:, :, 0], q.dtype))
            chosen.append((indices + first).where(is_seen, -1))
            first += len(keys[-1])
        rows, options = torch.cat(keys)[None], {"indices": torch.cat(chosen, 2), "sinks": attn_sink}
        out, lse = reference.attention(q, q[..., :0], rows, rows[..., :0], lengths, scale=512**-0.5, **options)
        return out, lse.mT.where(lse.mT.isfinite(), torch.inf)

    made = {"q": 2 * torch.randn(3, queries, heads, 512).bfloat16(), "attn_sink": 3 * torch.randn(heads)}
    for names, size, (pages, tokens), topk in zip(ARGUMENTS, sizes, [(3, 16), (20, 2)], (20, 50), strict=True):
        indices, lengths = torch.randint(-1, pages * tokens, (3, queries, topk)), torch.randint(topk + 1, (3,))
        made |= zip(names, (v4_cache(pages, tokens, size), indices.int(), lengths.int()), strict=True)
    arguments: dict[str, Any] = {name: each.to(device) for name, each in made.items()}
    arguments |= {"block_table": None, "cache_seqlens": None, "head_dim_v": 512, "is_fp8_kvcache": True}
    batched = dict.fromkeys(("q", *ARGUMENTS[0][1:], *ARGUMENTS[1][1:]), 0)
    return Trial(compat.flash_mla.flash_mla_with_kvcache, definition, arguments, LIMITS[torch.bfloat16], batched)


def lane_mla(device: torch.device, heads: int = 16) -> Trial:
    (latent, rope), groups, tokens = SMALL, sum(SMALL) // 8, 192

    def operator(**arguments: Tensor) -> Tensor:
        compat.lane_mla.create_mla_kernel(len(arguments["Q"]), tokens, heads, latent, rope, 1)(*arguments.values())
        return arguments["Output"]

    def definition(Q: Tensor, KV_cache: Tensor, block_tables: Tensor, cache_pos: Tensor, Output: Tensor) -> Tensor:
        q, cache = Q.permute(0, 3, 1, 2, 4).flatten(3), KV_cache.transpose(1, 2).reshape(-1, 64, 8 * groups)
        table = block_tables + tokens // 64 * torch.arange(len(Q), device=Q.device)[:, None]
        (q_latent, q_rope), (latents, ropes) = q.split(SMALL, -1), cache.split(SMALL, -1)
        out, _ = reference.attention(
            q_latent, q_rope, latents, ropes, cache_pos, scale=sum(SMALL) ** -0.5, block_table=table
        )
        return torch.nn.functional.pad(out, (0, rope)).unflatten(3, (groups, 8)).permute(0, 2, 3, 1, 4)

    made = {
        "Q": torch.randn(3, heads, groups, 1, 8).half(),
        "KV_cache": torch.randn(3, groups, tokens, 8).half(),
        "block_tables": torch.rand(3, tokens // 64).argsort().int(),
        "cache_pos": torch.randint(1, tokens + 1, (3,)).int(),
        "Output": torch.ones(3, heads, groups, 1, 8).half(),
    }
    arguments = {name: each.to(device) for name, each in made.items()}
    return Trial(operator, definition, arguments, LIMITS[torch.float16], dict.fromkeys(made, 0), ("Output",))
