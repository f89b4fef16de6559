"""`mla.index_topk`. A case is (the indexer's heads, S, B, length), with FP8 queries and keys of 128 features."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from nibtile import mla
from nibtile.bench import timing
from nibtile.bench.cases.mla import TOP_K
from nibtile.bench.peers import indexer as peers
from nibtile.bench.timing import Call, Case
from nibtile.mla import reference


def _codes(*shape: int) -> Tensor:
    return timing.normal(*shape).mul_(64).to(torch.float8_e4m3fn)


def _scales(*shape: int) -> Tensor:
    return torch.rand(shape, device="cuda").add_(4) / 256


def _error(positions: Tensor, q: Tensor, weights: Tensor, keys: Tensor, lengths: Tensor, **options: Any) -> float:
    """Of the chosen keys' scores against the highest, for the last two queries of the last request."""
    scores, slots = reference.index_scores(q[-1:, -2:], weights[-1:, -2:], keys, lengths[-1:], **options)
    scores = scores.masked_fill(slots < 0, -torch.inf)
    chosen = scores.gather(2, positions[-1:, -2:].long()).sort(descending=True).values
    return timing.relative_error(chosen, scores.topk(TOP_K).values)


def _page_views(pool: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = pool.split([64 * 128, 64 * 4], 1)
    return codes.view(torch.float8_e4m3fn).unflatten(1, (64, 128)), scales.view(torch.float32)


def decode_case(group: str, heads: int, batch: int, length: int) -> Case:
    """In shuffled pages of 64. The group "index_ragged" has lengths from 2,048 up, and a table for 128k."""
    lengths = torch.full((batch,), length)
    if group == "index_ragged":
        lengths = torch.randint(TOP_K, length + 1, (batch,), generator=torch.Generator().manual_seed(0))

    def make_inputs() -> tuple[Any, ...]:
        pages = torch.randperm(batch * length // 64, dtype=torch.int32, device="cuda").view(batch, -1)
        parts = _codes(pages.numel(), 64 * 128), _scales(pages.numel(), 64)
        pool = torch.cat([each.view(torch.uint8) for each in parts], 1)
        table = torch.nn.functional.pad(pages, (0, (2**17 - length) // 64 if group == "index_ragged" else 0))
        return _codes(batch, 1, heads, 128), timing.normal(batch, 1, heads).float(), pool, table, lengths.int().cuda()

    def ours(q: Tensor, weights: Tensor, pool: Tensor, table: Tensor, lengths: Tensor) -> Call:
        keys, scales = _page_views(pool)
        options: dict[str, Any] = {"block_table": table, "key_scales": scales, "return_positions": True}
        return partial(mla.index_topk, q, weights, keys, lengths, TOP_K, **options)

    def error(name: str, result: Tensor, q: Tensor, weights: Tensor, pool: Tensor, *others: Tensor) -> float:
        (keys, scales), (table, lengths) = _page_views(pool), others
        return _error(result, q, weights, keys, lengths, block_table=table[-1:], key_scales=scales)

    rivals = {f"deep_gemm:{name}": partial(peers.decode, name, k=TOP_K) for name in peers.DECODE_SELECTIONS}
    return Case(group, (heads, 1, batch, length), int(lengths.sum()) * 132, make_inputs, error, ours, rivals)


def prefill_case(heads: int, queries: int, length: int) -> Case:
    """One request, whose keys are contiguous, as DeepGEMM needs them."""

    def make_inputs() -> tuple[Any, ...]:
        q, weights = _codes(1, queries, heads, 128), timing.normal(1, queries, heads).float()
        return q, weights, _codes(1, length, 128), _scales(1, length), torch.tensor([length], device="cuda").int()

    def ours(q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor, lengths: Tensor) -> Call:
        return partial(mla.index_topk, q, weights, keys, lengths, TOP_K, key_scales=scales, return_positions=True)

    def error(name: str, result: Tensor, q: Tensor, weights: Tensor, keys: Tensor, *others: Tensor) -> float:
        return _error(result, q, weights, keys, others[1], key_scales=others[0])

    rivals = {f"deep_gemm:{name}": partial(peers.prefill, name, k=TOP_K) for name in peers.PREFILL_SELECTIONS}
    read_bytes = (queries * heads + length) * 132
    return Case("index_prefill", (heads, queries, 1, length), read_bytes, make_inputs, error, ours, rivals)
