"""What `kernels.expand_cache` makes, on Hopper.

A program takes 128 keys and a run of the weight's columns. Each of its two multipliers keeps 64 keys in registers, so
only the weight streams through L2, whose speed would otherwise be the limit.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nibtile.mla.common.expanded_cache import Expanded, empty_expanded
from nibtile.mla.common.paging import key_range
from nibtile.mla.heuristics import split_count
from nibtile.mla.params import Call
from nibtile.mla.tiers.hopper.dequantize import decoded
from nibtile.mla.tiers.hopper.expanded.storage import KEYS
from nibtile.mla.tiers.hopper.keys import ROWWISE, Cache, Span, feature_addresses, locate, look_up, rows_at
from nibtile.mla.tiers.hopper.launch import run_strides, tile_describer
from nibtile.mla.tiers.hopper.storage import GROUP, barriers, signal, stage_of, tiles
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.gluon import Constants, barrier, copy_tile, store_tile
from nibtile.runtime.kernels.launcher import Launcher

_OWN_KEYS = gl.constexpr(KEYS.value // 2)
_COLUMNS = gl.constexpr(128)  # of a stage, which is one scale's `GROUP` of features deep
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _COLUMNS.value, 16]))


class Ring(NamedTuple):
    weights: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


class Share(NamedTuple):
    start: gl.tensor  # among the request's keys
    row: gl.tensor  # among the expanded ones
    first_tile: gl.tensor  # of columns
    end_tile: gl.tensor


@gluon.jit
def _place(cache: gl.tuple, span: gl.tuple, start: gl.tensor, KIND: gl.constexpr) -> gl.tuple:
    steps = gl.arange(0, _OWN_KEYS, gl.SliceLayout(1, ROWWISE))
    return locate(cache, span, start, steps, look_up(cache, span, start, KIND)[0], KIND)


@gluon.jit
def _read(
    rows: gl.tensor, present: gl.tensor, FIRST: gl.constexpr, WIDTH: gl.constexpr, KIND: gl.constexpr
) -> gl.tensor:
    return gl.load(feature_addresses(rows, 1, FIRST, WIDTH, KIND), present[:, None], 0)


@gluon.jit
def _load(
    ring: gl.tuple,
    cache: gl.tuple,
    span: gl.tuple,
    share: gl.tuple,
    weight_described: gl.tensor,
    rope: gl.tensor,
    marks: gl.tensor,
    KIND: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = KIND.latent // GROUP
    for count in range((share.end_tile - share.first_tile) * GROUPS):
        stage, lap = stage_of(ring.weights, count)
        mbarrier.wait(ring.emptied.index(stage), lap ^ 1)
        mbarrier.expect(ring.filled.index(stage), _COLUMNS * GROUP * 2)
        corner = (share.first_tile + count // GROUPS) * _COLUMNS, count % GROUPS * GROUP
        copy_tile(weight_described, corner, ring.filled.index(stage), ring.weights.index(stage))

    if share.first_tile == 0:
        for first in gl.static_range(0, KEYS, _OWN_KEYS):
            place = _place(cache, span, share.start + first, KIND)
            rows = (share.row + first).to(gl.int64) + gl.arange(0, _OWN_KEYS, gl.SliceLayout(1, ROWWISE))
            gl.store(marks + rows, place[2].to(gl.int32))
            if KIND.rope:
                source = rows_at(cache.rope, cache.rope_strides, KIND.rope_stride, place)
                targets = feature_addresses(rope + rows * KIND.rope, 1, 0, KIND.rope, KIND)
                gl.store(targets, _read(source, place[2], 0, KIND.rope, KIND))


@gluon.jit
def _multiply(
    ring: gl.tuple,
    staging: gl.shared_memory_descriptor,
    cache: gl.tuple,
    span: gl.tuple,
    share: gl.tuple,
    out_described: gl.tensor,
    FIRST: gl.constexpr,
    KIND: gl.constexpr,
) -> None:
    """`staging` takes the keys on their way in, and the products on their way out."""
    GROUPS: gl.constexpr = KIND.latent // GROUP
    place = _place(cache, span, share.start + FIRST, KIND)
    rows = rows_at(cache.latent, cache.latent_strides, KIND.latent_stride, place)
    groups: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        values = _read(rows, place[2], group * GROUP, GROUP, KIND)
        if KIND.fp8:
            strides = cache.scale_strides
            scales = gl.load(
                cache.scales + place[0] * strides[0] + place[1] * strides[1] + group * strides[2], place[2], 0
            )
            values = decoded(values, scales[:, None], KIND.dtype)
        groups += (values,)
    keys: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        staging.store(groups[group])
        keys += (staging.load(gl.DotOperandLayout(0, _SUMS, 2)),)

    for tile in range(share.first_tile, share.end_tile):
        sums, count = gl.zeros([_OWN_KEYS, _COLUMNS], gl.float32, _SUMS), (tile - share.first_tile) * GROUPS
        for group in gl.static_range(GROUPS):
            stage, lap = stage_of(ring.weights, count + group)
            mbarrier.wait(ring.filled.index(stage), lap)
            weights = ring.weights.index(stage).permute((1, 0))
            sums = warpgroup_mma(keys[group], weights, sums, use_acc=group > 0, is_async=True)
            if group > 0:
                sums = warpgroup_mma_wait(1, deps=[sums])
                signal(ring.emptied.index(stage_of(ring.weights, count + group - 1)[0]))
        tma.store_wait(0)
        sums = warpgroup_mma_wait(0, deps=[sums])
        signal(ring.emptied.index(stage))
        staging.store(sums.to(KIND.dtype))
        fence_async_shared()
        barrier()
        store_tile(out_described, [share.row + FIRST, tile * _COLUMNS], staging)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*range(2, 6), *range(10, 22)])
def hopper_expansion_kernel(
    latent: gl.tensor,
    rope_cache: gl.tensor,
    scales: gl.tensor,
    lengths: gl.tensor,
    table: gl.tensor,
    first_keys: gl.tensor,
    weight_described: gl.tensor,
    out_described: gl.tensor,
    rope: gl.tensor,
    marks: gl.tensor,
    latent_page: gl.int64,
    rope_page: gl.int64,
    scales_page: gl.int64,
    scales_token: gl.int64,
    scales_group: gl.int64,
    table_request: gl.int64,
    table_entry: gl.int64,
    pool_size: gl.int32,
    first_request: gl.int32,
    longest: gl.int32,
    column_tiles: gl.int32,
    run: gl.int32,
    KIND: gl.constexpr,
) -> None:
    strides = (latent_page,), (rope_page,), (scales_page, scales_token, scales_group), (table_request, table_entry)
    cache = Cache(latent, rope_cache, scales, table, None, None, *strides, None, pool_size, None)
    ring = Ring(tiles(KIND.dtype, 6, _COLUMNS, GROUP), barriers(6, 1), barriers(6, 2))
    stagings = tiles(KIND.dtype, 1, _OWN_KEYS, _COLUMNS).index(0), tiles(KIND.dtype, 1, _OWN_KEYS, _COLUMNS).index(0)
    fence_async_shared()  # TMA is to arrive at the new barriers

    runs, key_tiles = gl.cdiv(column_tiles, run), gl.cdiv(longest, KEYS)
    first_tile, tile = gl.program_id(0) % runs * run, gl.program_id(0) // runs
    request = first_request + tile // key_tiles
    share = Share(tile % key_tiles * KEYS, tile * KEYS, first_tile, gl.minimum(first_tile + run, column_tiles))
    gdc_wait()
    gdc_launch_dependents()
    span = Span(request, *key_range(lengths, first_keys, request, True, longest))
    if (share.start < span.end) & (share.start + KEYS > span.first):
        gl.warp_specialize(
            [
                (_load, (ring, cache, span, share, weight_described, rope, marks, KIND)),
                (_multiply, (ring, stagings[0], cache, span, share, out_described, gl.constexpr(0), KIND)),
                (_multiply, (ring, stagings[1], cache, span, share, out_described, _OWN_KEYS, KIND)),
            ],
            [4, 4],
            [224, 224],  # with fewer, ptxas spills and then waits after every wgmma
        )


@functools.cache
def _launcher(index: int, types: tuple[torch.dtype | None, ...], **kind: Any) -> Launcher:
    """`types` are those that `kind` does not imply."""
    constants = Constants(lanes=0, key_by_key=False, **kind)
    return Launcher(hopper_expansion_kernel, index, constants, num_warps=4, maxnreg=168)


def expand_cache(call: Call, weight: Tensor, requests: slice, longest: int) -> Expanded:
    """`weight` is `[heads * (nope + v), L]`."""
    latent, rope, scales, lengths, table, first_key = tensors = call[2:8]
    gpu, paging, (latent_width, rope_width) = gpu_of(weight.device), call.paging, call.widths
    latent_strides, rope_strides = run_strides(latent, 2), run_strides(rope, 2)
    launcher = _launcher(
        gpu.index,
        tuple(None if each is None else each.dtype for each in (lengths, table, first_key)),
        latent=latent_width,
        rope=rope_width,
        dtype=gl.float16 if weight.dtype == torch.float16 else gl.bfloat16,
        fp8=scales is not None,
        mode=paging.mode,
        page_size=paging.page_size,
        latent_stride=latent_strides[1],
        rope_stride=rope_strides[1] if rope_width else 0,
    )
    made = empty_expanded(call, weight, requests, longest)
    key_tiles, column_tiles = made.marks.numel() // KEYS.value, ceil_div(len(weight), _COLUMNS.value)
    run = ceil_div(column_tiles, split_count(gpu.processors, key_tiles, column_tiles))
    described = [
        tile_describer(each, rows.value, _COLUMNS.value)(each)
        for each, rows in ((weight, _COLUMNS), (made.keys_and_values.flatten(0, 1), _OWN_KEYS))
    ]
    launcher(
        key_tiles * ceil_div(column_tiles, run),
        (*tensors, *described, made.rope, made.marks),
        (
            *(latent_strides[0], rope_strides[0], *((0, 0, 0) if scales is None else scales.stride())),
            *((0, 0) if table is None else table.stride()),
            *(paging.pool_size, requests.start, longest, column_tiles, run),
        ),
    )
    return made
