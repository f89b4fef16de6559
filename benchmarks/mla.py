"""MLA attention, prefill and append."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from nibtile import compat, mla
from nibtile.bench import timing
from nibtile.bench.cases import indexer
from nibtile.bench.cases.mla import SCALE, TOP_K, WIDTHS, error, paged_case, prefill_case
from nibtile.bench.peers import mla as peers
from nibtile.bench.timing import Call, Case
from nibtile.mla import reference

CACHES = [(1, 32768), (8, 8192), (32, 4096), (128, 4096)]


def append_case(batch: int, queries: int) -> Case:
    """Its shape is (B, S)."""

    def make() -> tuple[Tensor, ...]:
        slots = torch.randperm(1024 * 64, device="cuda")[: batch * queries].view(batch, queries)
        return timing.normal(batch, queries, 576), timing.normal(1024, 64, 576), slots

    def ours(tokens: Tensor, cache: Tensor, slots: Tensor) -> Call:
        return partial(mla.append, *tokens.split(WIDTHS, -1), *cache.split(WIDTHS, -1), slots)

    def written_error(name: str, result: None, tokens: Tensor, cache: Tensor, slots: Tensor) -> float:
        return timing.relative_error(cache.flatten(0, 1)[slots], tokens.double())

    # The pool is not read, but its size keeps the number of pools within memory.
    return Case("append", (batch, queries), 1024 * 64 * 576 * 2, make, written_error, ours)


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


def fp8_views(pool: Tensor) -> dict[str, Tensor]:
    parts = zip(pool.split([512, 16, 128], -1), (torch.float8_e4m3fn, torch.float32, torch.bfloat16), strict=True)
    names = "latent_cache", "latent_scales", "rope_cache"
    return {name: part.view(dtype) for name, (part, dtype) in zip(names, parts, strict=True)}


def fp8_pool(cache: Tensor) -> Tensor:
    pool, slots = (
        cache.new_empty((len(cache), 64, 656), dtype=torch.uint8),
        torch.arange(len(cache) * 64, device="cuda"),
    )
    mla.append(*cache.flatten(0, 1).split(WIDTHS, -1), slots=slots, **fp8_views(pool))
    return pool


def fp8_case(heads: int, batch: int, length: int) -> Case:
    """The 16-bit cache that it is compared with holds the same values."""
    paged = paged_case("fp8", heads, 1, batch, length)

    def make_inputs() -> tuple[Any, ...]:
        q, cache, *others = paged.make_inputs()
        views = fp8_views(fp8_pool(cache))
        cache[..., :512] = views["latent_cache"].float() * views["latent_scales"].repeat_interleave(128, -1)
        return q, cache, *others, views

    def ours(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float, views: dict[str, Any]) -> Call:
        return partial(mla.attention, *q.split(WIDTHS, -1), lengths=lengths, scale=scale, block_table=table, **views)

    rivals = {"nibtile_bf16": lambda *inputs: paged.ours(*inputs[:-1])}
    read_bytes = batch * length * 656
    return Case("fp8", paged.shape, read_bytes, make_inputs, lambda *all: error(*all[:-1]), ours, rivals)


def sparse_case(heads: int, queries: int, batch: int, length: int) -> Case:
    """Each query sees 2,048 of its request's tokens, in an FP8 cache."""

    def make_inputs() -> tuple[Any, ...]:
        pages = torch.randperm(batch * length // 64, device="cuda").view(batch, -1)
        pool = fp8_pool(timing.normal(64, 64, 576)).repeat(pages.numel() // 64, 1, 1)
        chosen = torch.rand(batch, queries, length, device="cuda").topk(TOP_K).indices.flatten(1)
        slots = pages.gather(1, chosen // 64) * 64 + chosen % 64
        return timing.normal(batch, queries, heads, 576), pool, slots.view(batch, queries, -1).int(), SCALE

    def bind_sparse(attention: Any, q: Tensor, pool: Tensor, slots: Tensor, scale: float) -> Call:
        return partial(attention, *q.split(WIDTHS, -1), lengths=None, scale=scale, indices=slots, **fp8_views(pool))

    def sparse_error(name: str, result: Tensor, q: Tensor, pool: Tensor, slots: Tensor, scale: float) -> float:
        expected, _ = bind_sparse(reference.attention, q[-2:], pool, slots[-2:], scale)()
        return timing.relative_error(result[-2:], expected)

    shape, ours = (heads, queries, batch, length), partial(bind_sparse, mla.attention)
    rivals = {"flashmla": peers.flashmla_sparse}
    return Case("sparse", shape, batch * queries * TOP_K * 656, make_inputs, sparse_error, ours, rivals)


def sparse_prefill_case(heads: int, queries: int, length: int) -> Case:
    """Each query sees 2,048 tokens of one bf16 context."""

    def make_inputs() -> tuple[Any, ...]:
        indices = torch.rand(1, queries, length, device="cuda").topk(TOP_K).indices.int()
        return timing.normal(1, queries, heads, 576), timing.normal(1, length, 576), indices, SCALE

    def bind_sparse(attention: Any, q: Tensor, keys: Tensor, indices: Tensor, scale: float) -> Call:
        return partial(attention, *q.split(WIDTHS, -1), *keys.split(WIDTHS, -1), None, scale=scale, indices=indices)

    def sparse_error(name: str, result: Tensor, q: Tensor, keys: Tensor, indices: Tensor, scale: float) -> float:
        expected, _ = bind_sparse(reference.attention, q[:, -2:], keys, indices[:, -2:], scale)()
        return timing.relative_error(result[:, -2:], expected)

    shape, ours = (heads, queries, 1, length), partial(bind_sparse, mla.attention)
    read_bytes, rivals = (queries * heads + length) * 576 * 2, {"flashmla": peers.flashmla_sparse_prefill}
    return Case("sparse_prefill", shape, read_bytes, make_inputs, sparse_error, ours, rivals)


def mixed_case(heads: int, queries: int, batch: int, length: int) -> Case:
    """One packed call of `prefill`: the last request has `queries`, and the others decode."""
    paged = paged_case("mixed", heads, 0, batch, length)

    def make_inputs() -> tuple[Any, ...]:
        q, edges = timing.normal(batch - 1 + queries, heads, 192), torch.arange(batch + 1, device="cuda")
        edges[-1] = len(q)
        _, cache, table, lengths, _ = paged.make_inputs()
        tensors = *q.split([128, 64], -1), *cache.split(WIDTHS, -1), lengths, timing.normal(heads, 256, 512) / 512**0.5
        return tensors, {"scale": 192**-0.5, "block_table": table, "cu_seqlens_q": edges}

    def mixed_error(name: str, result: Tensor, tensors: tuple[Tensor, ...], options: dict[str, Any]) -> float:
        sample = tensors[0][:, :1], tensors[1][:, :1], *tensors[2:5], tensors[5][:1]
        return timing.relative_error(result[:, :1], reference.prefill(*sample, **options)[0])

    def ours(tensors: tuple[Tensor, ...], options: dict[str, Any]) -> Call:
        return partial(mla.prefill, *tensors, **options, max_seqlen_q=queries)

    return Case("mixed", (heads, queries, batch, length), paged.read_bytes, make_inputs, mixed_error, ours)


if __name__ == "__main__":
    os.environ.setdefault("FLASHINFER_CUDA_ARCH_LIST", "9.0a")
    prompts = [(4096, 1, 4096), (512, 4, 8192), (64, 8, 8192)]
    harness.main(
        "mla",
        [
            *(paged_case("few_heads", 16, 1, *cache) for cache in CACHES),
            *(paged_case("many_heads", 128, 1, *cache) for cache in CACHES),
            *(paged_case("ragged", heads, queries, 64, 8192) for heads in (16, 32, 128) for queries in (1, 2)),
            *(paged_case("speculative", heads, queries, 32, 4096) for heads in (16, 128) for queries in (4, 8)),
            *(paged_case("other_heads", heads, 1, *cache) for heads in (8, 20, 40) for cache in CACHES[1::2]),
            *(
                paged_case(f"pages_of_{size}", heads, 1, *cache, size)
                for size in (1, 16)
                for heads in (16, 128)
                for cache in CACHES[1::2]
            ),
            *(paged_case("wide_table", 16, 1, *cache) for cache in CACHES),
            *(append_case(batch, 1) for batch in (1, 64)),
            *(lane_case(16, *cache) for cache in CACHES),
            *(fp8_case(heads, *cache) for heads in (16, 32, 128) for cache in CACHES[1::2]),
            *(sparse_case(heads, 1, 32, length) for heads in (16, 128) for length in (4096, 32768, 131072)),
            *(sparse_case(*sizes, 32768) for sizes in [(64, 1, 32), (64, 2, 128), (128, 2, 128)]),
            *(sparse_prefill_case(heads, 4096, 32768) for heads in (16, 64, 128)),
            *(indexer.decode_case("index_decode", 64, *each) for each in [(1, 2**17), (32, 32768), (128, 8192)]),
            *(indexer.decode_case("index_ragged", heads, 64, 32768) for heads in (32, 64)),
            *(indexer.prefill_case(*each) for each in [(64, 4096, 8192), (64, 4096, 65536), (32, 4096, 65536)]),
            *(prefill_case("prefill", heads, *prompt) for heads in (16, 128) for prompt in prompts),
            *(mixed_case(heads, 2048, 64, 8192) for heads in (16, 128)),
            *(prefill_case("long_prefill", heads, queries, 1, 2**17) for heads, queries in [(128, 1024), (16, 2**17)]),
        ],
    )
