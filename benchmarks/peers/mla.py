"""Causal MLA attention, from `q [B, S, H, 576]`, `cache [pages, 64, 576]`, an int32 table and lengths, and a scale.

FlashMLA and FlashAttention-3 are the builds inside vLLM's wheel, which have no Python entry that works on its own.
"""

import functools
import importlib.util
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import Call

os.environ.setdefault("FLASHINFER_CUDA_ARCH_LIST", "9.0a")


@functools.cache
def _vllm_ops(library: str) -> Any:
    """From vLLM, or from a folder `vllm_binaries` on the path that holds only its compiled libraries."""
    spec = importlib.util.find_spec("vllm_binaries") or importlib.util.find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("No module named 'vllm'")
    torch.ops.load_library(next(Path(next(iter(spec.submodule_search_locations))).rglob(f"{library}.abi3.so")))
    return getattr(torch.ops, library)


def _query_boundaries(q: Tensor) -> Tensor:
    return torch.arange(q.shape[0] + 1, dtype=torch.int32, device=q.device) * q.shape[1]


def flashmla(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float) -> Call:
    decode = functools.partial(
        _vllm_ops("_flashmla_C").dense_decode_fwd, q, cache[:, :, None], 512, lengths, table, scale, True
    )
    schedule, split_counts = decode(None, None, None)[2:]
    return lambda: decode(schedule, split_counts, None)[0]


def flash_attention_3(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float) -> Call:
    ops, (batch, queries, heads, _) = _vllm_ops("_vllm_fa3_C"), q.shape
    boundaries, longest = _query_boundaries(q), int(lengths.max())
    q_latent, q_rope = q.flatten(0, 1).split([512, 64], -1)
    latent, rope = cache[:, :, None].split([512, 64], -1)
    causal_with_no_window = True, -1, -1
    schedule = ops.get_scheduler_metadata(
        *(batch, queries, longest, heads, 1, 64, 512, q.dtype, lengths, boundaries, *[None] * 4),
        *(64, 0, *causal_with_no_window, False, 0, None, 0),
    )
    arguments = (
        *(q_rope, rope, latent, None, None, q_latent, None),
        *(boundaries, None, None, None, lengths, queries, longest, table, *[None] * 8),
        *(scale, *causal_with_no_window, 0.0, True, schedule, 0, None, 0, None, 1, 0, None),
    )
    return lambda: ops.fwd(*arguments)[0]


def flashinfer(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float) -> Call:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    _, queries, heads, _ = q.shape
    page_counts = (lengths + 63) // 64
    page_boundaries = torch.cat([page_counts.new_zeros(1), page_counts.cumsum(0)]).int()
    pages = table[torch.arange(table.shape[1], device=q.device) < page_counts[:, None]]
    wrapper = BatchMLAPagedAttentionWrapper(q.new_zeros(128 << 20, dtype=torch.uint8), backend="fa3")
    wrapper.plan(
        _query_boundaries(q), page_boundaries, pages, lengths, heads, 512, 64, 64, queries > 1, scale, q.dtype, q.dtype
    )
    return functools.partial(wrapper.run, *q.flatten(0, 1).split([512, 64], -1), *cache.split([512, 64], -1))
