"""Absorbed MLA attention with an online softmax, for decode and prefill alike.

A program takes 16 to 64 rows of one of `common/splits.py`'s splits. A latent tile is loaded once and serves as both key
and value. With 512 + 64 features, 64 rows and two tiles of 64 keys fill Hopper's shared memory, and the 64 x 512
accumulator fills half of its registers.
"""

import triton
import triton.language as tl

from nibtile.mla.common.paging import key_range, load_entries, place_keys
from nibtile.mla.common.softmax import LN_2, online_softmax, with_sinks
from nibtile.mla.common.splits import SIZES, attend_in_splits, find_rows, find_split, flat_rows, store_split
from nibtile.mla.params import AttentionParams
from nibtile.mla.tiers.triton.heuristics import attention_config
from nibtile.mla.tiers.triton.rows import dequantized, load_rows, rows_at
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit
def _add_wide_scores(
    scores: tl.tensor,
    queries: tl.tuple,
    keys: tl.tuple,
    scales: "tl.tuple | None",
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> tl.tensor:
    """Add the products over features too many for a tile, reading the queries again for each tile of keys."""
    for start in range(0, WIDTH, 64):
        query = load_rows(queries, start, WIDTH, 64, LANES, 1)
        key = load_rows(keys, start, WIDTH, 64, LANES, 1)
        if scales is not None:
            key = dequantized(key, scales, start, WIDTH, CAPABILITY).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), scores, input_precision="ieee")
    return scores


@triton.jit(do_not_specialize=SIZES)
def _attention_kernel(
    q_latent: tl.tuple,
    q_rope: tl.tuple,
    latent_cache: tl.tuple,
    rope_cache: tl.tuple,
    latent_scales: "tl.tuple | None",
    lengths: "tl.tensor | None",
    table: "tl.tensor | None",
    first_keys: "tl.tensor | None",
    cu_seqlens: "tl.tensor | None",
    out: tl.tuple,
    lse: "tl.tensor | None",
    sinks: "tl.tensor | None",
    max_logits: "tl.tensor | None",
    table_stride: tl.tensor,
    entry_stride: tl.tensor,
    requests: tl.tensor,
    queries: tl.tensor,
    capacity: tl.tensor,
    pool_size: tl.tensor,
    page_tokens: tl.tensor,
    log2_scale: tl.tensor,
    CFG: tl.constexpr,
    CAPABILITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    WIDE: tl.constexpr = CFG.latent > CFG.latent_tile or CFG.rope > CFG.rope_tile
    first_feature = tl.program_id(2) * CFG.latent_tile if WIDE else 0

    request, batch, first_row, end_row = find_rows(cu_seqlens, requests, queries, CFG)
    if first_row >= end_row:
        return
    rows = first_row + tl.arange(0, CFG.block_m)
    owned, query, head = rows < end_row, (rows // CFG.heads).to(tl.int64), (rows % CFG.heads).to(tl.int64)
    keys = key_range(lengths, first_keys, request, (request >= 0) & (request < requests), capacity)
    first_key, start_key, end_key, first_position = find_split(keys, first_row, end_row, CFG)
    last_visible = first_position + rows // CFG.heads
    if table is not None:
        table += tl.cast(request, tl.int64) * table_stride
    entries = load_entries(table, entry_stride, start_key, end_key, CFG.page_size, CFG.block_n)

    index = batch, query, head
    latent_queries, rope_queries = rows_at(q_latent, index, owned), rows_at(q_rope, index, owned)
    if not WIDE:
        q_latent_tile = load_rows(latent_queries, 0, CFG.latent, CFG.latent_tile, CFG.lanes, CFG.align)
        if CFG.rope:
            q_rope_tile = load_rows(rope_queries, 0, CFG.rope, CFG.rope_tile, CFG.lanes, CFG.align)

    row_max = tl.full((CFG.block_m,), -float("inf"), tl.float32)
    row_sum = tl.zeros((CFG.block_m,), tl.float32)
    acc = tl.zeros((CFG.block_m, CFG.latent_tile), tl.float32)
    for start in range(start_key, end_key, CFG.block_n):
        # Where the tile's keys are. The table is read one tile ahead, so that the loads of keys can be pipelined.
        step = tl.arange(0, CFG.block_n)
        outer, inner, present = place_keys(
            start, step, entries, request, pool_size, page_tokens, CFG.mode, CFG.page_size
        )
        present &= step < end_key - start
        if first_keys is not None:
            present &= step >= first_key - start
        entries = load_entries(table, entry_stride, start + CFG.block_n, end_key, CFG.page_size, CFG.block_n)
        latent_keys = rows_at(latent_cache, (outer, inner), present)
        rope_keys = rows_at(rope_cache, (outer, inner), present)

        # Scores, in log2 units.
        latent = load_rows(latent_keys, first_feature, CFG.latent, CFG.latent_tile, CFG.lanes, CFG.align)
        scales = None
        if latent_scales is not None:
            scales = rows_at(latent_scales, (outer, inner), present)
            latent = dequantized(latent, scales, first_feature, CFG.latent, CAPABILITY).to(
                q_latent.ptr.dtype.element_ty
            )
        if WIDE:
            scores = tl.zeros((CFG.block_m, CFG.block_n), tl.float32)
            scores = _add_wide_scores(scores, latent_queries, latent_keys, scales, CFG.latent, CFG.lanes, CAPABILITY)
            scores = _add_wide_scores(scores, rope_queries, rope_keys, None, CFG.rope, CFG.lanes, CAPABILITY)
        else:
            scores = tl.dot(q_latent_tile, tl.trans(latent), input_precision="ieee")
            if CFG.rope:
                rope = load_rows(rope_keys, 0, CFG.rope, CFG.rope_tile, CFG.lanes, CFG.align)
                scores = tl.dot(q_rope_tile, tl.trans(rope), scores, input_precision="ieee")
        visible = present[None, :]
        if CFG.causal:
            visible &= (start + step)[None, :] <= last_visible[:, None]
        scores = tl.where(visible, scores * log2_scale, -float("inf"))
        row_max, row_sum, acc = online_softmax(scores, latent, row_max, row_sum, acc)

    total = with_sinks(row_sum, sinks, head, row_max)
    values, tile = acc * tl.where(total == 0, 0.0, 1.0 / total)[:, None], (batch, queries, end_row)
    store_split(out, tile, rows, first_feature + tl.arange(0, CFG.latent_tile), values, row_sum != 0, CFG)
    if lse is not None:
        tl.store(lse + flat_rows(tile, rows, CFG), (row_max + tl.log2(row_sum)) * LN_2, owned & (first_feature == 0))
    if max_logits is not None:
        tl.atomic_max(max_logits + batch * queries * CFG.heads + rows, row_max * LN_2, owned, sem="relaxed")


def attention(params: AttentionParams) -> None:
    if params.out.numel() == 0:
        return
    rows, fp8 = min(params.out.shape[2] * params.busy_queries, 64), params.latent_scales is not None
    config = attention_config(gpu_of(params.out.device), rows, *params.widths, params.out.element_size(), fp8)
    attend_in_splits(_attention_kernel, params, config)
