"""The warpgroup that multiplies for tiles of 16 rows.

It computes the transposed products, with keys and features on wgmma's axis of 64 and the rows on its free axis, so no
work goes into padding.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from nibtile.mla.hopper.board import only_tile, signal, stage_of, take_job
from nibtile.mla.hopper.ending import LEAST, normalized, store_half, store_lse, targets_of
from nibtile.mla.hopper.keys import ROWWISE
from nibtile.mla.hopper.schedule import KEYS
from nibtile.runtime.kernels.gluon import barrier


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
    stage, lap = stage_of(ring.right, count)
    mbarrier.wait(ring.back_filled.index(stage), lap)
    fence_async_shared()
    scores = warpgroup_mma(ring.right.index(stage), only_tile(desk.right).permute((1, 0)), scores, is_async=True)
    return gl.where(positions[:, None] <= last_seen[None, :], warpgroup_mma_wait(0, deps=[scores]), -float("inf"))


@gluon.jit
def multiply(
    desk: gl.tuple,
    ring: gl.tuple,
    turned: gl.shared_memory_descriptor,
    results: gl.tuple,
    log2_scale: gl.tensor,
    KIND: gl.constexpr,
) -> None:
    """`turned` takes the weights on their way from one product to the other."""
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KIND.rows, 16])
    ROWS: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    jobs, count = gl.to_tensor(0), gl.to_tensor(0)
    job = take_job(desk, jobs)
    while job.steps > 0:
        last_seen = job.first_position + (job.first_row + gl.arange(0, KIND.rows, ROWS)) // KIND.heads
        running_max, totals = gl.full([KIND.rows], LEAST, gl.float32, ROWS), gl.zeros([KIND.rows], gl.float32, ROWS)
        left = gl.zeros([KIND.half, KIND.rows], gl.float32, LAYOUT)
        right = gl.zeros([KIND.half, KIND.rows], gl.float32, LAYOUT)
        targets = targets_of(results, job, KIND)
        key_totals = gl.zeros([KEYS, KIND.rows], gl.float32, LAYOUT)
        last = count + job.steps - 1
        for tile in range(count, last + 1):
            scores = _score(desk, ring, tile, last_seen, KIND)
            new_max = gl.maximum(running_max, gl.max(scores, 0) * log2_scale)
            weights, shrinks = gl.exp2(scores * log2_scale - new_max[None, :]), gl.exp2(running_max - new_max)
            turned.store(weights.to(KIND.dtype))
            left, right = left * shrinks[None, :], right * shrinks[None, :]
            fence_async_shared()
            barrier()
            front, back = stage_of(ring.left, tile)[0], stage_of(ring.right, tile)[0]
            summing_right = warpgroup_mma(ring.right.index(back).permute((1, 0)), turned, right, is_async=True)
            summing_left = warpgroup_mma(ring.left.index(front).permute((1, 0)), turned, left, is_async=True)
            running_max, key_totals = new_max, key_totals * shrinks[None, :] + weights
            if tile == last:  # while the tensor cores work
                totals = gl.sum(key_totals, 0)
            mbarrier.arrive(desk.emptied, pred=tile == last)
            right = warpgroup_mma_wait(1, deps=[summing_right])
            signal(ring.back_emptied.index(back))
            left = warpgroup_mma_wait(0, deps=[summing_left])
            signal(ring.front_emptied.index(front), tile < last)

        # Threads trade their sums through the last stage, to store whole runs.
        final = stage_of(ring.left, last)[0]
        room = ring.left.index(final)
        room.slice(0, KIND.rows).store(normalized(left, totals[None, :], KIND).permute(1, 0))
        room.slice(KIND.rows, KIND.rows).store(normalized(right, totals[None, :], KIND).permute(1, 0))
        for half in gl.static_range(2):
            values = room.slice(half * KIND.rows, KIND.rows).load(ROWWISE)
            if job.slot < 0:
                store_half(targets, values, half, False, KIND)
            else:  # the next call is likely to overwrite it, and then it never has to go to memory
                store_half(targets, values, half, True, KIND)
        store_lse(results, job, running_max + gl.log2(totals), KIND)
        signal(ring.front_emptied.index(final))
        count = last + 1
        jobs += 1
        job = take_job(desk, jobs)
