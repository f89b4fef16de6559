"""The two warpgroups that decode and score FP8 tiles for the narrow multiplier. Each takes half of the features.

Decoded keys go to wgmma straight from registers, and reach shared memory only as the second product's values. The
registers hold a tile while the multiplier works on the one before, so one 16-bit stage is enough.

A thread reads 4 adjacent codes of every 16, where wgmma expects 2 of every 8. So the values' features are *shuffled*,
and the queries' are shuffled to match.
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

from nibtile.mla.tiers.hopper.dequantize import decoded
from nibtile.mla.tiers.hopper.scheduler import KEYS
from nibtile.mla.tiers.hopper.storage import GROUP, barriers, only_tile, signal, stage_of, take_job, tiles
from nibtile.runtime.kernels.gluon import barrier

SIXTEENS = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))  # a shuffle stays within a thread


class Scored(NamedTuple):
    """A ring of one stage, with each half's share of the scores in place of rope features and positions."""

    left: gl.shared_memory_descriptor
    right: gl.shared_memory_descriptor
    scores: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    front_emptied: gl.shared_memory_descriptor
    back_emptied: gl.shared_memory_descriptor


@gluon.jit
def make_scored(KIND: gl.constexpr) -> gl.tuple:
    SPREAD: gl.constexpr = gl.SwizzledSharedLayout(8, 32 // KIND.rows, KIND.rows // 8, [1, 0])
    return Scored(
        tiles(KIND.dtype, 1, KEYS, KIND.half),
        tiles(KIND.dtype, 1, KEYS, KIND.half),
        gl.allocate_shared_memory(gl.float32, [2, KEYS, KIND.rows], SPREAD),
        barriers(1, 2).index(0),
        barriers(1, 1),
        barriers(1, 1),
    )


@gluon.jit
def take_scores(scored: gl.tuple, count: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    mbarrier.wait(scored.filled, count & 1)
    return scored.scores.index(0).load(LAYOUT) + scored.scores.index(1).load(LAYOUT)


@gluon.jit
def _shuffled(rows: gl.tensor) -> gl.tensor:
    return rows.reshape([rows.shape[0], rows.shape[1] // 16, 4, 2, 2]).permute(0, 1, 3, 2, 4).reshape(rows.shape)


@gluon.jit
def unshuffled(rows: gl.tensor) -> gl.tensor:
    return rows.reshape([rows.shape[0], rows.shape[1] // 16, 2, 4, 2]).permute(0, 1, 3, 2, 4).reshape(rows.shape)


@gluon.jit
def _score_tile(
    desk: gl.tuple,
    coded: gl.tuple,
    scored: gl.tuple,
    count: gl.tensor,
    last_seen: gl.tensor,
    HALF: gl.constexpr,
    KIND: gl.constexpr,
) -> None:
    """The left half's scorer adds the rope features. Both mask their share, since a masked score may be NaN."""
    LAYOUT: gl.constexpr = last_seen.type.layout.parent
    CODES: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 4)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 2)
    GROUPS: gl.constexpr = KIND.half // GROUP
    stage, lap = stage_of(coded.left, count)
    mbarrier.wait(coded.front_filled.index(stage), lap)
    if HALF:
        mbarrier.wait(coded.back_filled.index(stage), lap)
    else:
        fence_async_shared()  # before the loads, which it would wait for
    source, queries = (coded.right if HALF else coded.left).index(stage), only_tile(desk.right if HALF else desk.left)
    groups: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        scales = coded.scales.index(stage).slice(HALF * GROUPS + group, 1, 1).load(CODES)
        groups += ((source.slice(group * GROUP, GROUP, 1).load(CODES), scales),)
    positions = coded.positions.index(stage).load(gl.SliceLayout(1, LAYOUT))

    scores = gl.zeros([KEYS, KIND.rows], gl.float32, LAYOUT)
    if KIND.rope and not HALF:
        scores = warpgroup_mma(coded.rope.index(stage), only_tile(desk.rope).permute((1, 0)), scores, is_async=True)
    values: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        if KIND.rows == 32 and group:  # it passes at once, but makes ptxas decode this group during the last's products
            mbarrier.wait(coded.front_filled.index(stage), lap)
        keys = gl.convert_layout(_shuffled(decoded(groups[group][0], groups[group][1], KIND.dtype)), OPERAND, True)
        scores = warpgroup_mma(keys, queries.slice(group * GROUP, GROUP, 1).permute((1, 0)), scores, is_async=True)
        values += (keys,)
    half = values[0]
    if GROUPS == 2:  # one store, as two would have a barrier between them
        half = gl.convert_layout(gl.join(half, values[1]).permute(0, 2, 1).reshape([KEYS, KIND.half]), OPERAND, True)

    # By the time it frees either half, the multiplier has read the last tile's scores.
    mbarrier.wait((scored.back_emptied if HALF else scored.front_emptied).index(0), (count & 1) ^ 1)
    (scored.right if HALF else scored.left).index(0).store(half)
    scores = warpgroup_mma_wait(0, deps=values + (scores,))[GROUPS]
    scored.scores.index(HALF).store(gl.where(positions[:, None] <= last_seen[None, :], scores, -float("inf")))
    signal(scored.filled)
    mbarrier.arrive((coded.back_emptied if HALF else coded.front_emptied).index(stage))


@gluon.jit
def score(desk: gl.tuple, coded: gl.tuple, scored: gl.tuple, HALF: gl.constexpr, KIND: gl.constexpr) -> None:
    """Both read the front of a stage of `coded`, so it may be refilled only when the back is free too."""
    ROWS: gl.constexpr = gl.SliceLayout(0, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KIND.rows, 16]))
    jobs, count = gl.to_tensor(0), gl.to_tensor(0)
    job = take_job(desk, jobs)
    while job.steps > 0:
        queries = only_tile(desk.right if HALF else desk.left)
        queries.store(_shuffled(queries.load(SIXTEENS)))
        fence_async_shared()
        barrier()
        last_seen = job.first_position + (job.first_row + gl.arange(0, KIND.rows, ROWS)) // KIND.heads
        for _ in range(job.steps):
            _score_tile(desk, coded, scored, count, last_seen, HALF, KIND)
            count += 1
        signal(desk.emptied)
        jobs += 1
        job = take_job(desk, jobs)
