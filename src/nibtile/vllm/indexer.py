"""`mla.index_topk` in place of DeepGEMM's scores and vLLM's top k. Prompts read the paged cache too, with no gather."""

import itertools
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import should_skip_indexer_scoring

from nibtile import mla
from nibtile.vllm.warming import compile_once

_WIDTH = 128
_compiled: set[object] = set()


def is_measured(op: Any) -> bool:
    """Of a `SparseAttnIndexer`."""
    is_plain = not op.use_fp4_cache and op.candidate_blocks is None and op.cache_layout is None
    return is_plain and (op.head_dim, op.compress_ratio, op.topk_backend) == (_WIDTH, 1, "auto")


def _metadata_of(op: Any) -> Any:
    """None for a step left to vLLM: its memory profile, ragged drafts, or queries that are shared out among ranks."""
    all_metadata = get_forward_context().attn_metadata
    if not isinstance(all_metadata, dict):
        return None
    metadata = all_metadata[op.k_cache.prefix]
    is_ragged = metadata.num_decodes and metadata.decode.seq_lens.numel() != metadata.num_decode_tokens
    is_shared = metadata.prefill is not None and metadata.prefill.shardq_gather_indices is not None
    return None if is_ragged or is_shared or (metadata.num_decodes and metadata.decode.requires_padding) else metadata


def _choose(op: Any, metadata: Any, q: Tensor, weights: Tensor, dense_layer: str) -> None:
    """Into the op's buffer. Nothing is chosen for a batch of prompts that vLLM attends over densely."""
    context, pool, out = get_forward_context(), op.k_cache.kv_cache, op.topk_indices_buffer[:, : op.topk_tokens]
    codes, scales = pool.flatten(1).tensor_split([pool.shape[1] * _WIDTH], 1)
    keys = codes.view(torch.float8_e4m3fn).unflatten(1, (-1, _WIDTH))
    options: Any = {"key_scales": scales.view(torch.float32), "return_positions": True, "k": op.topk_tokens}

    def decode(q: Tensor, weights: Tensor, ends: Tensor, table: Tensor) -> None:
        """`ends [B, S]` has each query's length."""
        q, weights, own = (each[: ends.numel()].unflatten(0, ends.shape) for each in (q, weights, out))
        bounds: Any = {"key_ends": ends if ends.shape[1] > 1 else None, "causal": False}
        mla.index_topk(q, weights, keys, ends[:, -1], block_table=table, out=own, **bounds, **options)

    def prefill(
        q: Tensor, weights: Tensor, some: slice, edges: Tensor, starts: Tensor, ends: Tensor, **others: Any
    ) -> None:
        """The bounds count keys as if the requests' lay end to end, between `edges`."""
        bounds: Any = {"cu_seqlens_q": torch.searchsorted(starts, edges), "key_ends": ends - starts, "causal": False}
        mla.index_topk(q[some], weights[some], keys, edges.diff(), out=out[some], **bounds, **options, **others)

    def dry_runs() -> None:
        """The kernels depend on the powers of two that hold the requests, their queries and their keys."""
        table, numbers = metadata.block_table, out.new_zeros
        inputs = q.new_empty(len(out), *q.shape[1:]), weights.new_empty(len(out), q.shape[1])
        batches = {min(each, op.most_requests) for each in (1, 2, 3, 5, 9, 17, 34, 67, 133)}
        lengths = {min(2**power, op.max_model_len) for power in range(13, 19)}
        for batch, queries in itertools.product(batches, (1, 2, 3, 4, 5, 8, 9, 25, 200)):
            if (tokens := batch * queries) > len(out):
                continue
            pages, vectors = numbers(batch, table.shape[1]), (numbers(batch + 1), numbers(tokens), numbers(tokens))
            if queries <= op.most_queries:
                decode(*inputs, numbers(batch, queries), pages)
            for longest in lengths:
                prefill(*inputs, slice(tokens), *vectors, block_table=pages, max_length=longest)

    compile_once(_compiled, (q.shape[1], pool.shape[1]), pool, dry_runs)
    if dense_layer and should_skip_indexer_scoring(
        context.attn_metadata.get(dense_layer), context.cudagraph_runtime_mode
    ):
        return
    for chunk in metadata.prefill.chunks if metadata.prefill else ():
        bounds, some = (
            (chunk.cu_seq_lens, chunk.cu_seqlen_ks, chunk.cu_seqlen_ke),
            slice(chunk.token_start, chunk.token_end),
        )
        prefill(q, weights, some, *bounds, block_table=chunk.block_table.clone(), max_length=chunk.max_seqlen_k)
    if metadata.num_decode_tokens:
        decode(q, weights, metadata.decode.seq_lens, metadata.decode.block_table)


def bind(op: Any, config: Any) -> None:
    op.most_requests, op.most_queries = config.scheduler_config.max_num_seqs, 1 + config.num_speculative_tokens


class ForOp:
    """In front of `SparseAttnIndexer`."""

    @eager_break_during_capture
    def forward(self: Any, hidden_states: Tensor, q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
        if (metadata := _metadata_of(self)) is None:
            return super().forward(hidden_states, q, keys, weights)  # type: ignore[misc]
        if not self.skip_k_cache_insert:
            slots, format = metadata.slot_mapping, (self.quant_block_size, self.scale_fmt)
            _custom_ops.indexer_k_quant_and_cache(keys[: len(slots)], self.k_cache.kv_cache, slots, *format)
        if not self.skip_topk_buffer_clear:  # for the rows that pad a graph
            self.topk_indices_buffer[: len(hidden_states)] = -1
        _choose(self, metadata, q, weights, self.dense_mha_metadata_layer_name)
        return self.topk_indices_buffer


class ForDeepseekV32:
    """In front of its attention layer, which has filled the cache and goes round its `SparseAttnIndexer`."""

    @eager_break_during_capture
    def _sparse_indexer_and_attn(self: Any, *arguments: Any) -> None:
        op, (q, _, weights), was_skipped = self.indexer.indexer_op, arguments[4:7], self.skip_topk
        if not was_skipped and (metadata := _metadata_of(op)) is not None:
            _choose(op, metadata, q, weights, self._dense_mha_metadata_layer_name)
            self.skip_topk = True
        try:
            super()._sparse_indexer_and_attn(*arguments)  # type: ignore[misc]
        finally:
            self.skip_topk = was_skipped
