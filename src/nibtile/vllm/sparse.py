"""Sparse MLA in vLLM's own backends: they keep their caches, metadata and slot look-ups, and get other kernels.

Each class here is put in front of one of vLLM's. None pads its heads to 64.
"""

import itertools
from abc import ABC
from typing import Any, ClassVar

from torch import Tensor
from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view

from nibtile import mla
from nibtile.mla.params import split_cache
from nibtile.vllm.warming import compile_once

_LATENT, _ROPE = 512, 64


def is_measured(impl: Any) -> bool:
    widths = impl.kv_lora_rank, impl.qk_rope_head_dim
    return widths == (_LATENT, _ROPE) and impl.kv_cache_dtype in ("auto", "bfloat16", "fp8_ds_mla")


def bind(layer: Any, config: Any) -> None:
    """Under tensor parallelism vLLM may share out a long prompt by token, and a rank then has all ranks' heads."""
    ranks = config.parallel_config.tensor_parallel_size if layer.use_shardq else 1
    layer.impl.head_counts = layer.num_heads, layer.num_heads * ranks


class _Attention(ABC):  # noqa: B024, as only then can an object of vLLM's change to such a class
    _compiled: ClassVar[set[object]] = set()

    def _attend(
        self: Any, q: Any, cache: Tensor, indices: Tensor, counts: Tensor | None, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`q` is `[tokens, H, 576]` or its two parts, and the `cache` is pages of bf16 or of bytes."""
        q = q if isinstance(q, tuple) else q.tensor_split([_LATENT], 2)
        sinks = self._sinks_for_query(q[0], 1, q[0].shape[1]) if hasattr(self, "_sinks_for_query") else None

        def call(q: Any, cache: Tensor, sinks: Tensor | None, *others: Tensor | None) -> tuple[Tensor, Tensor]:
            latent, rope, scales = split_cache(cache, _LATENT, cache.element_size() == 1)
            q_latent, q_rope, indices, counts, out = (None if each is None else each[None] for each in (*q, *others))
            options: Any = {"indices": indices, "topk_length": counts, "latent_scales": scales, "sinks": sinks}
            inputs: Any = q_latent, q_rope, latent, rope, None
            result, lse = mla.attention(*inputs, **options, scale=self.scale, out=out, return_lse=True)
            return result[0], lse[0]

        def dry_runs() -> None:
            """vLLM copies the context of some prompts from an FP8 cache into bf16."""
            caches, slots = (cache, q[0].new_empty(1, 64, _LATENT + _ROPE)), indices.new_empty
            for heads, tokens, pages in itertools.product(set(self.head_counts), (1, 33), caches):
                parts = (q[0].new_empty(tokens, heads, each) for each in (_LATENT, _ROPE))
                seen = slots(tokens, indices.shape[1]), slots(tokens) if pages.itemsize > 1 else None
                call(parts, pages, None if sinks is None else sinks.new_empty(heads), *seen, None)

        compile_once(self._compiled, (self.head_counts, self.kv_cache_dtype, sinks is None), cache, dry_runs)
        return call(q, cache, sinks, indices, counts, out)


class ForFlashAttention(_Attention):
    def _forward_mqa_kernel(
        self, q: Any, cache: Tensor, indices: Tensor, counts: Tensor, **unused: Any
    ) -> tuple[Tensor, None]:
        return self._attend(q, _as_one_page(cache), indices, counts)[0], None


class ForFlashMla(_Attention):
    def _fp8_flash_mla_kernel(
        self,
        q: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        topk_indices: Tensor,
        kernel_metadata: Any,
        topk_length: None = None,
    ) -> tuple[Tensor, Tensor]:
        out, lse = self._attend(q.flatten(0, 1), kv_c_and_k_pe_cache, topk_indices.flatten(0, 1), None)
        return out.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2]).mT

    def _bf16_flash_mla_kernel(
        self,
        q: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        topk_indices: Tensor,
        topk_length: Tensor,
        actual_num_heads: int | None = None,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`q` and `out` may each have padding for more heads."""
        heads, cache = actual_num_heads or q.shape[1], _as_one_page(kv_c_and_k_pe_cache)
        out = None if out is None else out[:, :heads]
        return self._attend(q[:, :heads], cache, topk_indices.view(len(q), -1), topk_length, out)


def _as_one_page(cache: Tensor) -> Tensor:
    """Slots count the rows of the gaps between pages too."""
    return flat_kv_row_view(cache, cache.shape[1])[0][None] if cache.ndim == 3 else cache[None]
