"""Absorbed attention by split-KV, as the triton and the ampere tier launch it.

All heads and queries of a request share its keys, so they are flattened into rows. A program takes a tile of rows and
one split of the keys that those rows can see. The number of splits follows from the shapes and each split's range from
the length on the device, so a CUDA graph stays right, and balanced, as a request grows.
"""

import math
from typing import Any

import triton
import triton.language as tl

from nibtile.mla.common.features import feature_pointers, lane_alignment, lanes_of
from nibtile.mla.common.merge_splits import merge_splits, split_results
from nibtile.mla.heuristics import AttentionConfig, split_count
from nibtile.mla.params import AttentionParams
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import Strided, by_token, kernel_config, offset_of, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.varlen import find_tile
from nibtile.runtime.varlen import slot_count

SIZES = ["table_stride", "requests", "queries", "capacity", "pool_size", "page_tokens"]  # not to be specialised on


@triton.jit
def find_rows(cu_seqlens: "tl.tensor | None", requests: tl.tensor, queries: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    """The program's request, its batch entry, its first row, and the row past the request's last."""
    if cu_seqlens is None:
        end_row = queries * CFG.heads
        row_tiles = tl.cdiv(end_row, CFG.block_m)
        request, first_row = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * CFG.block_m
        batch = tl.cast(request, tl.int64)
    else:
        request, first_row, end_row = find_tile(cu_seqlens, requests, queries, tl.program_id(0), CFG.heads, CFG.block_m)
        batch = 0
    return request, batch, first_row, end_row


@triton.jit
def find_split(keys: tl.tuple, first_row: tl.tensor, end_row: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    """The `key_range` that the tile's last row sees is cut into equal runs of whole tiles.

    Returns the request's first key, the run's start and end, and the last key that a causal row 0 sees.
    """
    first_key, length = keys
    first_position = length - end_row // CFG.heads
    if CFG.right_padded:
        first_position = tl.maximum(first_position, 0)
    if CFG.causal:
        length = tl.maximum(tl.minimum(length, first_position + (first_row + CFG.block_m - 1) // CFG.heads + 1), 0)
    first_tile = first_key // CFG.block_n
    run = tl.cdiv(tl.maximum(tl.cdiv(length, CFG.block_n) - first_tile, 0), tl.num_programs(1)) * CFG.block_n
    start_key = first_tile * CFG.block_n + tl.program_id(1) * run
    return first_key, start_key, tl.minimum(start_key + run, length), first_position


@triton.jit
def flat_rows(tile: tl.tuple, rows: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """Among `[rows]`, or for the merge among `[rows, splits]`. A `tile` is its batch entry, S and its end row."""
    flat = tile[0] * tile[1] * CFG.heads + rows.to(tl.int64)
    return flat * tl.num_programs(1) + tl.program_id(1) if CFG.split else flat


@triton.jit
def store_split(
    out: tl.tuple,
    tile: tl.tuple,
    rows: tl.tensor,
    features: tl.tensor,
    values: tl.tensor,
    has_keys: tl.tensor,
    CFG: tl.constexpr,
) -> None:
    if CFG.split:
        targets = out.ptr + flat_rows(tile, rows, CFG)[:, None] * CFG.latent + features[None, :]
        stored = (rows < tile[2]) & has_keys
    else:
        offsets = offset_of(out, (tile[0], rows // CFG.heads, rows % CFG.heads))
        targets, stored = feature_pointers(out, offsets, features, CFG.lanes, CFG.align), rows < tile[2]
    tl.store(targets, values, mask=stored[:, None] & (features < CFG.latent)[None, :])


def cache_arguments(params: AttentionParams) -> tuple[Strided | None, ...]:
    return by_token(params.latent_cache), by_token(params.rope_cache), strided(params.latent_scales)


def attend_in_splits(kernel: Any, params: AttentionParams, config: AttentionConfig) -> None:
    params = params.with_contiguous_vectors()
    q_latent, q_rope, latent_cache, rope_cache, _, lengths, table, first_key, cu_seqlens_q = params[:9]
    out, lse, paging, (latent_width, rope_width) = params.out, params.lse, params.paging, params.widths
    gpu, (queries, heads), lanes = gpu_of(out.device), out.shape[1:3], lanes_of(out, 3)

    row_tiles = busy_tiles = params.busy_requests * ceil_div(heads * params.busy_queries, config.block_m)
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
        kernel,
        (row_tiles, splits, feature_tiles),
        *(strided(q_latent), strided(q_rope), *cache_arguments(params), lengths, table, first_key, cu_seqlens_q),
        *(Strided(parts, out.stride()), part_lses, params.sinks if splits == 1 else None, params.max_logits),
        *((0, 1) if table is None else table.stride()),
        *(params.requests, queries, paging.capacity, paging.pool_size, latent_cache.shape[1] or 1),
        *(params.scale / math.log(2), constants),
        num_warps=config.warps,
        num_stages=config.stages,
    )
    if splits > 1:
        merge_splits(gpu, parts, part_lses, out, lse, params.sinks)
