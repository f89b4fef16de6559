"""Absorbed MLA attention on `mma.sync`, in 99 KiB of shared memory. docs/design/ampere.md argues the design.

A CTA takes 32 or 64 rows of one of `common/splits.py`'s splits, with a warp for each 8 rows. Four tiles of 16 keys
nearly fill shared memory, so the queries stay in registers. A tile takes three steps:

1. A pair of warps scores 16 rows, each over half of the features, and they swap halves of their sums.
2. Each warp has the softmax of 8 rows, and leaves its weights in shared memory.
3. Each warp multiplies all rows' weights by its own share of the values, so each value is read once.

The third runs a tile late, beside the next tile's softmax, so a tile takes one barrier of the whole CTA.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.mla.common.paging import key_range
from nibtile.mla.common.softmax import LN_2, with_sinks
from nibtile.mla.common.splits import SIZES, find_rows, find_split, flat_rows, store_split
from nibtile.mla.tiers.ampere.keys import KEYS, Cache, copy_keys, entry_of, places_of, stage_bytes
from nibtile.mla.tiers.ampere.products import add_values, load_queries, own_row, park, partial_scores, with_parked
from nibtile.mla.tiers.ampere.softmax import (
    EXCHANGE_BYTES,
    Row,
    all_shifts_stay,
    give_scores,
    publish,
    rescaled,
    softmax,
    take_scores,
    weights_of,
)
from nibtile.runtime.kernels.gluon import barrier, from_lane, shared_start, special_register, thread_numbers
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.warps import (
    as_tensor,
    flattened,
    quad_sum,
    release_shared,
    reserve_shared,
    upto,
    wait_for_copies,
    zero_accumulators,
)


@gluon.jit
def _stage(tile: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    return (tile & 3) * stage_bytes(CFG.latent, CFG.rope)


@gluon.jit
def _add_tile(
    acc: gl.tuple, places: gl.tuple, exchange: gl.tensor, tile: gl.tensor, DTYPE: gl.constexpr, CFG: gl.constexpr
) -> gl.tuple:
    """Tile -1 has no weight, and the first one's values stand in for its own."""
    return add_values(acc, places.for_values + _stage(gl.maximum(tile, 0), CFG), weights_of(exchange, tile), DTYPE)


@gluon.jit
def _store(acc: gl.tuple, out: gl.tuple, tile: gl.tuple, first_row: gl.tensor, CFG: gl.constexpr) -> None:
    """Through shared memory, 16 rows at a time."""
    WARPS: gl.constexpr = gl.num_warps()
    TILES: gl.constexpr = len(acc) // WARPS
    VECTOR: gl.constexpr = 128 // out.ptr.dtype.element_ty.primitive_bitwidth
    LINES: gl.constexpr = gl.BlockedLayout([1, VECTOR], [2, 16], [WARPS, 1], [1, 0])
    for part in gl.static_range(WARPS // 2):
        # Axes: warp, g, l, 8 rows, 16 values, 8 values, the row of a pair.
        values = as_tensor(flattened(acc[2 * part * TILES : 2 * (part + 1) * TILES])).to(out.ptr.dtype.element_ty)
        values = values.reshape([WARPS, 8, 4, 2, TILES, 2, 2]).permute(3, 2, 6, 0, 4, 5, 1).reshape([16, CFG.latent])
        rows = first_row + 16 * part + gl.arange(0, 16, gl.SliceLayout(1, LINES))
        features = gl.arange(0, CFG.latent, gl.SliceLayout(0, LINES))
        store_split(out, tile, rows, features, gl.convert_layout(values, LINES), True, CFG)


@gluon.jit(do_not_specialize=SIZES)
def ampere_attention_kernel(
    q_latent: gl.tuple,
    q_rope: gl.tuple,
    latent_cache: gl.tuple,
    rope_cache: gl.tuple,
    latent_scales: None,
    lengths: "gl.tensor | None",
    table: "gl.tensor | None",
    first_keys: "gl.tensor | None",
    cu_seqlens: "gl.tensor | None",
    out: gl.tuple,
    lse: "gl.tensor | None",
    sinks: "gl.tensor | None",
    max_logits: None,
    table_stride: gl.tensor,
    entry_stride: gl.tensor,
    requests: gl.tensor,
    queries: gl.tensor,
    capacity: gl.tensor,
    pool_size: gl.tensor,
    page_tokens: gl.tensor,
    log2_scale: gl.tensor,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    pdl_wait(PDL)
    DTYPE: gl.constexpr = q_latent.ptr.dtype.element_ty
    STAGE: gl.constexpr = stage_bytes(CFG.latent, CFG.rope)
    request, batch, first_row, end_row = find_rows(cu_seqlens, requests, queries, CFG)
    if first_row >= end_row:
        return
    keys = key_range(lengths, first_keys, request, (request >= 0) & (request < requests), capacity)
    first_key, start_key, end_key, first_position = find_split(keys, first_row, end_row, CFG)
    if table is not None:
        table += request.to(gl.int64) * table_stride
    cache = Cache(request, pool_size, page_tokens, entry_stride, first_key, end_key)

    memory = reserve_shared(4 * STAGE + (EXCHANGE_BYTES + 1024 * CFG.parked) * gl.num_warps())
    exchange, parking = shared_start() + 4 * STAGE, shared_start() + 4 * STAGE + EXCHANGE_BYTES * gl.num_warps()
    places, caches = places_of(CFG), (latent_cache, rope_cache)
    entries = [entry_of(table, cache, places, start_key + each * KEYS, CFG) for each in upto(3)]
    own_queries = load_queries(q_latent, q_rope, (batch, first_row, gl.where(start_key < end_key, end_row, 0)), CFG)
    copies = from_lane(special_register("tid.x"), 0) < 128  # ptxas then knows that a warp stays together
    if copies:
        for ahead in gl.static_range(2):
            copy_keys(caches, cache, places, entries[ahead], start_key + ahead * KEYS, _stage(ahead, CFG), CFG)
    own_queries = park(own_queries, parking, CFG)

    acc, entry, no_weights = zero_accumulators(CFG.latent // 16), entries[2], gl.zeros_like(thread_numbers())
    row, tiles = Row(acc[0][0] - float("inf"), acc[0][0], acc[0][0]), gl.cdiv(gl.maximum(end_key - start_key, 0), KEYS)
    publish(weights_of(exchange, -1), (no_weights, no_weights), 1.0 + acc[0][0])
    for tile in tl.range(tiles, disable_licm=True):  # what it hoisted would spill
        wait_for_copies(1)
        barrier()
        start, stage = start_key + tile * KEYS, _stage(tile, CFG)
        all_queries = with_parked(own_queries, parking, CFG)
        scores = give_scores(partial_scores(all_queries, places.for_scores + stage, DTYPE), exchange)
        if copies:
            copy_keys(caches, cache, places, entry, start + 2 * KEYS, _stage(tile + 2, CFG), CFG)
            entry = entry_of(table, cache, places, start + 3 * KEYS, CFG)
        visible = first_position - start + (first_row + own_row()) // CFG.heads
        if not all_shifts_stay(weights_of(exchange, tile - 1)):
            acc = rescaled(acc, weights_of(exchange, tile - 1))
        row, pairs, factor = softmax(take_scores(scores, exchange, stage, visible, log2_scale, CFG), row, DTYPE)
        acc = _add_tile(acc, places, exchange, tile - 1, DTYPE, CFG)
        publish(weights_of(exchange, tile), pairs, factor)

    place, own = (batch, queries, end_row), first_row + own_row()
    rounded = with_sinks(quad_sum(row.rounded), sinks, own % CFG.heads, row.shift)
    if lse is not None:
        gl.store(lse + flat_rows(place, own, CFG), (row.shift + gl.log2(quad_sum(row.exact))) * LN_2, own < end_row)
    wait_for_copies(0)
    if CFG.split and tiles == 0:  # the merge reads no part of it
        return
    barrier()
    final = weights_of(exchange, tiles)
    publish(final, (no_weights, no_weights), gl.where(rounded == 0, 0.0, 1.0 / rounded))
    acc = _add_tile(rescaled(acc, weights_of(exchange, tiles - 1)), places, exchange, tiles - 1, DTYPE, CFG)
    barrier()
    acc = rescaled(acc, final)
    barrier()
    release_shared(memory)
    _store(acc, out, place, first_row, CFG)
