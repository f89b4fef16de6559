"""MLA attention. A case is (heads, S, B, length), with 512 + 64 bf16 features in shuffled pages of 64, causal."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.harness import Call, Case
from benchmarks.peers import mla as peers
from nibtile import compat, mla
from nibtile.mla import reference

CACHES = [(1, 32768), (8, 8192), (32, 4096), (128, 4096)]
PEERS = {each.__name__: each for each in (peers.flashmla, peers.flash_attention_3, peers.flashinfer)}


def bind(attention: Any, q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float) -> Call:
    return partial(
        attention, *q.split([512, 64], -1), *cache.split([512, 64], -1), lengths, scale=scale, block_table=table
    )


def error(name: str, result: Tensor, q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float) -> float:
    expected, _ = bind(reference.attention, q[-2:], cache, table[-2:], lengths[-2:], scale)()
    return harness.relative_error(result.reshape(*q.shape[:3], 512)[-2:], expected)


def paged_case(group: str, heads: int, queries: int, batch: int, length: int) -> Case:
    lengths = torch.full((batch,), length)
    if group == "ragged":
        lengths = torch.randint(queries, length + 1, (batch,), generator=torch.Generator().manual_seed(0))
    # A serving graph is captured once, with a table for the longest context allowed.
    table_width = (2**17 if group == "wide_table" else length) // 64

    def make_inputs() -> tuple[Any, ...]:
        pages = torch.randperm(batch * length // 64, dtype=torch.int32, device="cuda").view(batch, -1)
        table = torch.nn.functional.pad(pages, (0, table_width - pages.shape[1]))
        q, cache = harness.normal(batch, queries, heads, 576), harness.normal(pages.numel(), 64, 576)
        return q, cache, table, lengths.int().cuda(), 576**-0.5

    rivals = {"flash_attention_3": peers.flash_attention_3} if group == "absorbed_prefill" else PEERS
    read_bytes = int(lengths.sum()) * 576 * 2
    return Case(
        group, (heads, queries, batch, length), read_bytes, make_inputs, error, partial(bind, mla.attention), rivals
    )


def lane_case(heads: int, batch: int, length: int) -> Case:
    """The same problem through `compat.lane_mla`, in fp16."""
    paged = paged_case("lane_mla", heads, 1, batch, length)

    def ours(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float) -> Call:
        kernel = compat.lane_mla.create_mla_kernel(batch, length, heads, 512, 64, 1)
        slabs = cache[table].view(batch, length, 72, 8).transpose(1, 2).half().contiguous()
        pages = torch.arange(1024, dtype=torch.int32, device="cuda").repeat(batch, 1)
        q = q.view(batch, heads, 72, 1, 8).half()
        out = torch.empty_like(q)

        def call() -> Tensor:
            kernel(q, slabs, pages, lengths, out)
            return out[:, :, :64]

        return call

    return replace(paged, ours=ours, peers={})


if __name__ == "__main__":
    harness.main(
        "mla",
        [
            *(paged_case("few_heads", 16, 1, *cache) for cache in CACHES),
            *(paged_case("many_heads", 128, 1, *cache) for cache in CACHES),
            *(paged_case("ragged", heads, queries, 64, 8192) for heads in (16, 32, 128) for queries in (1, 2)),
            *(lane_case(16, *cache) for cache in CACHES),
            *(paged_case("wide_table", 16, 1, *cache) for cache in CACHES),
            *(paged_case("absorbed_prefill", 16, *shape) for shape in [(4096, 1, 4096), (512, 4, 8192), (64, 8, 8192)]),
        ],
    )
