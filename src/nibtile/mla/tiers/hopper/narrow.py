"""The warpgroup that multiplies for tiles of 16 or 32 rows.

It computes the transposed products, with keys and features on wgmma's axis of 64 and the rows on its free axis, so no
work goes into padding. A row's scores then lie across all four warps, and their maximum is slow to find. So the
softmax keeps its old maximum until some score passes that by `_HEADROOM`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from nibtile.mla.tiers.hopper.epilogue import (
    LEAST,
    as_partial,
    normalized,
    partial_factors,
    quick_log2,
    store_half,
    store_lse,
    targets_of,
)
from nibtile.mla.tiers.hopper.keys import ROWWISE
from nibtile.mla.tiers.hopper.scheduler import KEYS
from nibtile.mla.tiers.hopper.scorer import SIXTEENS, take_scores, unshuffled
from nibtile.mla.tiers.hopper.storage import IN_ORDER, only_tile, signal, stage_of, take_job, tiles
from nibtile.runtime.kernels.gluon import barrier

# Weights stay within 2^8, which fp16 holds. These are the bits of the float 8.0: positive floats sort as their bits.
_HEADROOM = gl.constexpr(0x41000000)


class Handover(NamedTuple):
    """From the first product to the second."""

    weights: gl.shared_memory_descriptor
    peaks: gl.shared_memory_descriptor  # the largest exponent of each warp


@gluon.jit
def make_handover(KIND: gl.constexpr) -> gl.tuple:
    return Handover(tiles(KIND.dtype, 1, KEYS, KIND.rows).index(0), gl.allocate_shared_memory(gl.int32, [4], IN_ORDER))


@gluon.jit
def _score(desk: gl.tuple, ring: gl.tuple, count: gl.tensor, last_seen: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = last_seen.type.layout.parent
    stage, lap = stage_of(ring.left, count)
    mbarrier.wait(ring.front_filled.index(stage), lap)
    fence_async_shared()  # wgmma reads through another proxy than threads wrote
    scores, queries = gl.zeros([KEYS, KIND.rows], gl.float32, LAYOUT), only_tile(desk.left).permute((1, 0))
    scores = warpgroup_mma(ring.left.index(stage), queries, scores, use_acc=False, is_async=True)
    if KIND.rope:
        scores = warpgroup_mma(ring.rope.index(stage), only_tile(desk.rope).permute((1, 0)), scores, is_async=True)
    positions = ring.positions.index(stage).load(gl.SliceLayout(1, LAYOUT))
    mbarrier.wait(ring.back_filled.index(stage), lap)
    fence_async_shared()
    scores = warpgroup_mma(ring.right.index(stage), only_tile(desk.right).permute((1, 0)), scores, is_async=True)
    return gl.where(positions[:, None] <= last_seen[None, :], warpgroup_mma_wait(0, deps=[scores]), -float("inf"))


@gluon.jit
def _hand_over(handover: gl.tuple, exponents: gl.tensor) -> gl.tensor:
    weights = gl.exp2(exponents)
    handover.weights.store(weights.to(handover.weights.dtype))
    fence_async_shared()  # also for the values that the scorers stored
    barrier()
    return weights


@gluon.jit
def _tally(weights: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    """Where a thread has the weights of two keys, their sum and the sum of their roundings.

    The log-sum-exp needs the first. The result is divided by the second, since a row's largest weight is not exact.
    """
    both = gl.join(weights, weights.to(KIND.dtype).to(gl.float32)).reshape([4, 2, 8, KIND.rows, 2])
    return gl.convert_layout(gl.sum(both, 1).permute(0, 3, 1, 2).reshape(weights.shape), weights.type.layout, True)


@gluon.jit
def _totals(tallies: gl.tensor, KIND: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    ROWS: gl.constexpr = gl.SliceLayout(0, tallies.type.layout)
    both = tallies.reshape([4, 2, 8, KIND.rows]).permute(0, 2, 3, 1).reshape([KEYS // 2, KIND.rows, 2])
    exact, rounded = gl.split(gl.sum(both, 0))
    return gl.convert_layout(exact, ROWS, True), gl.convert_layout(rounded, ROWS, True)


@gluon.jit
def _add_values(
    values: gl.shared_memory_descriptor, handover: gl.tuple, sums: gl.tensor, count: gl.tensor
) -> gl.tensor:
    """Start the product with half of the features."""
    stage = stage_of(values, count)[0]
    return warpgroup_mma(values.index(stage).permute((1, 0)), handover.weights, sums, is_async=True)


@gluon.jit
def _stage(room: gl.shared_memory_descriptor, left: gl.tensor, right: gl.tensor, KIND: gl.constexpr) -> None:
    room.slice(0, KIND.rows).store(left.permute(1, 0))
    room.slice(KIND.rows, KIND.rows).store(right.permute(1, 0))


@gluon.jit
def multiply(
    desk: gl.tuple, ring: gl.tuple, handover: gl.tuple, results: gl.tuple, log2_scale: gl.tensor, KIND: gl.constexpr
) -> None:
    """For an FP8 cache, `ring` is the scorers' `Scored`."""
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KIND.rows, 16])
    ROWS: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    jobs, count = gl.to_tensor(0), gl.to_tensor(0)
    job = take_job(desk, jobs)
    while job.steps > 0:
        last_seen = job.first_position + (job.first_row + gl.arange(0, KIND.rows, ROWS)) // KIND.heads
        running_max, totals = gl.full([KIND.rows], LEAST, gl.float32, ROWS), gl.zeros([KIND.rows], gl.float32, ROWS)
        left = gl.zeros([KIND.half, KIND.rows], gl.float32, LAYOUT)
        right = gl.zeros([KIND.half, KIND.rows], gl.float32, LAYOUT)
        if KIND.rows == 16:  # while it waits for keys; 32 rows have no registers to spare
            targets = targets_of(results, job, KIND)
        tallies, exact_totals = gl.zeros([KEYS, KIND.rows], gl.float32, LAYOUT), totals
        last = count + job.steps - 1
        for tile in range(count, last + 1):
            scores = take_scores(ring, tile, LAYOUT) if KIND.fp8 else _score(desk, ring, tile, last_seen, KIND)
            exponents = (scores - running_max[None, :]) * log2_scale
            handover.peaks.store(gl.max(exponents.to(gl.int32, bitcast=True).reshape([4, 16 * KIND.rows]), 1))
            weights = _hand_over(handover, exponents)
            if gl.max(handover.peaks.load(gl.BlockedLayout([4], [32], [4], [0])), 0) > _HEADROOM:
                new_max = gl.maximum(running_max, gl.max(scores, 0))
                shrinks, running_max = gl.exp2((running_max - new_max) * log2_scale)[None, :], new_max
                left, right, tallies = left * shrinks, right * shrinks, tallies * shrinks
                weights = _hand_over(handover, (scores - running_max[None, :]) * log2_scale)

            summing_right = _add_values(ring.right, handover, right, tile)
            summing_left = _add_values(ring.left, handover, left, tile)
            stage = stage_of(ring.left, tile)[0]
            tallies += _tally(weights, KIND)
            if KIND.rows == 16 and tile == last:  # while the tensor cores work
                exact_totals, totals = _totals(tallies, KIND)
            mbarrier.arrive(desk.emptied, pred=tile == last)
            right = warpgroup_mma_wait(1, deps=[summing_right])
            signal(ring.back_emptied.index(stage))
            left = warpgroup_mma_wait(0, deps=[summing_left])
            signal(ring.front_emptied.index(stage), tile < last)

        if KIND.rows != 16:
            targets = targets_of(results, job, KIND)
            exact_totals, totals = _totals(tallies, KIND)
        # Threads trade their sums through the last stage, to store whole runs.
        final = stage_of(ring.left, last)[0]
        room = ring.left.index(final)
        if job.slot >= 0:
            bounds = gl.sum(gl.abs(left) + gl.abs(right), 0)
            factors = partial_factors(results, job, bounds, totals, 0, 2, KIND)[None, :]
            _stage(room, as_partial(left, factors, KIND), as_partial(right, factors, KIND), KIND)
        else:
            _stage(room, normalized(left, totals[None, :], KIND), normalized(right, totals[None, :], KIND), KIND)
        for half in gl.static_range(2):
            values = room.slice(half * KIND.rows, KIND.rows).load(SIXTEENS if KIND.fp8 else ROWWISE)
            if KIND.fp8:
                values = gl.convert_layout(unshuffled(values), ROWWISE)
            if job.slot < 0:
                store_half(targets, values, half, False, KIND)
            else:  # the next call is likely to overwrite it, and then it never has to go to memory
                store_half(targets, values, half, True, KIND)
        store_lse(results, job, running_max * log2_scale + quick_log2(exact_totals), KIND)
        signal(ring.front_emptied.index(final))
        count = last + 1
        jobs += 1
        job = take_job(desk, jobs)
