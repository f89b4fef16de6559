"""An MLA attention backend over vLLM's paged cache.

vLLM puts a batch's short requests first, absorbs their queries and hands them to `forward_mqa`. The others reach
`forward_mha`, which reads their new tokens and their context alike from the cache, so it gathers and merges nothing.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import mla_attention as common
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata, MultipleOf

from nibtile import mla
from nibtile.mla.common.forms import workspace_bound
from nibtile.vllm.warming import compile_once

_MOST_ABSORBED = 128  # queries of a request. Over a long context, expanding the keys is cheaper from about 170 on.


def is_measured(layer: Any) -> bool:
    widths = layer.kv_lora_rank, layer.qk_rope_head_dim, layer.qk_nope_head_dim, layer.v_head_dim
    return widths == (512, 64, 128, 128) and not layer.non_causal_multi_token_decode


@dataclass
class Metadata(common.MLACommonMetadata):
    lengths: Tensor | None = None  # of the long requests
    longest: int = 0  # a bound on those


class Builder(common.MLACommonMetadataBuilder):
    """The kernels schedule themselves, so a graph needs no buffer but vLLM's own."""

    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH
    query_len_support: ClassVar[common.QueryLenSupport] = common.QueryLenSupport.VARLEN
    reorder_batch_threshold: int = _MOST_ABSORBED

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, Metadata)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        metadata, batch = super().build(common_prefix_len, common_attn_metadata, fast_build), common_attn_metadata
        if metadata.num_prefills:
            requests = slice(metadata.num_decodes, metadata.num_reqs)
            metadata.lengths = batch.seq_lens[requests].clone()  # aligned, so that it needs no other kernel
            metadata.longest = int(batch.seq_lens_cpu_upper_bound[requests].max())
        return metadata


class Impl(common.MLACommonImpl):
    _compiled: ClassVar[set[object]] = set()

    def bind(self, layer: Any, config: Any) -> None:
        self._layer, limits = layer, config.scheduler_config
        self._most = limits.max_num_seqs, limits.max_num_batched_tokens, config.model_config.max_model_len

    def reserve_workspace(self) -> None:
        """vLLM's memory profile runs no attention. It holds room for its own prefill, and this adds what ours lacks."""
        width = self.qk_nope_head_dim + self.v_head_dim
        held = self._layer.chunked_prefill_workspace_size * self.num_heads * width * 2
        requests, tokens, longest = self._most
        needed = workspace_bound(self.num_heads, width, self.kv_lora_rank, requests, tokens, longest)
        self._layer.W_UV.new_empty(max(needed - held, 0) + 2 * self._layer.W_UV.nbytes, dtype=torch.uint8)

    def forward_mqa(
        self, q: tuple[Tensor, Tensor], cache: Tensor, attn_metadata: Metadata, layer: Any
    ) -> tuple[Tensor, None]:
        decode, edges = attn_metadata.decode, attn_metadata.query_start_loc[: attn_metadata.num_decodes + 1]
        self._compile_once(cache, decode.block_table)
        return self._attend(*q, cache, decode.seq_lens, decode.block_table, edges), None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        cache: Tensor,
        attn_metadata: Metadata,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        if output_scale is not None:
            return super().forward_mha(q, kv_c_normed, k_pe, cache, attn_metadata, k_scale, output, output_scale)
        batch, out = attn_metadata.prefill, output.unflatten(1, (self.num_heads, -1))
        self._compile_once(cache, batch.block_table)
        bounds = batch.max_query_len, attn_metadata.longest
        return self._prefill(q, cache, attn_metadata.lengths, batch.block_table, batch.query_start_loc, *bounds, out)

    def _attend(
        self, q_latent: Tensor, q_rope: Tensor, cache: Tensor, lengths: Tensor, table: Tensor, edges: Tensor
    ) -> Tensor:
        latent, rope = cache.split_with_sizes([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        options: Any = {"scale": self.scale, "block_table": table, "cu_seqlens_q": edges}
        return mla.attention(q_latent, q_rope, latent, rope, lengths, **options)

    def _prefill(
        self,
        q: Tensor,
        cache: Tensor,
        lengths: Tensor | None,
        table: Tensor,
        edges: Tensor,
        most_queries: int,
        longest: int,
        out: Tensor,
    ) -> None:
        """vLLM keeps kv_b_proj dense in two parts, whose layout depends on its quantisation."""
        weight = torch.cat([self._layer.W_UK_T, self._layer.W_UV.mT], 1).contiguous()
        q_nope, q_rope = q.split_with_sizes([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
        latent, rope = cache.split_with_sizes([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        options: Any = {"scale": self.scale, "block_table": table, "cu_seqlens_q": edges, "out": out}
        mla.prefill(
            q_nope, q_rope, latent, rope, lengths, weight, max_seqlen_q=most_queries, max_length=longest, **options
        )

    def _compile_once(self, cache: Tensor, table: Tensor) -> None:
        kind = self.num_heads, cache.shape[1:], cache.stride()
        compile_once(self._compiled, kind, cache, lambda: self._dry_runs(cache, table))

    def _dry_runs(self, cache: Tensor, table: Tensor) -> None:
        most_requests, most_tokens, most_keys = self._most
        heads, nope = self.num_heads, self.qk_nope_head_dim

        def batch(requests: int, tokens: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            q, vector = cache.new_empty(tokens, heads, self.qk_head_dim), table.new_empty
            return q, vector(requests), vector(requests, table.shape[1]), vector(requests + 1)

        for requests in {min(each, most_requests) for each in (1, 2, 3, 4, 6, 8, 16, 24, 32, 64)}:
            for tokens in {requests * queries + odd for queries in (1, 2, 4, 8, 16, 32) for odd in (0, 1)}:
                q, *indices = batch(requests, tokens)
                self._attend(q.new_empty(tokens, heads, self.kv_lora_rank), q[..., nope:], cache, *indices)
            for queries in _MOST_ABSORBED + 1, 256, 512, 2048:
                q, *indices = batch(requests, tokens := min(requests * queries, most_tokens))
                out = q.new_empty(tokens, heads, self.v_head_dim)
                for longest in {min(queries << power, most_keys) for power in range(12)}:
                    self._prefill(q, cache, *indices, queries, longest, out)  # type: ignore[call-arg,arg-type]


class Backend(common.MLACommonBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16"]

    @staticmethod
    def get_name() -> str:
        return "NIBTILE_MLA"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]  # FlashAttention's, so that the cache is laid out as without the plugin

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl
