"""Multiply a cache's latent rows by the up-projection, for the expanded form of prefill.

A program gathers 128 keys from their pages and makes one tile of their keys and values. Tiles past a request's length
are skipped, and are never read afterwards. In the others, a key that is absent comes out as zeros and is marked so.
The attention that follows then needs neither pages nor masked loads.
"""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.mla.common.expanded_cache import Expanded, empty_expanded
from nibtile.mla.common.paging import key_range, load_entries, place_keys
from nibtile.mla.heuristics import EXPANDED_KEYS
from nibtile.mla.params import AttentionParams
from nibtile.mla.tiers.triton.heuristics import expansion_config
from nibtile.mla.tiers.triton.rows import dequantized, load_rows
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import launch, token_strides
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit(do_not_specialize=["table_stride", "first_request", "longest", "pool_size"])
def _expand_kernel(
    latent_cache: tl.tensor,
    rope_cache: tl.tensor,
    latent_scales: "tl.tensor | None",
    lengths: tl.tensor,
    table: "tl.tensor | None",
    first_keys: "tl.tensor | None",
    weight: tl.tensor,
    expanded: tl.tensor,
    rope: tl.tensor,
    marks: tl.tensor,
    latent_strides: tl.tuple,
    rope_strides: tl.tuple,
    scale_strides: tl.tuple,
    weight_strides: tl.tuple,
    table_stride: tl.tensor,
    entry_stride: tl.tensor,
    first_request: tl.tensor,
    longest: tl.tensor,
    pool_size: tl.tensor,
    columns: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    MODE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    LATENT_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    CAPABILITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    column_tiles, key_tiles = tl.cdiv(columns, COLUMN_TILE), tl.cdiv(longest, BLOCK_N)
    first_column, tile = tl.program_id(0) % column_tiles * COLUMN_TILE, tl.program_id(0) // column_tiles
    request, start = first_request + tile // key_tiles, tile % key_tiles * BLOCK_N
    first_key, length = key_range(lengths, first_keys, request, True, longest)
    if start >= length or start + BLOCK_N <= first_key:
        return

    step = tl.arange(0, BLOCK_N)
    if table is not None:
        table += request.to(tl.int64) * table_stride
    entries = load_entries(table, entry_stride, start, length, PAGE_SIZE, BLOCK_N)
    outer, inner, present = place_keys(start, step, entries, request, pool_size, 1, MODE, PAGE_SIZE)
    present &= (step < length - start) & (step >= first_key - start)
    keys = (latent_cache, outer * latent_strides[0] + inner * latent_strides[1], present)
    column = first_column + tl.arange(0, COLUMN_TILE)
    weights = (weight, column.to(tl.int64) * weight_strides[0], column < columns)

    acc = tl.zeros((BLOCK_N, COLUMN_TILE), tl.float32)
    for feature in range(0, LATENT, LATENT_TILE):
        latent = load_rows(keys, latent_strides, feature, LATENT, LATENT_TILE)
        if latent_scales is not None:
            scales = (latent_scales + outer * scale_strides[0] + inner * scale_strides[1], scale_strides[2], present)
            latent = dequantized(latent, scales, feature, LATENT, CAPABILITY).to(weight.dtype.element_ty)
        acc = tl.dot(latent, tl.trans(load_rows(weights, weight_strides, feature, LATENT, LATENT_TILE)), acc)
    rows = tile.to(tl.int64) * BLOCK_N + step
    tl.store(expanded + rows[:, None] * columns + column[None, :], acc, mask=(column < columns)[None, :])

    if first_column == 0:
        tl.store(marks + rows, present)
        if ROPE:
            source = (rope_cache, outer * rope_strides[0] + inner * rope_strides[1], present)
            targets = rope + rows[:, None] * ROPE_TILE + tl.arange(0, ROPE_TILE)[None, :]
            tl.store(targets, load_rows(source, rope_strides, 0, ROPE, ROPE_TILE))


def expand_cache(params: AttentionParams, weight: Tensor, requests: slice, longest: int) -> Expanded:
    """`weight` is `[heads * (nope + v), L]`."""
    latent_cache, rope_cache, scales, lengths, table, first_key = params[2:8]
    gpu, paging, (latent_width, rope_width) = gpu_of(weight.device), params.paging, params.widths
    config, columns, made = expansion_config(gpu), len(weight), empty_expanded(params, weight, requests, longest)
    launch(
        _expand_kernel,
        (made.marks.numel() // EXPANDED_KEYS * ceil_div(columns, config.column_tile),),
        gpu,
        *(latent_cache, rope_cache, scales, lengths, table, first_key, weight, *made[:3]),
        *(token_strides(latent_cache), token_strides(rope_cache), (0, 0, 0) if scales is None else scales.stride()),
        *(weight.stride(), *((0, 1) if table is None else table.stride())),
        *(requests.start, longest, paging.pool_size, columns),
        LATENT=latent_width,
        ROPE=rope_width,
        MODE=paging.mode,
        PAGE_SIZE=paging.page_size,
        BLOCK_N=EXPANDED_KEYS,
        COLUMN_TILE=config.column_tile,
        LATENT_TILE=config.latent_tile,
        ROPE_TILE=made.rope.shape[2],
        CAPABILITY=gpu.capability,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    return made
