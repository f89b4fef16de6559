"""The indexer's scores on Hopper.

Keys are on wgmma's M axis, 64 at a time, and (query, head) pairs on N, so the sum over heads stays within four lanes.
That sum takes about as long as the products. In a prompt, two consumers share every tile of keys, and each has up to
256 pairs, whose accumulators and weights fill its registers. In decode, three share the queries and take the tiles in
turn.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma

from nibtile.mla.common.index_passes import Pass
from nibtile.mla.common.index_schedule import (
    KEYS,
    PASS_TILES,
    find_share,
    has_work,
    locate,
    look_up,
    next_run,
    problem_of,
    rank_of,
    relu,
)
from nibtile.mla.params import IndexParams
from nibtile.mla.tiers.hopper import storage
from nibtile.mla.tiers.hopper.keys import ROWWISE, commit_gathered, prefetch_indices
from nibtile.mla.tiers.hopper.storage import COPIED, ROW_LANES, UNSWIZZLED
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import tile_for
from nibtile.runtime.kernels.arguments import at, by_token, strided
from nibtile.runtime.kernels.counting import divide
from nibtile.runtime.kernels.gluon import barrier, cp_async, element_type, opaque_zero
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.pipeline import advance, consumer_release, consumer_wait, new_pipeline, producer_acquire
from nibtile.runtime.kernels.warps import from_partner

_BYTEWISE = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class _Stages(NamedTuple):
    keys: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    present: gl.shared_memory_descriptor
    pipeline: gl.tuple


@gluon.jit
def _copy_rows(target: gl.shared_memory_descriptor, rows: gl.tensor, present: gl.tensor) -> None:
    features = gl.arange(0, target.shape[1], gl.SliceLayout(0, rows.type.layout.parent))
    sources = rows.to(gl.pointer_type(target.dtype))[:, None] + features[None, :]
    VECTOR: gl.constexpr = 128 // target.dtype.primitive_bitwidth
    cp_async(target, gl.max_contiguous(gl.multiple_of(sources, [16, 16]), [1, VECTOR]), present[:, None])


@gluon.jit
def _row_numbers(COUNT: gl.constexpr, CFG: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(1, _BYTEWISE if CFG.fp8 else ROWWISE))


@gluon.jit
def _entries(problem: gl.tuple, request: gl.tensor, first: gl.tensor, end: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """Of a batch of tiles that lie on one page each. Or of one tile, for its keys' features and for their scales."""
    if CFG.batch > 1:
        tiles = first + KEYS * gl.arange(0, CFG.batch, _ONE_EACH)
        return (gl.minimum(gl.maximum(look_up(problem, request, tiles, tiles < end, CFG), -1), 2**31 - 1).to(gl.int32),)
    else:
        keys, again = first + _row_numbers(KEYS, CFG), first + gl.arange(0, KEYS, _ONE_EACH)
        return look_up(problem, request, keys, keys < end, CFG), look_up(problem, request, again, again < end, CFG)


@gluon.jit
def _of_tile(entries: gl.tuple, number: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    if CFG.batch > 1:
        return (gl.sum(gl.where(gl.arange(0, CFG.batch, _ONE_EACH) == number, entries[0], 0), 0),) * 2
    else:
        return entries


@gluon.jit
def _fill(
    stages: gl.tuple, stage: gl.tensor, cache: gl.tuple, problem: gl.tuple, tile: gl.tuple, CFG: gl.constexpr
) -> None:
    request, first, end, entries = tile
    steps = _row_numbers(KEYS, CFG)
    outer, inner, valid = locate(problem, request, first, steps, entries[0], CFG)
    _copy_rows(stages.keys.index(stage), at(cache[0], (outer, inner)), (steps < end - first) & valid)
    steps = gl.arange(0, KEYS, _ONE_EACH)
    outer, inner, valid = locate(problem, request, first, steps, entries[1], CFG)
    present = (steps < end - first) & valid
    if CFG.fp8:
        cp_async(stages.scales.index(stage), at(cache[1], (outer, inner)), present)
    if CFG.mode != "contiguous":
        stages.present.index(stage).store(present.to(gl.int32))
    commit_gathered(stages.pipeline, stage)


@gluon.jit
def _producer(stages: gl.tuple, cache: gl.tuple, problem: gl.tuple, share: gl.tuple, CFG: gl.constexpr) -> None:
    """A load that follows `cp.async` returns only when those copies have, so the table is read a batch early."""
    BATCH: gl.constexpr = CFG.batch * KEYS
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    while has_work(problem, share):
        tile, start, end, share = next_run(problem, share, CFG)
        end = gl.where(start < end, end, 0)
        entries = _entries(problem, tile.request, start & -KEYS, end, CFG)
        for batch in range(start & -KEYS, end, BATCH):
            later = _entries(problem, tile.request, batch + BATCH, end, CFG)
            for first in range(batch, gl.minimum(batch + BATCH, end), KEYS):
                own = _of_tile(entries, divide(first - batch, KEYS), CFG)
                producer_acquire(stages.pipeline, stage, phase)
                _fill(stages, stage, cache, problem, (tile.request, first, end, own), CFG)
                stage, phase = advance(stage, phase, CFG.stages)
            entries = later
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _by_query(sums: gl.tensor) -> gl.tuple:
    """`[keys, lanes, queries]` as a tensor for each query."""
    if sums.shape[2] == 1:
        return (gl.convert_layout(sums.reshape([KEYS, 4]), ROW_LANES, True),)
    else:
        low, high = sums.reshape([KEYS, 4, 2, sums.shape[2] // 2]).permute(0, 1, 3, 2).split()
        return _by_query(low) + _by_query(high)


@gluon.jit
def _add_lanes(sums: gl.tuple, lane: gl.tensor, BIT: gl.constexpr) -> gl.tuple:
    """Two lanes trade two queries' sums, and each keeps one query's."""
    if len(sums) == 1:
        return (sums[0] + from_partner(sums[0], BIT),)
    else:
        odd = lane & BIT != 0
        kept: gl.tuple = ()
        for each in gl.static_range(0, len(sums), 2):
            given = gl.where(odd, sums[each], sums[each + 1])
            kept += (gl.where(odd, sums[each + 1], sums[each]) + from_partner(given, BIT),)
        return kept


@gluon.jit
def _head_sums(products: gl.tensor, weights: gl.tensor, lane: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """`[keys, 4]` for each four queries."""
    terms = (relu(products) * weights[None, :]).reshape([KEYS, CFG.own, CFG.head_tile // 8, 4, 2])
    sums = gl.sum(terms.permute(0, 3, 1, 2, 4).reshape([KEYS, 4, CFG.own, CFG.head_tile // 4]), 3)
    return _add_lanes(_add_lanes(_by_query(sums), lane, 1), lane, 2)


@gluon.jit
def _pairs(tile: gl.tuple, first: gl.tensor, numbers: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """The index of a consumer's (query, head) pairs, and which exist."""
    numbers += opaque_zero()
    query, head = tile.first + first + divide(numbers, CFG.head_tile), numbers & CFG.head_tile - 1
    return (tile.batch, query, head), (query < tile.end) & (head < CFG.heads)


@gluon.jit
def _consumer(
    q_smem: gl.shared_memory_descriptor,
    stages: gl.tuple,
    tensors: gl.tuple,
    problem: gl.tuple,
    share: gl.tuple,
    number: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    PAIRS: gl.constexpr = q_smem.shape[1]
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PAIRS, 32 if CFG.fp8 else 16])
    STEP: gl.constexpr = CFG.consumers if CFG.in_turn else 1
    q, weights, ranks = tensors
    lane, keys = (
        gl.arange(0, 4, gl.SliceLayout(0, ROW_LANES))[None, :],
        gl.arange(0, KEYS, gl.SliceLayout(1, ROW_LANES)),
    )
    first_query, skipped = (number * 0, number) if CFG.in_turn else (number * CFG.own, number * 0)
    stage, phase = skipped, number * 0
    while has_work(problem, share):
        rows = ranks + (share[0] * CFG.queries + first_query + lane).to(gl.int64) * problem.width + keys[:, None]
        tile, start, end, share = next_run(problem, share, CFG)
        if start < end:
            index, exists = _pairs(tile, first_query, gl.arange(0, PAIRS, gl.SliceLayout(0, ACC)), CFG)
            factors = gl.load(at(weights, index), exists, 0.0).to(gl.float32)
            row_index, row_exists = _pairs(tile, first_query, _row_numbers(PAIRS, CFG), CFG)
            _copy_rows(q_smem.index(number), at(q, row_index), row_exists)
            async_copy.commit_group()
            async_copy.wait_group(0)
            barrier()
            first = (start & -KEYS) + skipped * KEYS
            while first < end:
                consumer_wait(stages.pipeline, stage, phase)
                fence_async_shared()  # wgmma reads through another proxy than the copies wrote
                scales = stages.scales.index(stage).load(keys.type.layout)[:, None] if CFG.fp8 else 1.0
                present = (
                    True
                    if CFG.mode == "contiguous"
                    else stages.present.index(stage).load(keys.type.layout)[:, None] != 0
                )
                acc, queries = gl.zeros([KEYS, PAIRS], gl.float32, ACC), q_smem.index(number).permute((1, 0))
                products = warpgroup_mma(stages.keys.index(stage), queries, acc, use_acc=False)
                consumer_release(stages.pipeline, stage)
                sums = _head_sums(products, factors, lane, CFG)
                for each in gl.static_range(len(sums)):
                    # In decode the ranks stay in L2 for the selection, while the keys stream past.
                    targets, own = rows + (first + 4 * each * problem.width), rank_of(sums[each] * scales, present)
                    gl.store(targets, own, lane < CFG.own, eviction_policy="evict_last" if CFG.in_turn else "")
                wraps = stage + STEP >= CFG.stages
                first, stage, phase = (
                    first + STEP * KEYS,
                    gl.where(wraps, stage - CFG.stages, stage) + STEP,
                    phase ^ wraps.to(gl.int32),
                )
            skipped = divide(first - end, KEYS) if CFG.in_turn else skipped


@gluon.jit
def hopper_index_scores_kernel(
    q: gl.tuple,
    weights: gl.tuple,
    key_cache: gl.tuple,
    key_scales: "gl.tuple | None",
    ranks: gl.tensor,
    tensors: gl.tuple,
    sizes: gl.tuple,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    q_smem = storage.tiles(CFG.dtype, CFG.consumers, CFG.own * CFG.head_tile, CFG.width)
    stages = _Stages(
        storage.tiles(CFG.dtype, CFG.stages, KEYS, CFG.width),
        gl.allocate_shared_memory(gl.float32, [CFG.stages, KEYS], UNSWIZZLED),
        gl.allocate_shared_memory(gl.int32, [CFG.stages, KEYS], UNSWIZZLED),
        new_pipeline(CFG.stages, COPIED, 1 if CFG.in_turn else CFG.consumers),
    )
    problem = problem_of(tensors, sizes, CFG)
    prefetch_indices(problem.lengths, problem.requests)
    if CFG.mode != "contiguous":
        prefetch_indices(
            problem.table.ptr,
            (problem.requests - 1).to(gl.int64) * problem.table.strides[0] + divide(problem.capacity, CFG.page_size),
        )
    pdl_wait(PDL)
    share = find_share(problem, gl.arange(0, CFG.scanned, gl.BlockedLayout([CFG.scanned // 32], [32], [4], [0])), CFG)
    cache, inputs = (key_cache, key_scales if CFG.fp8 else key_cache), (q, weights, ranks)
    if CFG.consumers == 3:
        gl.warp_specialize(
            [
                (_producer, (stages, cache, problem, share, CFG)),
                (_consumer, (q_smem, stages, inputs, problem, share, gl.to_tensor(0), CFG)),
                (_consumer, (q_smem, stages, inputs, problem, share, gl.to_tensor(1), CFG)),
                (_consumer, (q_smem, stages, inputs, problem, share, gl.to_tensor(2), CFG)),
            ],
            [4, 4, 4],
            [144, 144, 144],
        )
    else:
        gl.warp_specialize(
            [
                (_producer, (stages, cache, problem, share, CFG)),
                (_consumer, (q_smem, stages, inputs, problem, share, gl.to_tensor(0), CFG)),
                (_consumer, (q_smem, stages, inputs, problem, share, gl.to_tensor(1), CFG)),
            ],
            [4, 4],
            [232, 232],
        )


def _own_queries(params: IndexParams) -> int:
    """Of one consumer. It takes 256 pairs only if 128 for each would not hold a request's."""
    head_tile = tile_for(params.q.shape[2], 16, 128)
    pairs = 128 if params.busy_queries * head_tile <= 256 else 256
    return tile_for(params.busy_queries, 1, min(8, pairs // head_tile))


def tile_queries(params: IndexParams) -> int:
    own = _own_queries(params)
    return own if params.busy_queries <= own else 2 * own


def score(each: Pass) -> None:
    params, fp8 = each.params, each.params.key_scales is not None
    (heads, width), own = params.q.shape[2:], _own_queries(params)
    in_turn = own == tile_queries(params)
    config = each.config.replace(
        heads=heads,
        head_tile=tile_for(heads, 16, 128),
        width=width,
        own=own,
        in_turn=in_turn,
        fp8=fp8,
        dtype=element_type(torch.float8_e4m3fn if fp8 else params.q.dtype),
        stages=12 if fp8 else 6,  # a multiple of the consumers, so that in decode each has its own
        scanned=32 if len(each.ranks) <= 32 else PASS_TILES.value,
        batch=32 if params.table is None or params.key_cache.shape[1] % KEYS.value == 0 else 1,
        consumers=3 if in_turn else 2,
    )
    launch(
        hopper_index_scores_kernel,
        (gpu_of(params.q.device).num_sms,),
        *(strided(params.q), strided(params.weights), by_token(params.key_cache), strided(params.key_scales)),
        *(each.ranks, each.tensors, each.sizes, config),
        num_warps=4,
        maxnreg=128 if in_turn else 168,
    )
