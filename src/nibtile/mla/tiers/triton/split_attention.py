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
from nibtile.mla.tiers.triton.rows import dequantized, load_rows
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import launch, token_strides
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.varlen import find_tile
from nibtile.runtime.varlen import slot_count


@triton.jit
def _add_wide_scores(
    scores: tl.tensor,
    queries: tl.tuple,
    query_strides: tl.tuple,
    keys: tl.tuple,
    key_strides: tl.tuple,
    scales: "tl.tuple | None",
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> tl.tensor:
    """Add the products over features too many for a tile, reading the queries again for each tile of keys."""
    for start in range(0, WIDTH, 64):
        query = load_rows(queries, query_strides, start, WIDTH, 64, LANES, 1)
        key = load_rows(keys, key_strides, start, WIDTH, 64, LANES, 1)
        if scales is not None:
            key = dequantized(key, scales, start, WIDTH, CAPABILITY).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), scores, input_precision="ieee")
    return scores


@triton.jit(do_not_specialize=["table_stride", "requests", "queries", "capacity", "pool_size", "page_tokens"])
def _attention_kernel(
    q_latent: tl.tensor,
    q_rope: tl.tensor,
    latent_cache: tl.tensor,
    rope_cache: tl.tensor,
    latent_scales: "tl.tensor | None",
    lengths: "tl.tensor | None",
    table: "tl.tensor | None",
    first_keys: "tl.tensor | None",
    cu_seqlens: "tl.tensor | None",
    out: tl.tensor,
    lse: "tl.tensor | None",
    q_latent_strides: tl.tuple,
    q_rope_strides: tl.tuple,
    latent_strides: tl.tuple,
    rope_strides: tl.tuple,
    scale_strides: tl.tuple,
    out_strides: tl.tuple,
    table_stride: tl.tensor,
    entry_stride: tl.tensor,
    requests: tl.tensor,
    queries: tl.tensor,
    capacity: tl.tensor,
    pool_size: tl.tensor,
    page_tokens: tl.tensor,
    log2_scale: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    MODE: tl.constexpr,
    LANES: tl.constexpr,
    ALIGN: tl.constexpr,
    CAUSAL: tl.constexpr,
    RIGHT_PADDED: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LATENT_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    CAPABILITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    WIDE: tl.constexpr = LATENT > LATENT_TILE or ROPE > ROPE_TILE
    first_feature = tl.program_id(2) * LATENT_TILE if WIDE else 0

    # Which rows of which request.
    if cu_seqlens is None:
        end_row = queries * HEADS
        row_tiles = tl.cdiv(end_row, BLOCK_M)
        request, first_row = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * BLOCK_M
        batch = tl.cast(request, tl.int64)
    else:
        request, first_row, end_row = find_tile(cu_seqlens, requests, queries, tl.program_id(0), HEADS, BLOCK_M)
        batch = 0
    if first_row >= end_row:
        return
    rows = first_row + tl.arange(0, BLOCK_M)
    owned, query, head = rows < end_row, (rows // HEADS).to(tl.int64), (rows % HEADS).to(tl.int64)

    # Which keys: those that the tile's last row sees, cut into equal runs of whole tiles.
    first_key, length = key_range(lengths, first_keys, request, (request >= 0) & (request < requests), capacity)
    if CAUSAL:
        first_position = length - end_row // HEADS
        if RIGHT_PADDED:
            first_position = tl.maximum(first_position, 0)
        last_visible = first_position + rows // HEADS
        length = tl.maximum(tl.minimum(length, first_position + (first_row + BLOCK_M - 1) // HEADS + 1), 0)
    first_tile = first_key // BLOCK_N
    run = tl.cdiv(tl.maximum(tl.cdiv(length, BLOCK_N) - first_tile, 0), tl.num_programs(1)) * BLOCK_N
    start_key = first_tile * BLOCK_N + tl.program_id(1) * run
    end_key = tl.minimum(start_key + run, length)
    if table is not None:
        table += tl.cast(request, tl.int64) * table_stride
    entries = load_entries(table, entry_stride, start_key, end_key, PAGE_SIZE, BLOCK_N)

    q_rows = batch * q_latent_strides[0] + query * q_latent_strides[1] + head * q_latent_strides[2]
    latent_queries = (q_latent, q_rows, owned)
    q_rows = batch * q_rope_strides[0] + query * q_rope_strides[1] + head * q_rope_strides[2]
    rope_queries = (q_rope, q_rows, owned)
    if not WIDE:
        q_latent_tile = load_rows(latent_queries, q_latent_strides, 0, LATENT, LATENT_TILE, LANES, ALIGN)
        if ROPE:
            q_rope_tile = load_rows(rope_queries, q_rope_strides, 0, ROPE, ROPE_TILE, LANES, ALIGN)

    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, LATENT_TILE), tl.float32)
    for start in range(start_key, end_key, BLOCK_N):
        # Where the tile's keys are. The table is read one tile ahead, so that the loads of keys can be pipelined.
        step = tl.arange(0, BLOCK_N)
        outer, inner, present = place_keys(start, step, entries, request, pool_size, page_tokens, MODE, PAGE_SIZE)
        present &= step < end_key - start
        if first_keys is not None:
            present &= step >= first_key - start
        entries = load_entries(table, entry_stride, start + BLOCK_N, end_key, PAGE_SIZE, BLOCK_N)
        latent_keys = (latent_cache, outer * latent_strides[0] + inner * latent_strides[1], present)
        rope_keys = (rope_cache, outer * rope_strides[0] + inner * rope_strides[1], present)

        # Scores, in log2 units.
        latent = load_rows(latent_keys, latent_strides, first_feature, LATENT, LATENT_TILE, LANES, ALIGN)
        scales = None
        if latent_scales is not None:
            scales = (latent_scales + outer * scale_strides[0] + inner * scale_strides[1], scale_strides[2], present)
            latent = dequantized(latent, scales, first_feature, LATENT, CAPABILITY).to(q_latent.dtype.element_ty)
        if WIDE:
            scores = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            scores = _add_wide_scores(
                scores, latent_queries, q_latent_strides, latent_keys, latent_strides, scales, LATENT, LANES, CAPABILITY
            )
            scores = _add_wide_scores(
                scores, rope_queries, q_rope_strides, rope_keys, rope_strides, None, ROPE, LANES, CAPABILITY
            )
        else:
            scores = tl.dot(q_latent_tile, tl.trans(latent), input_precision="ieee")
            if ROPE:
                rope = load_rows(rope_keys, rope_strides, 0, ROPE, ROPE_TILE, LANES, ALIGN)
                scores = tl.dot(q_rope_tile, tl.trans(rope), scores, input_precision="ieee")
        visible = present[None, :]
        if CAUSAL:
            visible &= (start + step)[None, :] <= last_visible[:, None]
        scores = tl.where(visible, scores * log2_scale, -float("inf"))
        row_max, row_sum, acc = online_softmax(scores, latent, row_max, row_sum, acc)

    # A split's result goes to `[rows, splits, ...]`, for the merge.
    values = acc * tl.where(row_sum == 0, 0.0, 1.0 / row_sum)[:, None]
    features = first_feature + tl.arange(0, LATENT_TILE)
    flat_rows = batch * queries * HEADS + rows.to(tl.int64)
    if SPLIT:
        flat_rows = flat_rows * tl.num_programs(1) + tl.program_id(1)
        targets, stored = out + flat_rows[:, None] * LATENT + features[None, :], owned & (row_sum != 0)
    else:
        out_rows = batch * out_strides[0] + query * out_strides[1] + head * out_strides[2]
        targets, stored = feature_pointers(out, out_rows, features, out_strides, LANES, ALIGN), owned
    tl.store(targets, values, mask=stored[:, None] & (features < LATENT)[None, :])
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

    parts, part_lses = split_results(out, lse, splits)
    launch(
        _attention_kernel,
        (row_tiles, splits, feature_tiles),
        gpu,
        *(q_latent, q_rope, latent_cache, rope_cache, scales),
        *(lengths, table, first_key, cu_seqlens_q, parts, part_lses),
        *(q_latent.stride(), q_rope.stride(), token_strides(latent_cache), token_strides(rope_cache)),
        *((0, 0, 0) if scales is None else scales.stride(), out.stride()),
        *((0, 1) if table is None else table.stride()),
        *(params.requests, queries, paging.capacity, paging.pool_size, latent_cache.shape[1] or 1),
        params.scale / math.log(2),
        HEADS=heads,
        LATENT=latent_width,
        ROPE=rope_width,
        PAGE_SIZE=paging.page_size,
        MODE=paging.mode,
        LANES=lanes,
        ALIGN=lane_alignment(lanes, q_latent, q_rope, latent_cache, rope_cache, out),
        CAUSAL=params.causal and queries > 1,
        RIGHT_PADDED=params.right_padded,
        SPLIT=splits > 1,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        LATENT_TILE=config.latent_tile,
        ROPE_TILE=config.rope_tile,
        CAPABILITY=gpu.capability,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    if splits > 1:
        merge_splits(gpu, parts, part_lses, out, lse)
