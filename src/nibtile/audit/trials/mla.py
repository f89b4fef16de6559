"""MLA's operators and their adapters."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nibtile import compat, mla
from nibtile.audit.inputs.caches import LIMITS, SMALL, in_fp8, problem, with_indices
from nibtile.audit.trial import Trial, random_parts
from nibtile.mla import reference

_BY_REQUEST = ("q_latent", "q_nope", "q_rope", "lengths", "block_table", "first_key", "indices", "out")


def _definition(function: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Any]:
    return lambda out=None, return_lse=False, **arguments: function(**arguments)[: 1 + return_lse]


def attention(
    device: torch.device,
    batch: int = 3,
    length: int = 150,
    queries: int = 1,
    heads: int = 4,
    widths: tuple[int, int] = SMALL,
    page_size: int | None = 64,
    dtype: torch.dtype = torch.bfloat16,
    packed: bool = False,
    left_padded: bool = False,
    fp8: bool = False,
    topk: int = 0,
    into_out: bool = False,
    **options: bool,
) -> Trial:
    """The last request has `length` keys, and the others any fewer."""
    lengths = [*torch.randint(0, length + 1, (batch - 1,)).tolist(), length]
    first_key = [int(each * torch.rand(()) / 2) for each in lengths] if left_padded else None
    counts = random_parts(batch * queries, batch) if packed else queries
    arguments = problem(device, lengths, counts, heads, widths, page_size, dtype, length + 3, first_key)
    arguments.update(options)
    arguments = in_fp8(arguments, one_buffer=False) if fp8 else arguments
    if topk:
        arguments = with_indices(arguments, topk) | {"lengths": None, "block_table": None}
    if into_out:
        arguments["out"] = torch.zeros_like(arguments["q_latent"])
    caches = () if page_size else ("latent_cache", "rope_cache", "latent_scales")
    batched = {} if packed else dict.fromkeys(_BY_REQUEST + caches, 0)
    return Trial(
        mla.attention, _definition(reference.attention), arguments, LIMITS[dtype], batched, ("out",) * into_out
    )


def prefill(device: torch.device, nope: int = 32, value: int = 32, **options: Any) -> Trial:
    trial = attention(device, **options)
    arguments = dict(trial.arguments)
    like = arguments.pop("q_latent")
    heads, latent = like.shape[-2:]
    arguments["q_nope"] = like.new_empty((*like.shape[:-1], nope)).normal_()
    arguments["kv_b_weight"] = like.new_empty((heads * (nope + value), latent)).normal_(std=latent**-0.5)
    arguments["scale"] = (nope + arguments["q_rope"].shape[-1]) ** -0.5
    definition = _definition(reference.prefill)
    return replace(trial, operator=mla.prefill, definition=definition, arguments=arguments, limit=2 * trial.limit)


def append(
    device: torch.device,
    tokens: int = 9,
    widths: tuple[int, int] = SMALL,
    dtype: torch.dtype = torch.bfloat16,
    fp8: bool = False,
) -> Trial:
    pool = tokens // 4 + 3, 8
    shapes: dict[str, tuple[int, ...]] = {"latent": (tokens, widths[0]), "rope": (tokens, widths[1])}
    shapes |= {"latent_cache": (*pool, widths[0]), "rope_cache": (*pool, widths[1])}
    arguments = {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}
    arguments = in_fp8(arguments, one_buffer=False) if fp8 else arguments
    arguments["slots"] = torch.randperm(pool[0] * pool[1])[:tokens].int().to(device)
    written = ("latent_cache", "rope_cache", "latent_scales")[: 2 + fp8]

    def operator(**arguments: Any) -> list[Tensor]:
        mla.append(**arguments)
        return [arguments[name] for name in written]

    def definition(latent: Tensor, rope: Tensor, slots: Tensor, **caches: Tensor) -> list[Tensor]:
        rows, *scales = reference.quantize(latent.cpu()) if fp8 else (latent,)
        return [
            caches[name].double().flatten(0, 1).index_put((slots,), new.to(slots.device).double()).unflatten(0, pool)
            for name, new in zip(written, (rows, rope, *scales), strict=True)
        ]

    return Trial(operator, definition, arguments, 0, dict.fromkeys(("latent", "rope", "slots"), 0), written)


def merge(
    device: torch.device, parts: int = 3, rows: int = 9, width: int = 128, dtype: torch.dtype = torch.bfloat16
) -> Trial:
    def definition(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
        return (outs * lses.double().softmax(0)[..., None]).sum(0), lses.double().logsumexp(0)

    arguments = {
        "outs": torch.randn(parts, rows, 4, width).to(device, dtype),
        "lses": torch.randn(parts, rows, 4).to(device),
    }
    return Trial(mla.merge, definition, arguments, LIMITS[dtype], {"outs": 1, "lses": 1})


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
