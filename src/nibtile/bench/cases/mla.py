"""MLA. A case is (heads, S, B, length), with 512 + 64 bf16 features in shuffled pages of 64, causal."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from nibtile import mla
from nibtile.bench import timing
from nibtile.bench.peers import mla as peers
from nibtile.bench.timing import Call, Case
from nibtile.mla import reference

PEERS = {each.__name__: each for each in (peers.flashmla, peers.flash_attention_3, peers.flashinfer)}
WIDTHS, SCALE, TOP_K = [512, 64], 576**-0.5, 2048


def bind(attention: Any, q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float) -> Call:
    return partial(attention, *q.split(WIDTHS, -1), *cache.split(WIDTHS, -1), lengths, scale=scale, block_table=table)


def error(name: str, result: Tensor, q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float) -> float:
    expected, _ = bind(reference.attention, q[-2:], cache, table[-2:], lengths[-2:], scale)()
    return timing.relative_error(result.reshape(*q.shape[:3], 512)[-2:], expected)


def paged_case(group: str, heads: int, queries: int, batch: int, length: int, page_size: int = 64) -> Case:
    lengths = torch.full((batch,), length)
    if group == "ragged":
        lengths = torch.randint(queries, length + 1, (batch,), generator=torch.Generator().manual_seed(0))
    # A serving graph is captured once, with a table for the longest context allowed.
    table_width = (2**17 if group == "wide_table" else length) // page_size

    def make_inputs() -> tuple[Any, ...]:
        pages = torch.randperm(batch * length // page_size, dtype=torch.int32, device="cuda").view(batch, -1)
        table = torch.nn.functional.pad(pages, (0, table_width - pages.shape[1]))
        q, cache = timing.normal(batch, queries, heads, 576), timing.normal(pages.numel(), page_size, 576)
        return q, cache, table, lengths.int().cuda(), SCALE

    # FlashMLA has only pages of 64.
    rivals = {name: peer for name, peer in PEERS.items() if page_size == 64 or name != "flashmla"}
    shape, read_bytes = (heads, queries, batch, length), int(lengths.sum()) * 576 * 2
    return Case(group, shape, read_bytes, make_inputs, error, partial(bind, mla.attention), rivals)


def prefill_case(group: str, heads: int, queries: int, batch: int, length: int) -> Case:
    """From unabsorbed queries of 128 + 64 features to values of 128, so that everyone pays for the projections."""
    paged = paged_case(group, heads, 0, batch, length)

    def make_inputs() -> tuple[Any, ...]:
        weight = timing.normal(heads, 256, 512) * 512**-0.5
        return timing.normal(batch, queries, heads, 192), *paged.make_inputs()[1:4], weight, 192**-0.5

    def bind_prefill(
        prefill: Any, q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, weight: Tensor, scale: float
    ) -> Call:
        tensors = *q.split([128, 64], -1), *cache.split(WIDTHS, -1), lengths, weight
        return partial(prefill, *tensors, scale=scale, block_table=table)

    def prefill_error(name: str, result: Tensor, q: Tensor, cache: Tensor, *others: Any) -> float:
        table, lengths, weight, scale = others
        sample = q[-1:, -64:, -2:], cache, table[-1:], lengths[-1:], weight[-2:], scale
        expected, _ = bind_prefill(reference.prefill, *sample)()
        return timing.relative_error(result.reshape(batch, queries, heads, 128)[-1:, -64:, -2:], expected)

    rivals = {"flash_attention_3": peers.flash_attention_3_prefill, "expand_sdpa": peers.expand_sdpa}
    read_bytes = paged.read_bytes + 2 * heads * (batch * queries * 192 + 256 * 512)
    shape, ours = (heads, queries, batch, length), partial(bind_prefill, mla.prefill)
    return Case(group, shape, read_bytes, make_inputs, prefill_error, ours, rivals if group == "prefill" else {})
