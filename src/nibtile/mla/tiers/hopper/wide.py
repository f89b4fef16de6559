"""The two warpgroups that multiply for tiles of 64 rows.

The *leader* scores a tile of keys, takes the softmax and sums the left half of the features. The *follower* gets the
weights through shared memory and sums the right half.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from nibtile.mla.tiers.hopper.epilogue import (
    as_partial,
    denominators,
    normalized,
    partial_factors,
    store_half,
    store_lse,
    store_max,
    targets_of,
)
from nibtile.mla.tiers.hopper.keys import ROWWISE
from nibtile.mla.tiers.hopper.scheduler import KEYS
from nibtile.mla.tiers.hopper.softmax import log_sum_exp, online_softmax, scales_for
from nibtile.mla.tiers.hopper.storage import ROW_LANES, UNSWIZZLED, half_stage, only_tile, take_job, tiles
from nibtile.runtime.kernels.gluon import barrier
from nibtile.runtime.kernels.pipeline import (
    consumer_release,
    consumer_wait,
    new_pipeline,
    producer_acquire,
    producer_commit,
    stage_of,
)

_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_ROWS = gl.constexpr(gl.SliceLayout(1, _SCORES.value))


class ProbStorage(NamedTuple):
    """From the leader to the follower."""

    probs: gl.shared_memory_descriptor
    rescale: gl.shared_memory_descriptor
    row_sum: gl.shared_memory_descriptor
    pipeline: gl.tuple


@gluon.jit
def prob_storage(CFG: gl.constexpr) -> gl.tuple:
    return ProbStorage(
        tiles(CFG.dtype, 1, CFG.rows, KEYS).index(0),
        gl.allocate_shared_memory(gl.float32, [CFG.rows], UNSWIZZLED),
        gl.allocate_shared_memory(gl.float32, [CFG.rows], UNSWIZZLED),
        new_pipeline(1, 1, 1),
    )


@gluon.constexpr_function
def _acc_layout(width: int, fp8: bool) -> gl.NVMMADistributedLayout:
    """With a dequantiser, threads start with 128 registers, and ptxas then refuses a wgmma that is 256 wide."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(width, 128) if fp8 else width, 16])


@gluon.jit
def _score(
    q_smem: gl.tuple, q_rope: gl.tensor, kv_smem: gl.tuple, count: gl.tensor, job: gl.tuple, CFG: gl.constexpr
) -> gl.tensor:
    """`q_rope` is in registers. That pays only beside a dequantiser, which competes for shared memory's bandwidth."""
    stage, phase = half_stage(kv_smem, count, 0, CFG)
    beside, beside_phase = stage_of(kv_smem.rope, count)
    consumer_wait(kv_smem.front, stage, phase)
    if CFG.converts:
        consumer_wait(kv_smem.beside, beside, beside_phase)
    fence_async_shared()  # wgmma reads through another proxy than threads wrote
    scores, keys = gl.zeros([CFG.rows, KEYS], gl.float32, _SCORES), kv_smem.left.index(stage).permute((1, 0))
    scores = warpgroup_mma(only_tile(q_smem.left), keys, scores, use_acc=False, is_async=True)
    if CFG.rope:
        keys = kv_smem.rope.index(beside).permute((1, 0))
        scores = warpgroup_mma(q_rope if CFG.converts else only_tile(q_smem.rope), keys, scores, is_async=True)
    positions = kv_smem.positions.index(beside)  # read later, they would hold up the right half's product
    latest = gl.max(positions.load(gl.BlockedLayout([2], [32], [4], [0])), 0)
    stage, phase = half_stage(kv_smem, count, 1, CFG)
    consumer_wait(kv_smem.back, stage, phase)
    fence_async_shared()
    scores = warpgroup_mma(only_tile(q_smem.right), kv_smem.right.index(stage).permute((1, 0)), scores, is_async=True)
    scores = warpgroup_mma_wait(0, deps=[scores])
    if latest > job.first_position + job.first_row // CFG.heads:  # some row does not see some key
        last_seen = job.first_position + (job.first_row + gl.arange(0, CFG.rows, _ROWS)) // CFG.heads
        is_seen = positions.load(gl.SliceLayout(0, _SCORES))[None, :] <= last_seen[:, None]
        scores = gl.where(is_seen, scores, -float("inf"))
    return scores


@gluon.jit
def _lane_sums(probs: gl.tensor) -> gl.tensor:
    """What each of a row's lanes has. The lanes meet only at a job's end."""
    by_lane = probs.reshape([64, KEYS // 8, 4, 2]).permute(0, 2, 1, 3).reshape([64, 4, KEYS // 4])
    return gl.convert_layout(gl.sum(by_lane, 2), ROW_LANES, True)


@gluon.jit
def _row_sums(lane_sums: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(lane_sums, 1), _ROWS, True)


@gluon.jit
def _finish(
    epilogue: gl.tuple,
    job: gl.tuple,
    acc: gl.tensor,
    row_sum: gl.tensor,
    staging: gl.shared_memory_descriptor,
    HALF: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    """Threads trade their values, to store whole vectors. The only room for that is the half stage that made them."""
    row_sum = gl.convert_layout(row_sum, gl.SliceLayout(1, acc.type.layout), True)
    if job.slot >= 0:
        factors = partial_factors(epilogue, job, gl.sum(gl.abs(acc), 1), row_sum, HALF, HALF + 1, CFG)
        values = as_partial(acc, factors[:, None], CFG)
    else:
        values = normalized(acc, row_sum[:, None], CFG)
    barrier()  # every warp's product has read it
    staging.store(values)
    values = staging.load(ROWWISE)
    fence_async_shared()  # TMA may write here next
    store_half(targets_of(epilogue, job, CFG), values, HALF, False, CFG)


@gluon.jit
def lead(
    q_smem: gl.tuple, kv_smem: gl.tuple, p_smem: gl.tuple, epilogue: gl.tuple, log2_scale: gl.tensor, CFG: gl.constexpr
) -> None:
    ACC: gl.constexpr = _acc_layout(CFG.half, CFG.fp8)
    jobs, count, scales = gl.to_tensor(0), gl.to_tensor(0), scales_for(log2_scale)
    job = take_job(q_smem, jobs)
    while job.steps > 0:
        row_max = gl.zeros([CFG.rows], gl.float32, _ROWS) + scales.least
        sums = gl.zeros([CFG.rows, 4], gl.float32, ROW_LANES)
        acc, last = gl.zeros([CFG.rows, CFG.half], gl.float32, ACC), count + job.steps - 1
        q_rope = only_tile(q_smem.rope).load(gl.DotOperandLayout(0, _SCORES, 2))
        for tile in range(count, last + 1):
            probs, rescale, row_max = online_softmax(_score(q_smem, q_rope, kv_smem, tile, job, CFG), row_max, scales)
            acc *= gl.convert_layout(rescale, gl.SliceLayout(1, ACC), True)[:, None]
            rounded, stage = probs.to(CFG.dtype), half_stage(kv_smem, tile, 0, CFG)[0]
            operand = gl.convert_layout(rounded, gl.DotOperandLayout(0, ACC, 2), True)
            summing = warpgroup_mma(operand, kv_smem.left.index(stage), acc, is_async=True)

            sums = sums * gl.convert_layout(rescale, gl.SliceLayout(1, ROW_LANES), True)[:, None] + _lane_sums(probs)
            producer_acquire(p_smem.pipeline, 0, tile & 1)
            p_smem.probs.store(rounded)
            p_smem.rescale.store(rescale)
            if tile == last:
                p_smem.row_sum.store(denominators(epilogue, job, _row_sums(sums), row_max * scales.true, CFG))
            producer_commit(p_smem.pipeline, 0)
            consumer_release(q_smem.pipeline, 0, tile == last, SYNC=False)
            if CFG.converts:
                consumer_release(kv_smem.beside, stage_of(kv_smem.rope, tile)[0], SYNC=False)
            acc, operand = warpgroup_mma_wait(0, deps=[summing, operand])
            consumer_release(kv_smem.front, stage, tile < last)

        final = half_stage(kv_smem, last, 0, CFG)[0]
        total = p_smem.row_sum.load(_ROWS)
        _finish(epilogue, job, acc, total, kv_smem.left.index(final), 0, CFG)
        consumer_release(kv_smem.front, final)
        store_lse(epilogue, job, log_sum_exp(row_max, _row_sums(sums), scales), CFG)
        if epilogue.max_logits is not None:
            store_max(epilogue, job, row_max * scales.true, _row_sums(sums) != 0, CFG)
        jobs, count = jobs + 1, last + 1
        job = take_job(q_smem, jobs)


@gluon.jit
def follow(q_smem: gl.tuple, kv_smem: gl.tuple, p_smem: gl.tuple, epilogue: gl.tuple, CFG: gl.constexpr) -> None:
    ACC: gl.constexpr = _acc_layout(CFG.half, CFG.fp8)
    jobs, count = gl.to_tensor(0), gl.to_tensor(0)
    job = take_job(q_smem, jobs)
    while job.steps > 0:
        consumer_release(q_smem.pipeline, 0)
        acc, last = gl.zeros([CFG.rows, CFG.half], gl.float32, ACC), count + job.steps - 1
        for tile in range(count, last + 1):
            consumer_wait(p_smem.pipeline, 0, tile & 1)
            fence_async_shared()
            acc *= p_smem.rescale.load(gl.SliceLayout(1, ACC))[:, None]
            stage = half_stage(kv_smem, tile, 1, CFG)[0]
            summing = warpgroup_mma(p_smem.probs, kv_smem.right.index(stage), acc, is_async=True)
            acc = warpgroup_mma_wait(0, deps=[summing])
            consumer_release(kv_smem.back, stage, tile < last)
            consumer_release(p_smem.pipeline, 0, tile < last, SYNC=False)

        row_sum, final = p_smem.row_sum.load(gl.SliceLayout(1, ACC)), half_stage(kv_smem, last, 1, CFG)[0]
        consumer_release(p_smem.pipeline, 0)
        _finish(epilogue, job, acc, row_sum, kv_smem.right.index(final), 1, CFG)
        consumer_release(kv_smem.back, final)
        jobs, count = jobs + 1, last + 1
        job = take_job(q_smem, jobs)
