"""The two warpgroups that multiply for tiles of 64 rows.

The *leader* scores a tile of keys, takes the softmax and sums the left half of the features. The *follower* gets the
weights through shared memory and sums the right half.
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

from nibtile.mla.tiers.hopper.epilogue import as_partial, normalized, partial_factors, store_half, store_lse, targets_of
from nibtile.mla.tiers.hopper.keys import ROWWISE
from nibtile.mla.tiers.hopper.scheduler import KEYS
from nibtile.mla.tiers.hopper.softmax import log_total, scales_for, weigh
from nibtile.mla.tiers.hopper.storage import IN_ORDER, barriers, only_tile, signal, stage_of, take_job, tiles
from nibtile.runtime.kernels.gluon import barrier

_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_ROWS = gl.constexpr(gl.SliceLayout(1, _SCORES.value))


class Relay(NamedTuple):
    """From the leader to the follower."""

    weights: gl.shared_memory_descriptor
    shrinks: gl.shared_memory_descriptor
    totals: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


@gluon.jit
def make_relay(KIND: gl.constexpr) -> gl.tuple:
    return Relay(
        tiles(KIND.dtype, 1, KIND.rows, KEYS).index(0),
        gl.allocate_shared_memory(gl.float32, [KIND.rows], IN_ORDER),
        gl.allocate_shared_memory(gl.float32, [KIND.rows], IN_ORDER),
        barriers(1, 1).index(0),
        barriers(1, 1).index(0),
    )


@gluon.constexpr_function
def _sums_layout(width: int, fp8: bool) -> gl.NVMMADistributedLayout:
    """With a decoder, threads start with 128 registers, and ptxas then refuses a wgmma that is 256 wide."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(width, 128) if fp8 else width, 16])


@gluon.jit
def _score(desk: gl.tuple, ring: gl.tuple, count: gl.tensor, last_seen: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    stage, lap = stage_of(ring.left, count)
    mbarrier.wait(ring.front_filled.index(stage), lap)
    fence_async_shared()  # wgmma reads through another proxy than threads wrote
    scores, keys = gl.zeros([KIND.rows, KEYS], gl.float32, _SCORES), ring.left.index(stage).permute((1, 0))
    scores = warpgroup_mma(only_tile(desk.left), keys, scores, use_acc=False, is_async=True)
    if KIND.rope:
        scores = warpgroup_mma(only_tile(desk.rope), ring.rope.index(stage).permute((1, 0)), scores, is_async=True)
    mbarrier.wait(ring.back_filled.index(stage), lap)
    fence_async_shared()
    scores = warpgroup_mma(only_tile(desk.right), ring.right.index(stage).permute((1, 0)), scores, is_async=True)
    positions = ring.positions.index(stage).load(gl.SliceLayout(0, _SCORES))
    return gl.where(positions[None, :] <= last_seen[:, None], warpgroup_mma_wait(0, deps=[scores]), -float("inf"))


@gluon.jit
def _finish(
    results: gl.tuple,
    job: gl.tuple,
    sums: gl.tensor,
    totals: gl.tensor,
    staging: gl.shared_memory_descriptor,
    HALF: gl.constexpr,
    KIND: gl.constexpr,
) -> None:
    """Threads trade their sums, to store whole runs. The only room for that is the half stage that made them."""
    totals = gl.convert_layout(totals, gl.SliceLayout(1, sums.type.layout), True)
    if job.slot >= 0:
        factors = partial_factors(results, job, gl.sum(gl.abs(sums), 1), totals, HALF, HALF + 1, KIND)
        values = as_partial(sums, factors[:, None], KIND)
    else:
        values = normalized(sums, totals[:, None], KIND)
    barrier()  # every warp's product has read it
    staging.store(values)
    values = staging.load(ROWWISE)
    fence_async_shared()  # TMA may write here next
    store_half(targets_of(results, job, KIND), values, HALF, False, KIND)


@gluon.jit
def lead(
    desk: gl.tuple, ring: gl.tuple, relay: gl.tuple, results: gl.tuple, log2_scale: gl.tensor, KIND: gl.constexpr
) -> None:
    SUMS: gl.constexpr = _sums_layout(KIND.half, KIND.fp8)
    jobs, count, scales = gl.to_tensor(0), gl.to_tensor(0), scales_for(log2_scale)
    job = take_job(desk, jobs)
    while job.steps > 0:
        last_seen = job.first_position + (job.first_row + gl.arange(0, KIND.rows, _ROWS)) // KIND.heads
        totals = gl.zeros([KIND.rows], gl.float32, _ROWS)
        running_max = totals + scales.least
        sums, last = gl.zeros([KIND.rows, KIND.half], gl.float32, SUMS), count + job.steps - 1
        for tile in range(count, last + 1):
            scores = _score(desk, ring, tile, last_seen, KIND)
            weights, shrinks, new_max = weigh(scores, running_max, scales)
            sums *= gl.convert_layout(shrinks, gl.SliceLayout(1, SUMS), True)[:, None]
            rounded, stage = weights.to(KIND.dtype), stage_of(ring.left, tile)[0]
            operand = gl.convert_layout(rounded, gl.DotOperandLayout(0, SUMS, 2), True)
            summing = warpgroup_mma(operand, ring.left.index(stage), sums, is_async=True)

            running_max, totals = new_max, totals * shrinks + gl.sum(weights, 1)
            mbarrier.wait(relay.emptied, (tile & 1) ^ 1)
            relay.weights.store(rounded)
            relay.shrinks.store(shrinks)
            relay.totals.store(totals)
            signal(relay.filled)
            mbarrier.arrive(desk.emptied, pred=tile == last)
            sums, operand = warpgroup_mma_wait(0, deps=[summing, operand])
            signal(ring.front_emptied.index(stage), tile < last)

        final = stage_of(ring.left, last)[0]
        _finish(results, job, sums, totals, ring.left.index(final), 0, KIND)
        signal(ring.front_emptied.index(final))
        store_lse(results, job, log_total(running_max, totals, scales), KIND)
        jobs, count = jobs + 1, last + 1
        job = take_job(desk, jobs)


@gluon.jit
def follow(desk: gl.tuple, ring: gl.tuple, relay: gl.tuple, results: gl.tuple, KIND: gl.constexpr) -> None:
    SUMS: gl.constexpr = _sums_layout(KIND.half, KIND.fp8)
    jobs, count = gl.to_tensor(0), gl.to_tensor(0)
    job = take_job(desk, jobs)
    while job.steps > 0:
        signal(desk.emptied)
        sums, last = gl.zeros([KIND.rows, KIND.half], gl.float32, SUMS), count + job.steps - 1
        for tile in range(count, last + 1):
            mbarrier.wait(relay.filled, tile & 1)
            fence_async_shared()
            sums *= relay.shrinks.load(gl.SliceLayout(1, SUMS))[:, None]
            stage = stage_of(ring.right, tile)[0]
            summing = warpgroup_mma(relay.weights, ring.right.index(stage), sums, is_async=True)
            sums = warpgroup_mma_wait(0, deps=[summing])
            signal(ring.back_emptied.index(stage), tile < last)
            mbarrier.arrive(relay.emptied, pred=tile < last)

        totals, final = relay.totals.load(gl.SliceLayout(1, SUMS)), stage_of(ring.right, last)[0]
        signal(relay.emptied)
        _finish(results, job, sums, totals, ring.right.index(final), 1, KIND)
        signal(ring.back_emptied.index(final))
        jobs, count = jobs + 1, last + 1
        job = take_job(desk, jobs)
