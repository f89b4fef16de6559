"""Causal MLA attention, from `q [B, S, H, 576]`, `cache [pages, page_size, 576]`, a table, lengths and a scale.

FlashMLA and FlashAttention-3 are the builds inside vLLM's wheel, which have no Python entry that works on its own.
"""

import functools
import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibtile.bench.timing import Call
from nibtile.runtime.device import gpu_of
from nibtile.runtime.torch_internals import cudnn_attention


def vllm_package() -> Any:
    """The spec of vLLM, or of a folder `vllm_binaries` on the path that holds only its compiled libraries."""
    spec = importlib.util.find_spec("vllm_binaries") or importlib.util.find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("No module named 'vllm'")
    return spec


@functools.cache
def vllm_ops(library: str, suffix: str = "") -> Any:
    folder = Path(next(iter(vllm_package().submodule_search_locations)))
    torch.ops.load_library(next(folder.rglob(f"{library}{suffix}.abi3.so")))
    return getattr(torch.ops, library)


def _query_boundaries(q: Tensor) -> Tensor:
    return torch.arange(q.shape[0] + 1, dtype=torch.int32, device=q.device) * q.shape[1]


def flashmla(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float) -> Call:
    decode = functools.partial(
        vllm_ops("_flashmla_C").dense_decode_fwd, q, cache[:, :, None], 512, lengths, table, scale, True
    )
    schedule, split_counts = decode(None, None, None)[2:]
    return lambda: decode(schedule, split_counts, None)[0]


def flash_attention_3(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float) -> Call:
    ops, (batch, queries, heads, _) = vllm_ops("_vllm_fa3_C"), q.shape
    boundaries, longest = _query_boundaries(q), int(lengths.max())
    q_latent, q_rope = q.flatten(0, 1).split([512, 64], -1)
    latent, rope = cache[:, :, None].split([512, 64], -1)
    causal_with_no_window = True, -1, -1
    schedule = ops.get_scheduler_metadata(
        *(batch, queries, longest, heads, 1, 64, 512, q.dtype, lengths, boundaries, *[None] * 4),
        *(cache.shape[1], 0, *causal_with_no_window, False, 0, None, 0),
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
    page_size = cache.shape[1]
    page_counts = (lengths + page_size - 1) // page_size
    page_boundaries = torch.cat([page_counts.new_zeros(1), page_counts.cumsum(0)]).int()
    pages = table[torch.arange(table.shape[1], device=q.device) < page_counts[:, None]]
    backend = "fa3" if gpu_of(q.device).capability == 90 else "fa2"
    wrapper = BatchMLAPagedAttentionWrapper(q.new_zeros(128 << 20, dtype=torch.uint8), backend=backend)
    wrapper.plan(
        _query_boundaries(q),
        page_boundaries,
        pages,
        lengths,
        heads,
        512,
        64,
        page_size,
        queries > 1,
        scale,
        q.dtype,
        q.dtype,
    )
    return functools.partial(wrapper.run, *q.flatten(0, 1).split([512, 64], -1), *cache.split([512, 64], -1))


def flashmla_sparse(q: Tensor, pool: Tensor, slots: Tensor, scale: float) -> Call:
    """From an FP8 `pool [pages, 64, 656]`. It takes 64 or 128 heads, so fewer are padded before the timed call."""
    heads = q.shape[2]
    padded, op = torch.nn.functional.pad(q, (0, 0, 0, -heads % 64)), vllm_ops("_flashmla_C").sparse_decode_fwd

    def decode(*plan: Tensor | None) -> Any:
        return op(padded, pool[:, :, None], slots, None, None, *plan, None, None, None, 512, scale)

    plan = decode(None, None)[2:]
    return lambda: decode(*plan)[0][:, :, :heads]


# Prefill goes from `q [B, S, H, 128 + 64]` and `weight [H, 128 + 128, 512]` to values. Its lengths are all alike.
def flash_attention_3_prefill(
    q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, weight: Tensor, scale: float
) -> Call:
    """The absorbed form. The rope features are put in place before the timed call."""
    absorbed = torch.cat([q.new_empty(*q.shape[:3], 512), q[..., 128:]], -1)
    attend, (key_weight, value_weight) = flash_attention_3(absorbed, cache, table, lengths, scale), weight.split(128, 1)
    q_nope, q_latent = (each.flatten(0, 1).transpose(0, 1) for each in (q[..., :128], absorbed[..., :512]))

    def call() -> Tensor:
        torch.bmm(q_nope, key_weight, out=q_latent)
        return attend().transpose(0, 1).bmm(value_weight.mT).transpose(0, 1)

    return call


def expand_sdpa(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, weight: Tensor, scale: float) -> Call:
    """The expanded form, on cuDNN. Its mask is aligned top-left, so the context and the new tokens go apart."""
    _, queries, heads, _ = q.shape
    projections = [each.flatten(0, 1) for each in weight.split(128, 1)]
    context_pages, new_pages = table.tensor_split([table.shape[1] - queries // 64], 1)

    def attend(pages: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
        latent, rope = cache[pages].flatten(1, 2).split([512, 64], -1)
        k_nope, values = (torch.nn.functional.linear(latent, each).unflatten(2, (heads, 128)) for each in projections)
        keys = torch.cat([k_nope, rope[:, :, None].expand(-1, -1, heads, -1)], -1)
        by_head = (each.transpose(1, 2) for each in (q, keys, values))
        out, lse, *_ = cudnn_attention(*by_head, None, True, 0.0, causal, scale=scale)
        return out, lse.view(*out.shape[:3], 1)

    def call() -> Tensor:
        out, lse = attend(new_pages, causal=True)
        if context_pages.numel():
            context, context_lse = attend(context_pages, causal=False)
            out = out.lerp(context, (context_lse - lse).sigmoid().to(out.dtype))
        return out.transpose(1, 2)

    return call


def flashmla_sparse_prefill(q: Tensor, keys: Tensor, indices: Tensor, scale: float) -> Call:
    """From `q [1, S, H, 576]`, `keys [1, T, 576]` and `indices [1, S, k]`."""
    arguments = q[0], keys[0, :, None], indices[0, :, None], scale, 512, None, None, None
    return lambda: vllm_ops("_flashmla_C").sparse_prefill_fwd(*arguments)[0][None]
