"""The warpgroup that draws jobs, and brings their queries, keys and values."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nibtile.mla.common.expanded_scheduler import find_keys, find_queries
from nibtile.mla.tiers.hopper.expanded.storage import KEYS, ROWS, Job
from nibtile.mla.tiers.hopper.keys import ROWWISE, commit_gathered, gather
from nibtile.mla.tiers.hopper.storage import as_vector
from nibtile.runtime.kernels.gluon import opaque_zero, tma_load
from nibtile.runtime.kernels.pipeline import producer_acquire, producer_commit, stage_of
from nibtile.runtime.kernels.semaphores import take_ticket


class Inputs(NamedTuple):
    """The queries' strides count 16 bytes, and go from batch entry, query and head to the next."""

    q_nope: gl.tensor
    q_rope: gl.tensor
    q_nope_strides: gl.tuple
    q_rope_strides: gl.tuple
    nope_desc: gl.tensor
    rope_desc: gl.tensor
    values_desc: gl.tensor
    marks: gl.tensor
    lengths: gl.tensor
    first_keys: gl.tensor
    boundaries: gl.tensor
    heads: gl.tensor


@gluon.jit
def row_addresses(base: gl.tensor, strides: gl.tuple, job: gl.tuple, rows: gl.tensor) -> gl.tensor:
    VECTOR: gl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
    return base + (job.batch * strides[0] + rows * strides[1] + job.head * strides[2]) * VECTOR


@gluon.jit
def _load_queries(
    q_smem: gl.tuple, inputs: gl.tuple, job: gl.tuple, count: gl.tensor, WHICH: gl.constexpr, CFG: gl.constexpr
) -> None:
    rows = job.first_row + WHICH * ROWS + opaque_zero() + gl.arange(0, ROWS, gl.SliceLayout(1, ROWWISE))
    nope, owned = row_addresses(inputs.q_nope, inputs.q_nope_strides, job, rows), rows < job.end_row
    rope = row_addresses(inputs.q_rope, inputs.q_rope_strides, job, rows)
    producer_acquire(q_smem.pipeline, 0, count & 1)
    gather(q_smem.nope.index(0), nope, owned, 1, 0, CFG)
    if CFG.rope:
        gather(q_smem.rope.index(0), rope, owned, 1, 0, CFG)
    q_smem.job.store(as_vector(job))
    commit_gathered(q_smem.pipeline, 0)


@gluon.jit
def _load_keys(kv_smem: gl.tuple, inputs: gl.tuple, place: gl.tuple, count: gl.tensor, CFG: gl.constexpr) -> None:
    steps = gl.arange(0, KEYS, gl.BlockedLayout([1], [32], [4], [0]))
    marks = gl.load(inputs.marks + place[0] + steps, place[0] >= 0, 0)
    stage, phase = stage_of(kv_smem.nope, count)
    full = kv_smem.k_pipeline.full.index(stage)
    producer_acquire(kv_smem.k_pipeline, stage, phase)
    mbarrier.expect(full, KEYS * (CFG.nope + CFG.rope) * 2)
    tma_load(inputs.nope_desc, [place[0], place[1]], full, kv_smem.nope.index(stage))
    if CFG.rope:
        tma_load(inputs.rope_desc, [place[0], 0], full, kv_smem.rope.index(stage))
    kv_smem.present.index(stage).store(gl.sum((marks << (steps & 31)).reshape([KEYS // 32, 32]), 1))
    producer_commit(kv_smem.k_pipeline, stage)


@gluon.jit
def _load_values(kv_smem: gl.tuple, inputs: gl.tuple, place: gl.tuple, count: gl.tensor, CFG: gl.constexpr) -> None:
    stage, phase = stage_of(kv_smem.v, count)
    full = kv_smem.v_pipeline.full.index(stage)
    producer_acquire(kv_smem.v_pipeline, stage, phase)
    mbarrier.expect(full, KEYS * CFG.v * 2)
    tma_load(inputs.values_desc, [place[0], place[1] + CFG.nope], full, kv_smem.v.index(stage))


@gluon.jit
def producer(
    q_smems: gl.tuple,
    kv_smem: gl.tuple,
    inputs: gl.tuple,
    schedule: gl.tuple,
    drawn: gl.tensor,
    total: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    """`drawn` counts the jobs that CTAs have taken after their first."""
    gdc_wait()
    gdc_launch_dependents()
    number, jobs, loaded = gl.program_id(0), 0, 0
    while number < total:
        queries, wanted = find_queries(schedule, inputs.boundaries, number // schedule.splits, inputs.heads, 2 * ROWS)
        if wanted:
            split = number % schedule.splits
            keys = find_keys(schedule, inputs.lengths, inputs.first_keys, queries, split, CFG.causal, 2 * ROWS, KEYS)
            steps = gl.maximum(keys.end_tile - keys.first_tile, 1)
            first_position = keys.first_position - keys.first_tile * KEYS
            job = Job(steps, queries.batch, queries.first_row, queries.end_row, first_position, queries.head, split)
            for step in range(steps):
                # A job with no keys gets a tile from before the first, which TMA fills with zeros.
                row = gl.where(keys.first_tile < keys.end_tile, keys.origin + (keys.first_tile + step) * KEYS, -KEYS)
                place = row, queries.head * (CFG.nope + CFG.v)
                _load_keys(kv_smem, inputs, place, loaded, CFG)
                if step == 0:
                    for which in gl.static_range(2):
                        _load_queries(q_smems[which], inputs, job, jobs, which, CFG)
                _load_values(kv_smem, inputs, place, loaded, CFG)
                loaded += 1
            jobs += 1
        number = gl.num_programs(0) + take_ticket(drawn)

    for which in gl.static_range(2):
        producer_acquire(q_smems[which].pipeline, 0, jobs & 1)
        q_smems[which].job.store(as_vector((0,)))
        commit_gathered(q_smems[which].pipeline, 0)
    async_copy.commit_group()
    async_copy.wait_group(0)
