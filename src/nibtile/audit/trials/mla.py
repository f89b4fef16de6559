"""MLA's operators."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nibtile import mla
from nibtile.audit.inputs import indexer
from nibtile.audit.inputs.caches import LIMITS, SMALL, in_fp8, problem, with_indices
from nibtile.audit.trial import Trial, random_parts
from nibtile.mla import reference

_BY_REQUEST = ("q_latent", "q_nope", "q_rope", "lengths", "block_table", "first_key", "indices", "topk_length", "out")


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
    sinks: bool = False,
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
    if sinks:
        arguments["sinks"] = (4 * torch.randn(heads)).to(device)
    if sinks and topk:
        arguments["topk_length"] = torch.randint(topk + 1, arguments["indices"].shape[:-1]).int().to(device)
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


def index_topk(
    device: torch.device,
    batch: int = 3,
    length: int = 150,
    queries: int = 1,
    k: int = 20,
    page_size: int | None = 64,
    packed: bool = False,
    left_padded: bool = False,
    bounded: bool = False,
    **sizes: Any,
) -> Trial:
    """Its scores are whole numbers, so that it must match the definition exactly."""
    lengths = [*torch.randint(0, length + 1, (batch - 1,)).tolist(), length]
    first_key = [int(each * torch.rand(()) / 2) for each in lengths] if left_padded else None
    counts = random_parts(batch * queries, batch) if packed else queries
    options: Any = {"page_size": page_size, "capacity": length + 3, "first_key": first_key}
    arguments = indexer.problem(device, lengths, counts, k, **options, **sizes)
    arguments |= {name: each.contiguous() for name, each in arguments.items() if name in ("key_cache", "key_scales")}
    if bounded:
        bounds = torch.randint(length, (2, *arguments["q"].shape[:-2])).int().to(device)
        arguments |= {"key_starts": bounds[0] // 3, "key_ends": bounds[1] + 1, "return_positions": True}
    by_request = "q", "weights", "lengths", "block_table", "first_key", "key_starts", "key_ends"
    batched = dict.fromkeys(by_request, 0) if page_size and not packed else {}
    return Trial(mla.index_topk, reference.index_topk, arguments, 0, batched)
