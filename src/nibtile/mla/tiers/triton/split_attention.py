"""Absorbed MLA attention with an online softmax, for decode and prefill alike.

All heads and queries of a request share its keys, so they are flattened into rows, and a program takes a tile of 16 to
64 rows and one split of the keys that those rows can see. A latent tile is loaded once and serves as both key and
value. With 512 + 64 features, 64 rows and two tiles of 64 keys fill Hopper's shared memory, and the 64 x 512
accumulator fills half of its registers. The number of splits follows from the shapes and each split's range from the
length on the device, so a CUDA graph stays right, and balanced, as a request grows.
"""

import math

import triton
import triton.language as tl

from nibtile.mla.common.features import feature_pointers, lane_alignment, lanes_of
from nibtile.mla.common.merge_splits import merge_splits, split_results
from nibtile.mla.common.paging import key_range, load_entries, place_keys
from nibtile.mla.common.softmax import LN_2, online_softmax
from nibtile.mla.heuristics import split_count
from nibtile.mla.params import AttentionParams
from nibtile.mla.tiers.triton.heuristics import attention_config
from nibtile.mla.tiers.triton.rows import cache_arguments, dequantized, load_rows, rows_at
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import Strided, kernel_config, offset_of, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.varlen import find_tile
from nibtile.runtime.varlen import slot_count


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


@triton.jit(do_not_specialize=["table_stride", "requests", "queries", "capacity", "pool_size", "page_tokens"])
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

    # Which rows of which request.
    if cu_seqlens is None:
        end_row = queries * CFG.heads
        row_tiles = tl.cdiv(end_row, CFG.block_m)
        request, first_row = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * CFG.block_m
        batch = tl.cast(request, tl.int64)
    else:
        request, first_row, end_row = find_tile(cu_seqlens, requests, queries, tl.program_id(0), CFG.heads, CFG.block_m)
        batch = 0
    if first_row >= end_row:
        return
    rows = first_row + tl.arange(0, CFG.block_m)
    owned, query, head = rows < end_row, (rows // CFG.heads).to(tl.int64), (rows % CFG.heads).to(tl.int64)

    # Which keys: those that the tile's last row sees, cut into equal runs of whole tiles.
    first_key, length = key_range(lengths, first_keys, request, (request >= 0) & (request < requests), capacity)
    if CFG.causal:
        first_position = length - end_row // CFG.heads
        if CFG.right_padded:
            first_position = tl.maximum(first_position, 0)
        last_visible = first_position + rows // CFG.heads
        length = tl.maximum(tl.minimum(length, first_position + (first_row + CFG.block_m - 1) // CFG.heads + 1), 0)
    first_tile = first_key // CFG.block_n
    run = tl.cdiv(tl.maximum(tl.cdiv(length, CFG.block_n) - first_tile, 0), tl.num_programs(1)) * CFG.block_n
    start_key = first_tile * CFG.block_n + tl.program_id(1) * run
    end_key = tl.minimum(start_key + run, length)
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

    # A split's result goes to `[rows, splits, ...]`, for the merge.
    values = acc * tl.where(row_sum == 0, 0.0, 1.0 / row_sum)[:, None]
    features = first_feature + tl.arange(0, CFG.latent_tile)
    flat_rows = batch * queries * CFG.heads + rows.to(tl.int64)
    if CFG.split:
        flat_rows = flat_rows * tl.num_programs(1) + tl.program_id(1)
        targets, stored = out.ptr + flat_rows[:, None] * CFG.latent + features[None, :], owned & (row_sum != 0)
    else:
        targets, stored = feature_pointers(out, offset_of(out, index), features, CFG.lanes, CFG.align), owned
    tl.store(targets, values, mask=stored[:, None] & (features < CFG.latent)[None, :])
    if lse is not None:
        tl.store(lse + flat_rows, (row_max + tl.log2(row_sum)) * LN_2, mask=owned & (first_feature == 0))


def attention(params: AttentionParams) -> None:
    params = params.with_contiguous_vectors()
    q_latent, q_rope, latent_cache, rope_cache, scales, lengths, table, first_key, cu_seqlens_q = params[:9]
    out, lse, paging = params.out, params.lse, params.paging
    if out.numel() == 0:
        return
    gpu, (queries, heads), lanes = gpu_of(out.device), out.shape[1:3], lanes_of(out, 3)
    latent_width, rope_width = params.widths

    request_rows = heads * params.busy_queries
    config = attention_config(
        gpu, min(request_rows, 64), latent_width, rope_width, out.element_size(), scales is not None
    )
    row_tiles = busy_tiles = params.busy_requests * ceil_div(request_rows, config.block_m)
    if cu_seqlens_q is not None:
        row_tiles = slot_count(queries * heads, params.requests, config.block_m)
    feature_tiles = ceil_div(latent_width, config.latent_tile)
    splits = split_count(gpu.num_sms, busy_tiles * feature_tiles, ceil_div(paging.capacity, config.block_n))

    constants = kernel_config(
        **vars(config),
        heads=heads,
        latent=latent_width,
        rope=rope_width,
        page_size=paging.page_size,
        mode=paging.mode,
        lanes=lanes,
        align=lane_alignment(lanes, q_latent, q_rope, latent_cache, rope_cache, out),
        causal=params.causal and queries > 1,
        right_padded=params.right_padded,
        split=splits > 1,
    )
    parts, part_lses = split_results(out, lse, splits)
    launch(
        _attention_kernel,
        (row_tiles, splits, feature_tiles),
        *(strided(q_latent), strided(q_rope), *cache_arguments(params), lengths, table, first_key, cu_seqlens_q),
        *(Strided(parts, out.stride()), part_lses, *((0, 1) if table is None else table.stride())),
        *(params.requests, queries, paging.capacity, paging.pool_size, latent_cache.shape[1] or 1),
        *(params.scale / math.log(2), constants),
        num_warps=config.warps,
        num_stages=config.stages,
    )
    if splits > 1:
        merge_splits(gpu, parts, part_lses, out, lse)
