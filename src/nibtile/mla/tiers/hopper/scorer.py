"""The two warpgroups that dequantise and score FP8 tiles for the narrow consumer. Each takes half of the features.

Dequantised keys go to wgmma straight from registers, and reach shared memory only as the second product's values. The
registers hold a tile while the consumer works on the one before, so one 16-bit stage is enough.

A thread reads 4 adjacent codes of every 16, where wgmma expects 2 of every 8. So the values' features are *shuffled*,
and the queries' are shuffled to match.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from nibtile.mla.tiers.hopper.dequantize import dequantized
from nibtile.mla.tiers.hopper.scheduler import KEYS
from nibtile.mla.tiers.hopper.storage import GROUP, only_tile, take_job, tiles
from nibtile.runtime.kernels.gluon import barrier
from nibtile.runtime.kernels.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    mbarriers,
    new_pipeline,
    producer_acquire,
    producer_commit,
    stage_of,
)

SIXTEENS = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))  # a shuffle stays within a thread


class ScoreStorage(NamedTuple):
    """A pipeline of one stage, with each half's share of the scores in place of rope features and positions."""

    left: gl.shared_memory_descriptor
    right: gl.shared_memory_descriptor
    scores: gl.shared_memory_descriptor
    front: gl.tuple
    back: gl.tuple  # it is full when the front is


@gluon.jit
def score_storage(CFG: gl.constexpr) -> gl.tuple:
    SPREAD: gl.constexpr = gl.SwizzledSharedLayout(8, 32 // CFG.rows, CFG.rows // 8, [1, 0])
    front = new_pipeline(1, 2, 1)
    return ScoreStorage(
        tiles(CFG.dtype, 1, KEYS, CFG.half),
        tiles(CFG.dtype, 1, KEYS, CFG.half),
        gl.allocate_shared_memory(gl.float32, [2, KEYS, CFG.rows], SPREAD),
        front,
        Pipeline(front.full, mbarriers(1, 1)),
    )


@gluon.jit
def take_scores(s_smem: gl.tuple, count: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    consumer_wait(s_smem.front, 0, count & 1)
    return s_smem.scores.index(0).load(LAYOUT) + s_smem.scores.index(1).load(LAYOUT)


@gluon.jit
def _shuffled(rows: gl.tensor) -> gl.tensor:
    return rows.reshape([rows.shape[0], rows.shape[1] // 16, 4, 2, 2]).permute(0, 1, 3, 2, 4).reshape(rows.shape)


@gluon.jit
def unshuffled(rows: gl.tensor) -> gl.tensor:
    return rows.reshape([rows.shape[0], rows.shape[1] // 16, 2, 4, 2]).permute(0, 1, 3, 2, 4).reshape(rows.shape)


@gluon.jit
def _score_tile(
    q_smem: gl.tuple,
    fp8_smem: gl.tuple,
    s_smem: gl.tuple,
    count: gl.tensor,
    last_seen: gl.tensor,
    HALF: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    """The left half's scorer adds the rope features. Both mask their share, since a masked score may be NaN."""
    LAYOUT: gl.constexpr = last_seen.type.layout.parent
    CODES: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 4)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 2)
    GROUPS: gl.constexpr = CFG.half // GROUP
    stage, phase = stage_of(fp8_smem.left, count)
    consumer_wait(fp8_smem.front, stage, phase)
    if HALF:
        consumer_wait(fp8_smem.back, stage, phase)
    else:
        fence_async_shared()  # before the loads, which it would wait for
    source = (fp8_smem.right if HALF else fp8_smem.left).index(stage)
    queries = only_tile(q_smem.right if HALF else q_smem.left)
    groups: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        scales = fp8_smem.scales.index(stage).slice(HALF * GROUPS + group, 1, 1).load(CODES)
        groups += ((source.slice(group * GROUP, GROUP, 1).load(CODES), scales),)
    positions = fp8_smem.positions.index(stage).load(gl.SliceLayout(1, LAYOUT))

    scores = gl.zeros([KEYS, CFG.rows], gl.float32, LAYOUT)
    if CFG.rope and not HALF:
        scores = warpgroup_mma(
            fp8_smem.rope.index(stage), only_tile(q_smem.rope).permute((1, 0)), scores, is_async=True
        )
    values: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        if CFG.rows == 32 and group:  # it passes at once, but makes ptxas decode this group during the last's products
            consumer_wait(fp8_smem.front, stage, phase)
        keys = gl.convert_layout(_shuffled(dequantized(groups[group][0], groups[group][1], CFG.dtype)), OPERAND, True)
        scores = warpgroup_mma(keys, queries.slice(group * GROUP, GROUP, 1).permute((1, 0)), scores, is_async=True)
        values += (keys,)
    half = values[0]
    if GROUPS == 2:  # one store, as two would have a barrier between them
        half = gl.convert_layout(gl.join(half, values[1]).permute(0, 2, 1).reshape([KEYS, CFG.half]), OPERAND, True)

    # By the time it frees either half, the consumer has read the last tile's scores.
    producer_acquire(s_smem.back if HALF else s_smem.front, 0, count & 1)
    (s_smem.right if HALF else s_smem.left).index(0).store(half)
    scores = warpgroup_mma_wait(0, deps=values + (scores,))[GROUPS]
    s_smem.scores.index(HALF).store(gl.where(positions[:, None] <= last_seen[None, :], scores, -float("inf")))
    producer_commit(s_smem.front, 0)
    consumer_release(fp8_smem.back if HALF else fp8_smem.front, stage, SYNC=False)


@gluon.jit
def score(q_smem: gl.tuple, fp8_smem: gl.tuple, s_smem: gl.tuple, HALF: gl.constexpr, CFG: gl.constexpr) -> None:
    """Both read the front of a stage of `fp8_smem`, so it may be refilled only when the back is free too."""
    ROWS: gl.constexpr = gl.SliceLayout(0, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CFG.rows, 16]))
    jobs, count = gl.to_tensor(0), gl.to_tensor(0)
    job = take_job(q_smem, jobs)
    while job.steps > 0:
        queries = only_tile(q_smem.right if HALF else q_smem.left)
        queries.store(_shuffled(queries.load(SIXTEENS)))
        fence_async_shared()
        barrier()
        last_seen = job.first_position + (job.first_row + gl.arange(0, CFG.rows, ROWS)) // CFG.heads
        for _ in range(job.steps):
            _score_tile(q_smem, fp8_smem, s_smem, count, last_seen, HALF, CFG)
            count += 1
        consumer_release(q_smem.pipeline, 0)
        jobs += 1
        job = take_job(q_smem, jobs)
