"""The warpgroup that multiplies for tiles of 16 or 32 rows.

It computes the transposed products, with keys and features on wgmma's axis of 64 and the rows on its free axis, so no
work goes into padding. A row's scores then lie across all four warps, and their maximum is slow to find. So the
softmax keeps its old maximum until some score passes that by `_HEADROOM`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from nibtile.mla.tiers.hopper.epilogue import (
    LEAST,
    as_partial,
    denominators,
    normalized,
    partial_factors,
    quick_log2,
    store_half,
    store_lse,
    store_max,
    targets_of,
)
from nibtile.mla.tiers.hopper.keys import ROWWISE
from nibtile.mla.tiers.hopper.scheduler import KEYS
from nibtile.mla.tiers.hopper.scorer import SIXTEENS, take_scores, unshuffled
from nibtile.mla.tiers.hopper.storage import UNSWIZZLED, only_tile, take_job, tiles
from nibtile.runtime.kernels.gluon import barrier
from nibtile.runtime.kernels.pipeline import consumer_release, consumer_wait, stage_of

# Weights stay within 2^8, which fp16 holds. These are the bits of the float 8.0: positive floats sort as their bits.
_HEADROOM = gl.constexpr(0x41000000)


class ProbStorage(NamedTuple):
    """From the first product to the second."""

    probs: gl.shared_memory_descriptor
    peaks: gl.shared_memory_descriptor  # the largest exponent of each warp


@gluon.jit
def prob_storage(CFG: gl.constexpr) -> gl.tuple:
    return ProbStorage(
        tiles(CFG.dtype, 1, KEYS, CFG.rows).index(0), gl.allocate_shared_memory(gl.int32, [4], UNSWIZZLED)
    )


@gluon.jit
def _score(q_smem: gl.tuple, kv_smem: gl.tuple, count: gl.tensor, last_seen: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = last_seen.type.layout.parent
    stage, phase = stage_of(kv_smem.left, count)
    consumer_wait(kv_smem.front, stage, phase)
    fence_async_shared()  # wgmma reads through another proxy than threads wrote
    scores, queries = gl.zeros([KEYS, CFG.rows], gl.float32, LAYOUT), only_tile(q_smem.left).permute((1, 0))
    scores = warpgroup_mma(kv_smem.left.index(stage), queries, scores, use_acc=False, is_async=True)
    if CFG.rope:
        scores = warpgroup_mma(kv_smem.rope.index(stage), only_tile(q_smem.rope).permute((1, 0)), scores, is_async=True)
    positions = kv_smem.positions.index(stage).load(gl.SliceLayout(1, LAYOUT))
    consumer_wait(kv_smem.back, stage, phase)
    fence_async_shared()
    scores = warpgroup_mma(kv_smem.right.index(stage), only_tile(q_smem.right).permute((1, 0)), scores, is_async=True)
    return gl.where(positions[:, None] <= last_seen[None, :], warpgroup_mma_wait(0, deps=[scores]), -float("inf"))


@gluon.jit
def _store_probs(p_smem: gl.tuple, exponents: gl.tensor) -> gl.tensor:
    probs = gl.exp2(exponents)
    p_smem.probs.store(probs.to(p_smem.probs.dtype))
    fence_async_shared()  # also for the values that the scorers stored
    barrier()
    return probs


@gluon.jit
def _tally(probs: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """Where a thread has the weights of two keys, their sum and the sum of their roundings.

    The log-sum-exp needs the first. The result is divided by the second, since a row's largest weight is not exact.
    """
    both = gl.join(probs, probs.to(CFG.dtype).to(gl.float32)).reshape([4, 2, 8, CFG.rows, 2])
    return gl.convert_layout(gl.sum(both, 1).permute(0, 3, 1, 2).reshape(probs.shape), probs.type.layout, True)


@gluon.jit
def _row_sums(tallies: gl.tensor, CFG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    ROWS: gl.constexpr = gl.SliceLayout(0, tallies.type.layout)
    both = tallies.reshape([4, 2, 8, CFG.rows]).permute(0, 2, 3, 1).reshape([KEYS // 2, CFG.rows, 2])
    exact, rounded = gl.split(gl.sum(both, 0))
    return gl.convert_layout(exact, ROWS, True), gl.convert_layout(rounded, ROWS, True)


@gluon.jit
def _add_values(values: gl.shared_memory_descriptor, p_smem: gl.tuple, acc: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Start the product with half of the features."""
    stage = stage_of(values, count)[0]
    return warpgroup_mma(values.index(stage).permute((1, 0)), p_smem.probs, acc, is_async=True)


@gluon.jit
def _stage(room: gl.shared_memory_descriptor, left: gl.tensor, right: gl.tensor, CFG: gl.constexpr) -> None:
    room.slice(0, CFG.rows).store(left.permute(1, 0))
    room.slice(CFG.rows, CFG.rows).store(right.permute(1, 0))


@gluon.jit
def consumer(
    q_smem: gl.tuple, kv_smem: gl.tuple, p_smem: gl.tuple, epilogue: gl.tuple, log2_scale: gl.tensor, CFG: gl.constexpr
) -> None:
    """For an FP8 cache, `kv_smem` is the scorers' `ScoreStorage`."""
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CFG.rows, 16])
    ROWS: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    jobs, count = gl.to_tensor(0), gl.to_tensor(0)
    job = take_job(q_smem, jobs)
    while job.steps > 0:
        last_seen = job.first_position + (job.first_row + gl.arange(0, CFG.rows, ROWS)) // CFG.heads
        row_max, row_sum = gl.full([CFG.rows], LEAST, gl.float32, ROWS), gl.zeros([CFG.rows], gl.float32, ROWS)
        left = gl.zeros([CFG.half, CFG.rows], gl.float32, LAYOUT)
        right = gl.zeros([CFG.half, CFG.rows], gl.float32, LAYOUT)
        if CFG.rows == 16:  # while it waits for keys; 32 rows have no registers to spare
            targets = targets_of(epilogue, job, CFG)
        tallies, exact_row_sum = gl.zeros([KEYS, CFG.rows], gl.float32, LAYOUT), row_sum
        last, largest = count + job.steps - 1, tallies - float("inf")
        for tile in range(count, last + 1):
            scores = take_scores(kv_smem, tile, LAYOUT) if CFG.fp8 else _score(q_smem, kv_smem, tile, last_seen, CFG)
            if epilogue.max_logits is not None:
                largest = gl.maximum(largest, scores)
            exponents = (scores - row_max[None, :]) * log2_scale
            p_smem.peaks.store(gl.max(exponents.to(gl.int32, bitcast=True).reshape([4, 16 * CFG.rows]), 1))
            probs = _store_probs(p_smem, exponents)
            if gl.max(p_smem.peaks.load(gl.BlockedLayout([4], [32], [4], [0])), 0) > _HEADROOM:
                new_max = gl.maximum(row_max, gl.max(scores, 0))
                rescale, row_max = gl.exp2((row_max - new_max) * log2_scale)[None, :], new_max
                left, right, tallies = left * rescale, right * rescale, tallies * rescale
                probs = _store_probs(p_smem, (scores - row_max[None, :]) * log2_scale)

            summing_right = _add_values(kv_smem.right, p_smem, right, tile)
            summing_left = _add_values(kv_smem.left, p_smem, left, tile)
            stage = stage_of(kv_smem.left, tile)[0]
            tallies += _tally(probs, CFG)
            if CFG.rows == 16 and tile == last:  # while the tensor cores work
                exact_row_sum, row_sum = _row_sums(tallies, CFG)
            consumer_release(q_smem.pipeline, 0, tile == last, SYNC=False)
            right = warpgroup_mma_wait(1, deps=[summing_right])
            consumer_release(kv_smem.back, stage)
            left = warpgroup_mma_wait(0, deps=[summing_left])
            consumer_release(kv_smem.front, stage, tile < last)

        if CFG.rows != 16:
            targets = targets_of(epilogue, job, CFG)
            exact_row_sum, row_sum = _row_sums(tallies, CFG)
        row_sum = denominators(epilogue, job, row_sum, row_max * log2_scale, CFG)
        # Threads trade their accumulators through the last stage, to store whole runs.
        final = stage_of(kv_smem.left, last)[0]
        room = kv_smem.left.index(final)
        if job.slot >= 0:
            bounds = gl.sum(gl.abs(left) + gl.abs(right), 0)
            factors = partial_factors(epilogue, job, bounds, row_sum, 0, 2, CFG)[None, :]
            _stage(room, as_partial(left, factors, CFG), as_partial(right, factors, CFG), CFG)
        else:
            _stage(room, normalized(left, row_sum[None, :], CFG), normalized(right, row_sum[None, :], CFG), CFG)
        for half in gl.static_range(2):
            values = room.slice(half * CFG.rows, CFG.rows).load(SIXTEENS if CFG.fp8 else ROWWISE)
            if CFG.fp8:
                values = gl.convert_layout(unshuffled(values), ROWWISE)
            if job.slot < 0:
                store_half(targets, values, half, False, CFG)
            else:  # the next call is likely to overwrite it, and then it never has to go to memory
                store_half(targets, values, half, True, CFG)
        store_lse(epilogue, job, row_max * log2_scale + quick_log2(exact_row_sum), CFG)
        if epilogue.max_logits is not None:
            store_max(epilogue, job, gl.max(largest, 0) * log2_scale, exact_row_sum != 0, CFG)
        consumer_release(kv_smem.front, final)
        count = last + 1
        jobs += 1
        job = take_job(q_smem, jobs)
