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
from nibtile.mla.common.splits import cache_arguments
from nibtile.mla.heuristics import EXPANDED_KEYS
from nibtile.mla.params import AttentionParams
from nibtile.mla.tiers.triton.heuristics import expansion_config
from nibtile.mla.tiers.triton.rows import dequantized, load_rows, rows_at
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import kernel_config, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit(do_not_specialize=["table_stride", "first_request", "longest", "pool_size"])
def _expand_kernel(
    latent_cache: tl.tuple,
    rope_cache: tl.tuple,
    latent_scales: "tl.tuple | None",
    lengths: tl.tensor,
    table: "tl.tensor | None",
    first_keys: "tl.tensor | None",
    weight: tl.tuple,
    expanded: tl.tensor,
    rope: tl.tensor,
    marks: tl.tensor,
    table_stride: tl.tensor,
    entry_stride: tl.tensor,
    first_request: tl.tensor,
    longest: tl.tensor,
    pool_size: tl.tensor,
    columns: tl.tensor,
    CFG: tl.constexpr,
    CAPABILITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    column_tiles, key_tiles = tl.cdiv(columns, CFG.column_tile), tl.cdiv(longest, CFG.block_n)
    first_column, tile = tl.program_id(0) % column_tiles * CFG.column_tile, tl.program_id(0) // column_tiles
    request, start = first_request + tile // key_tiles, tile % key_tiles * CFG.block_n
    first_key, length = key_range(lengths, first_keys, request, True, longest)
    if start >= length or start + CFG.block_n <= first_key:
        return

    step = tl.arange(0, CFG.block_n)
    if table is not None:
        table += request.to(tl.int64) * table_stride
    entries = load_entries(table, entry_stride, start, length, CFG.page_size, CFG.block_n)
    outer, inner, present = place_keys(start, step, entries, request, pool_size, 1, CFG.mode, CFG.page_size)
    present &= (step < length - start) & (step >= first_key - start)
    keys = rows_at(latent_cache, (outer, inner), present)
    column = first_column + tl.arange(0, CFG.column_tile)
    weights = rows_at(weight, (column,), column < columns)

    acc = tl.zeros((CFG.block_n, CFG.column_tile), tl.float32)
    for feature in range(0, CFG.latent, CFG.latent_tile):
        latent = load_rows(keys, feature, CFG.latent, CFG.latent_tile)
        if latent_scales is not None:
            scales = rows_at(latent_scales, (outer, inner), present)
            latent = dequantized(latent, scales, feature, CFG.latent, CAPABILITY).to(weight.ptr.dtype.element_ty)
        acc = tl.dot(latent, tl.trans(load_rows(weights, feature, CFG.latent, CFG.latent_tile)), acc)
    rows = tile.to(tl.int64) * CFG.block_n + step
    tl.store(expanded + rows[:, None] * columns + column[None, :], acc, mask=(column < columns)[None, :])

    if first_column == 0:
        tl.store(marks + rows, present)
        if CFG.rope:
            source = rows_at(rope_cache, (outer, inner), present)
            targets = rope + rows[:, None] * CFG.rope_tile + tl.arange(0, CFG.rope_tile)[None, :]
            tl.store(targets, load_rows(source, 0, CFG.rope, CFG.rope_tile))


def expand_cache(params: AttentionParams, weight: Tensor, requests: slice, longest: int) -> Expanded:
    """`weight` is `[heads * (nope + v), L]`."""
    gpu, table, paging, (latent, rope) = gpu_of(weight.device), params.table, params.paging, params.widths
    config, columns, made = expansion_config(gpu), len(weight), empty_expanded(params, weight, requests, longest)
    sizes = {"latent": latent, "rope": rope, "block_n": EXPANDED_KEYS, "rope_tile": made.rope.shape[2]}
    launch(
        _expand_kernel,
        (made.marks.numel() // EXPANDED_KEYS * ceil_div(columns, config.column_tile),),
        *(*cache_arguments(params), params.lengths, table, params.first_key, strided(weight), *made[:3]),
        *(*((0, 1) if table is None else table.stride()), requests.start, longest, paging.pool_size, columns),
        kernel_config(**vars(config), **sizes, mode=paging.mode, page_size=paging.page_size),
        num_warps=config.warps,
        num_stages=config.stages,
    )
    return made
