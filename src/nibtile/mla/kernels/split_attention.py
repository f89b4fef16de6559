"""Absorbed MLA attention with an online softmax, for decode and prefill alike.

All heads and queries of a request share its keys, so they are flattened into rows, and a program takes a tile of 16 to
64 rows and one split of the keys that those rows can see. A latent tile is loaded once and serves as both key and
value. With 512 + 64 features, 64 rows and two tiles of 64 keys fill Hopper's shared memory, and the 64 x 512
accumulator fills half of its registers. The number of splits follows from the shapes and each split's range from the
length on the device, so a CUDA graph stays right, and balanced, as a request grows.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.mla.kernels.features import feature_pointers, lane_alignment, lanes_of
from nibtile.mla.kernels.merge_splits import merge_splits
from nibtile.mla.paging import paging_of
from nibtile.mla.tuning import attention_config, split_count
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import await_inputs, launch, token_strides
from nibtile.runtime.kernels.packing import find_tile
from nibtile.runtime.packing import slot_count

_LN_2 = tl.constexpr(math.log(2))


@triton.jit
def _load_rows(
    source: tl.tuple,
    strides: tl.tuple,
    first_feature: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """A tile `[rows, TILE]` of `source = (base, row offsets, which rows exist)`, with zeros elsewhere."""
    base, rows, present = source
    features = first_feature + tl.arange(0, TILE)
    mask = present[:, None]
    if WIDTH % TILE:
        mask &= (features < WIDTH)[None, :]
    return tl.load(feature_pointers(base, rows, features, strides, LANES, ALIGN), mask=mask, other=0.0)


@triton.jit
def _add_wide_scores(
    scores: tl.tensor,
    queries: tl.tuple,
    query_strides: tl.tuple,
    keys: tl.tuple,
    key_strides: tl.tuple,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Add the products over features too many for a tile, reading the queries again for each tile of keys."""
    for start in range(0, WIDTH, 64):
        query = _load_rows(queries, query_strides, start, WIDTH, 64, LANES, 1)
        key = _load_rows(keys, key_strides, start, WIDTH, 64, LANES, 1)
        scores = tl.dot(query, tl.trans(key), scores, input_precision="ieee")
    return scores


@triton.jit
def _load_pages(
    table: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> tl.tensor:
    """The pages of the tile of keys from `start` on: a scalar if they share one."""
    if PAGE_SIZE % KEY_TILE == 0:
        keys = start
    else:
        keys = start + tl.arange(0, KEY_TILE)
    return tl.load(table + tl.cast(keys // PAGE_SIZE, tl.int64) * stride, mask=keys < end, other=0)


@triton.jit(do_not_specialize=["table_stride", "requests", "queries", "capacity", "pool_size"])
def _attention_kernel(
    q_latent: tl.tensor,
    q_rope: tl.tensor,
    latent_cache: tl.tensor,
    rope_cache: tl.tensor,
    lengths: tl.tensor,
    table: "tl.tensor | None",
    cu_seqlens: "tl.tensor | None",
    out: tl.tensor,
    lse: "tl.tensor | None",
    q_latent_strides: tl.tuple,
    q_rope_strides: tl.tuple,
    latent_strides: tl.tuple,
    rope_strides: tl.tuple,
    out_strides: tl.tuple,
    table_stride: tl.tensor,
    entry_stride: tl.tensor,
    requests: tl.tensor,
    queries: tl.tensor,
    capacity: tl.tensor,
    pool_size: tl.tensor,
    log2_scale: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SLABS: tl.constexpr,
    LANES: tl.constexpr,
    ALIGN: tl.constexpr,
    CAUSAL: tl.constexpr,
    RIGHT_PADDED: tl.constexpr,
    SPLIT: tl.constexpr,
    ROW_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    LATENT_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    WIDE: tl.constexpr = LATENT > LATENT_TILE or ROPE > ROPE_TILE
    first_feature = tl.program_id(2) * LATENT_TILE if WIDE else 0

    # Which rows of which request.
    if cu_seqlens is None:
        end_row = queries * HEADS
        row_tiles = tl.cdiv(end_row, ROW_TILE)
        request, first_row = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * ROW_TILE
        batch = tl.cast(request, tl.int64)
    else:
        request, first_row, end_row = find_tile(cu_seqlens, requests, queries, tl.program_id(0), HEADS, ROW_TILE)
        batch = 0
    if first_row >= end_row:
        return
    rows = first_row + tl.arange(0, ROW_TILE)
    owned, query, head = rows < end_row, (rows // HEADS).to(tl.int64), (rows % HEADS).to(tl.int64)

    # Which keys: those that the tile's last row sees, cut into equal runs of whole tiles.
    length = tl.load(lengths + request, mask=(request >= 0) & (request < requests), other=0)
    length = tl.minimum(tl.maximum(length, 0), capacity).to(tl.int32)
    if CAUSAL:
        first_position = length - end_row // HEADS
        if RIGHT_PADDED:
            first_position = tl.maximum(first_position, 0)
        last_visible = first_position + rows // HEADS
        length = tl.maximum(tl.minimum(length, first_position + (first_row + ROW_TILE - 1) // HEADS + 1), 0)
    run = tl.cdiv(tl.cdiv(length, KEY_TILE), tl.num_programs(1)) * KEY_TILE
    first_key = tl.program_id(1) * run
    end_key = tl.minimum(first_key + run, length)
    if table is not None:
        table += tl.cast(request, tl.int64) * table_stride
        page = _load_pages(table, entry_stride, first_key, end_key, PAGE_SIZE, KEY_TILE)

    q_rows = batch * q_latent_strides[0] + query * q_latent_strides[1] + head * q_latent_strides[2]
    latent_queries = (q_latent, q_rows, owned)
    q_rows = batch * q_rope_strides[0] + query * q_rope_strides[1] + head * q_rope_strides[2]
    rope_queries = (q_rope, q_rows, owned)
    if not WIDE:
        q_latent_tile = _load_rows(latent_queries, q_latent_strides, 0, LATENT, LATENT_TILE, LANES, ALIGN)
        if ROPE:
            q_rope_tile = _load_rows(rope_queries, q_rope_strides, 0, ROPE, ROPE_TILE, LANES, ALIGN)

    running_max = tl.full((ROW_TILE,), -float("inf"), tl.float32)
    total = tl.zeros((ROW_TILE,), tl.float32)
    sums = tl.zeros((ROW_TILE, LATENT_TILE), tl.float32)
    for start in range(first_key, end_key, KEY_TILE):
        # Where the tile's keys are. Pages are read one tile ahead, so that the loads of keys can be pipelined.
        step = tl.arange(0, KEY_TILE)
        present = step < end_key - start
        if table is None:
            outer, inner = tl.cast(request, tl.int64), tl.cast(start, tl.int64) + step
        else:
            if PAGE_SIZE % KEY_TILE == 0:
                inner = tl.cast(start % PAGE_SIZE, tl.int64) + step
            else:
                inner = ((start + step) % PAGE_SIZE).to(tl.int64)
            present &= (page >= 0) & (page < pool_size)
            if SLABS:
                outer, inner = tl.cast(request, tl.int64), page.to(tl.int64) * PAGE_SIZE + inner
                present &= inner < pool_size
            else:
                outer = page.to(tl.int64)
            page = _load_pages(table, entry_stride, start + KEY_TILE, end_key, PAGE_SIZE, KEY_TILE)
        latent_keys = (latent_cache, outer * latent_strides[0] + inner * latent_strides[1], present)
        rope_keys = (rope_cache, outer * rope_strides[0] + inner * rope_strides[1], present)

        # Scores, in log2 units.
        latent = _load_rows(latent_keys, latent_strides, first_feature, LATENT, LATENT_TILE, LANES, ALIGN)
        if WIDE:
            scores = tl.zeros((ROW_TILE, KEY_TILE), tl.float32)
            scores = _add_wide_scores(
                scores, latent_queries, q_latent_strides, latent_keys, latent_strides, LATENT, LANES
            )
            scores = (
                _add_wide_scores(scores, rope_queries, q_rope_strides, rope_keys, rope_strides, ROPE, LANES)
                * log2_scale
            )
        else:
            scores = tl.dot(q_latent_tile, tl.trans(latent), input_precision="ieee")
            if ROPE:
                rope = _load_rows(rope_keys, rope_strides, 0, ROPE, ROPE_TILE, LANES, ALIGN)
                scores = tl.dot(q_rope_tile, tl.trans(rope), scores, input_precision="ieee")
            scores *= log2_scale
        visible = present[None, :]
        if CAUSAL:
            visible &= (start + step)[None, :] <= last_visible[:, None]
        scores = tl.where(visible, scores, -float("inf"))

        # The online softmax. A row that has seen no key yet must not subtract -inf from -inf.
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        shift = tl.where(new_max == -float("inf"), 0.0, new_max)
        weights, shrink = tl.exp2(scores - shift[:, None]), tl.exp2(running_max - shift)
        total = total * shrink + tl.sum(weights, 1)
        sums = tl.dot(weights.to(latent.dtype), latent, sums * shrink[:, None], input_precision="ieee")
        running_max = new_max

    # A split's result goes to `[rows, splits, ...]`, for the merge.
    values = sums * tl.where(total == 0, 0.0, 1.0 / total)[:, None]
    features = first_feature + tl.arange(0, LATENT_TILE)
    flat_rows = batch * queries * HEADS + rows.to(tl.int64)
    if SPLIT:
        flat_rows = flat_rows * tl.num_programs(1) + tl.program_id(1)
        targets, stored = out + flat_rows[:, None] * LATENT + features[None, :], owned & (total != 0)
    else:
        out_rows = batch * out_strides[0] + query * out_strides[1] + head * out_strides[2]
        targets, stored = feature_pointers(out, out_rows, features, out_strides, LANES, ALIGN), owned
    tl.store(targets, values, mask=stored[:, None] & (features < LATENT)[None, :])
    if lse is not None:
        tl.store(lse + flat_rows, (running_max + tl.log2(total)) * _LN_2, mask=owned & (first_feature == 0))


def attention(
    q_latent: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    lengths: Tensor,
    block_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    scale: float,
    causal: bool,
    right_padded: bool,
    slab_page_size: int,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    if out.numel() == 0:
        return
    gpu, (batch, queries, heads), requests = gpu_of(out.device), out.shape[:3], lengths.shape[0]
    lanes = lanes_of(out, 3)
    latent_width, rope_width = (q.shape[3] * (lanes or 1) for q in (q_latent, q_rope))
    page_size, pool_size, capacity = paging_of(latent_cache, block_table, slab_page_size)
    table_strides = (0, 1) if block_table is None else block_table.stride()

    # Packed requests are taken to be alike, since their sizes are on the device.
    busy_requests = batch if cu_seqlens_q is None else max(1, min(requests, queries))
    request_rows = heads * ceil_div(batch * queries, busy_requests)
    config = attention_config(gpu, min(request_rows, 64), latent_width, rope_width, out.element_size())
    row_tiles = busy_tiles = busy_requests * ceil_div(request_rows, config.row_tile)
    if cu_seqlens_q is not None:
        row_tiles, cu_seqlens_q = slot_count(queries * heads, requests, config.row_tile), cu_seqlens_q.contiguous()
    feature_tiles = ceil_div(latent_width, config.latent_tile)
    splits = split_count(gpu.processors, busy_tiles * feature_tiles, ceil_div(capacity, config.key_tile))

    parts, part_lses = out, lse
    if splits > 1:
        parts = out.new_empty((batch * queries * heads, splits, latent_width), dtype=torch.float32)
        part_lses = parts.new_empty(parts.shape[:2])
    launch(
        _attention_kernel,
        (row_tiles, splits, feature_tiles),
        gpu,
        *(q_latent, q_rope, latent_cache, rope_cache),
        *(lengths.contiguous(), block_table, cu_seqlens_q, parts, part_lses),
        *(q_latent.stride(), q_rope.stride(), token_strides(latent_cache), token_strides(rope_cache)),
        *(out.stride(), *table_strides, requests, queries, capacity, pool_size, scale / math.log(2)),
        HEADS=heads,
        LATENT=latent_width,
        ROPE=rope_width,
        PAGE_SIZE=page_size,
        SLABS=slab_page_size > 0,
        LANES=lanes,
        ALIGN=lane_alignment(lanes, q_latent, q_rope, latent_cache, rope_cache, out),
        CAUSAL=causal and queries > 1,
        RIGHT_PADDED=right_padded,
        SPLIT=splits > 1,
        ROW_TILE=config.row_tile,
        KEY_TILE=config.key_tile,
        LATENT_TILE=config.latent_tile,
        ROPE_TILE=config.rope_tile,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    if splits > 1:
        assert part_lses is not None
        merge_splits(gpu, parts, part_lses, out, lse)
