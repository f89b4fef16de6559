"""What `triton.expand_cache` makes, on Hopper.

A CTA takes 128 keys and a run of the weight's columns. Each of its two consumers keeps 64 keys in registers, so
only the weight streams through L2, whose speed would otherwise be the limit.
"""

from typing import NamedTuple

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
from nibtile.mla.params import AttentionParams
from nibtile.mla.tiers.hopper.dequantize import dequantized
from nibtile.mla.tiers.hopper.expanded.storage import KEYS
from nibtile.mla.tiers.hopper.keys import ROWWISE, Cache, Span, feature_addresses, locate, look_up, rows_at
from nibtile.mla.tiers.hopper.launch import vector_strides
from nibtile.mla.tiers.hopper.storage import GROUP, tiles
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import kernel_config
from nibtile.runtime.kernels.gluon import barrier, element_type, tma_descriptor, tma_load, tma_store
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pipeline import consumer_release, consumer_wait, new_pipeline, producer_acquire, stage_of

_OWN_KEYS = gl.constexpr(KEYS.value // 2)
_COLUMNS = gl.constexpr(128)  # of a stage, which is one scale's `GROUP` of features deep
_ACC = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _COLUMNS.value, 16]))


class WeightStorage(NamedTuple):
    weights: gl.shared_memory_descriptor
    pipeline: gl.tuple


class Work(NamedTuple):
    start: gl.tensor  # among the request's keys
    row: gl.tensor  # among the expanded ones
    first_tile: gl.tensor  # of columns
    end_tile: gl.tensor


@gluon.jit
def _place(cache: gl.tuple, span: gl.tuple, start: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    steps = gl.arange(0, _OWN_KEYS, gl.SliceLayout(1, ROWWISE))
    return locate(cache, span, start, steps, look_up(cache, span, start, CFG)[0], CFG)


@gluon.jit
def _read(
    rows: gl.tensor, present: gl.tensor, FIRST: gl.constexpr, WIDTH: gl.constexpr, CFG: gl.constexpr
) -> gl.tensor:
    return gl.load(feature_addresses(rows, 1, FIRST, WIDTH, CFG), present[:, None], 0)


@gluon.jit
def _producer(
    smem: gl.tuple,
    cache: gl.tuple,
    span: gl.tuple,
    work: gl.tuple,
    weight_desc: gl.tensor,
    rope: gl.tensor,
    marks: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = CFG.latent // GROUP
    for count in range((work.end_tile - work.first_tile) * GROUPS):
        stage, phase = stage_of(smem.weights, count)
        producer_acquire(smem.pipeline, stage, phase)
        mbarrier.expect(smem.pipeline.full.index(stage), _COLUMNS * GROUP * 2)
        corner = (work.first_tile + count // GROUPS) * _COLUMNS, count % GROUPS * GROUP
        tma_load(weight_desc, corner, smem.pipeline.full.index(stage), smem.weights.index(stage))

    if work.first_tile == 0:
        for first in gl.static_range(0, KEYS, _OWN_KEYS):
            place = _place(cache, span, work.start + first, CFG)
            rows = (work.row + first).to(gl.int64) + gl.arange(0, _OWN_KEYS, gl.SliceLayout(1, ROWWISE))
            gl.store(marks + rows, place[2].to(gl.int32))
            if CFG.rope:
                source = rows_at(cache.rope, cache.rope_strides, CFG.rope_stride, place)
                targets = feature_addresses(rope + rows * CFG.rope, 1, 0, CFG.rope, CFG)
                gl.store(targets, _read(source, place[2], 0, CFG.rope, CFG))


@gluon.jit
def _consumer(
    smem: gl.tuple,
    staging: gl.shared_memory_descriptor,
    cache: gl.tuple,
    span: gl.tuple,
    work: gl.tuple,
    out_desc: gl.tensor,
    FIRST: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    """`staging` takes the keys on their way in, and the products on their way out."""
    GROUPS: gl.constexpr = CFG.latent // GROUP
    place = _place(cache, span, work.start + FIRST, CFG)
    rows = rows_at(cache.latent, cache.latent_strides, CFG.latent_stride, place)
    groups: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        values = _read(rows, place[2], group * GROUP, GROUP, CFG)
        if CFG.fp8:
            strides = cache.scale_strides
            scales = gl.load(
                cache.scales + place[0] * strides[0] + place[1] * strides[1] + group * strides[2], place[2], 0
            )
            values = dequantized(values, scales[:, None], CFG.dtype)
        groups += (values,)
    keys: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        staging.store(groups[group])
        keys += (staging.load(gl.DotOperandLayout(0, _ACC, 2)),)

    for tile in range(work.first_tile, work.end_tile):
        acc, count = gl.zeros([_OWN_KEYS, _COLUMNS], gl.float32, _ACC), (tile - work.first_tile) * GROUPS
        for group in gl.static_range(GROUPS):
            stage, phase = stage_of(smem.weights, count + group)
            consumer_wait(smem.pipeline, stage, phase)
            weights = smem.weights.index(stage).permute((1, 0))
            acc = warpgroup_mma(keys[group], weights, acc, use_acc=group > 0, is_async=True)
            if group > 0:
                acc = warpgroup_mma_wait(1, deps=[acc])
                consumer_release(smem.pipeline, stage_of(smem.weights, count + group - 1)[0])
        tma.store_wait(0)
        acc = warpgroup_mma_wait(0, deps=[acc])
        consumer_release(smem.pipeline, stage)
        staging.store(acc.to(CFG.dtype))
        fence_async_shared()
        barrier()
        tma_store(out_desc, [work.row + FIRST, tile * _COLUMNS], staging)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*range(2, 6), *range(10, 22)])
def hopper_expansion_kernel(
    latent: gl.tensor,
    rope_cache: gl.tensor,
    scales: gl.tensor,
    lengths: gl.tensor,
    table: gl.tensor,
    first_keys: gl.tensor,
    weight_desc: gl.tensor,
    out_desc: gl.tensor,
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
    CFG: gl.constexpr,
) -> None:
    strides = (latent_page,), (rope_page,), (scales_page, scales_token, scales_group), (table_request, table_entry)
    cache = Cache(latent, rope_cache, scales, table, None, None, *strides, None, pool_size, None)
    smem = WeightStorage(tiles(CFG.dtype, 6, _COLUMNS, GROUP), new_pipeline(6, 1, 2))
    stagings = (tiles(CFG.dtype, 1, _OWN_KEYS, _COLUMNS).index(0), tiles(CFG.dtype, 1, _OWN_KEYS, _COLUMNS).index(0))
    fence_async_shared()  # TMA is to arrive at the new barriers

    runs, key_tiles = gl.cdiv(column_tiles, run), gl.cdiv(longest, KEYS)
    first_tile, tile = gl.program_id(0) % runs * run, gl.program_id(0) // runs
    request = first_request + tile // key_tiles
    work = Work(tile % key_tiles * KEYS, tile * KEYS, first_tile, gl.minimum(first_tile + run, column_tiles))
    gdc_wait()
    gdc_launch_dependents()
    span = Span(request, *key_range(lengths, first_keys, request, True, longest))
    if (work.start < span.end) & (work.start + KEYS > span.first):
        gl.warp_specialize(
            [
                (_producer, (smem, cache, span, work, weight_desc, rope, marks, CFG)),
                (_consumer, (smem, stagings[0], cache, span, work, out_desc, gl.constexpr(0), CFG)),
                (_consumer, (smem, stagings[1], cache, span, work, out_desc, _OWN_KEYS, CFG)),
            ],
            [4, 4],
            [224, 224],  # with fewer, ptxas spills and then waits after every wgmma
        )


def expand_cache(params: AttentionParams, weight: Tensor, requests: slice, longest: int) -> Expanded:
    """`weight` is `[heads * (nope + v), L]`."""
    latent, rope, scales, _, table, _ = tensors = params[2:8]
    gpu, paging, (latent_width, rope_width) = gpu_of(weight.device), params.paging, params.widths
    latent_strides, rope_strides = vector_strides(latent, 2), vector_strides(rope, 2)
    config = kernel_config(
        lanes=0,
        key_by_key=False,
        converts=False,
        latent=latent_width,
        rope=rope_width,
        dtype=element_type(weight.dtype),
        fp8=scales is not None,
        mode=paging.mode,
        page_size=paging.page_size,
        latent_stride=latent_strides[1],
        rope_stride=rope_strides[1] if rope_width else 0,
    )
    made = empty_expanded(params, weight, requests, longest)
    key_tiles, column_tiles = made.marks.numel() // KEYS.value, ceil_div(len(weight), _COLUMNS.value)
    run = ceil_div(column_tiles, split_count(gpu.num_sms, key_tiles, column_tiles))
    descriptors = [
        tma_descriptor(each, rows.value, _COLUMNS.value)
        for each, rows in ((weight, _COLUMNS), (made.keys_and_values.flatten(0, 1), _OWN_KEYS))
    ]
    launch(
        hopper_expansion_kernel,
        (key_tiles * ceil_div(column_tiles, run),),
        *(*tensors, *descriptors, made.rope, made.marks),
        *(latent_strides[0], rope_strides[0], *((0, 0, 0) if scales is None else scales.stride())),
        *((0, 0) if table is None else table.stride()),
        *(paging.pool_size, requests.start, longest, column_tiles, run, config),
        num_warps=4,
        maxnreg=168,
    )
    return made
