"""The warpgroup that draws jobs, and brings their queries, keys and values."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nibtile.mla.common.expanded_scheduler import find_keys, find_queries
from nibtile.mla.tiers.hopper.expanded.storage import KEYS, ROWS, Job
from nibtile.mla.tiers.hopper.keys import ROWWISE, announce, gather
from nibtile.mla.tiers.hopper.storage import as_vector, signal, stage_of
from nibtile.runtime.kernels.gluon import copy_tile, fresh_zero


class Inputs(NamedTuple):
    """The queries' strides count 16 bytes, and go from batch entry, query and head to the next."""

    q_nope: gl.tensor
    q_rope: gl.tensor
    q_nope_strides: gl.tuple
    q_rope_strides: gl.tuple
    nope_described: gl.tensor
    rope_described: gl.tensor
    values_described: gl.tensor
    marks: gl.tensor
    lengths: gl.tensor
    first_keys: gl.tensor
    boundaries: gl.tensor
    heads: gl.tensor


@gluon.jit
def row_addresses(base: gl.tensor, strides: gl.tuple, job: gl.tuple, rows: gl.tensor) -> gl.tensor:
    RUN: gl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
    return base + (job.batch * strides[0] + rows * strides[1] + job.head * strides[2]) * RUN


@gluon.jit
def _post(
    desk: gl.tuple, inputs: gl.tuple, job: gl.tuple, count: gl.tensor, WHICH: gl.constexpr, KIND: gl.constexpr
) -> None:
    rows = job.first_row + WHICH * ROWS + fresh_zero() + gl.arange(0, ROWS, gl.SliceLayout(1, ROWWISE))
    nope, owned = row_addresses(inputs.q_nope, inputs.q_nope_strides, job, rows), rows < job.end_row
    rope = row_addresses(inputs.q_rope, inputs.q_rope_strides, job, rows)
    mbarrier.wait(desk.emptied, (count & 1) ^ 1)
    gather(desk.nope.index(0), nope, owned, 1, 0, KIND)
    if KIND.rope:
        gather(desk.rope.index(0), rope, owned, 1, 0, KIND)
    desk.job.store(as_vector(job))
    announce(desk.filled)


@gluon.jit
def _bring_keys(ring: gl.tuple, inputs: gl.tuple, place: gl.tuple, count: gl.tensor, KIND: gl.constexpr) -> None:
    steps = gl.arange(0, KEYS, gl.BlockedLayout([1], [32], [4], [0]))
    marks = gl.load(inputs.marks + place[0] + steps, place[0] >= 0, 0)
    stage, lap = stage_of(ring.nope, count)
    filled = ring.keys_filled.index(stage)
    mbarrier.wait(ring.keys_emptied.index(stage), lap ^ 1)
    mbarrier.expect(filled, KEYS * (KIND.nope + KIND.rope) * 2)
    copy_tile(inputs.nope_described, [place[0], place[1]], filled, ring.nope.index(stage))
    if KIND.rope:
        copy_tile(inputs.rope_described, [place[0], 0], filled, ring.rope.index(stage))
    ring.present.index(stage).store(gl.sum((marks << (steps & 31)).reshape([KEYS // 32, 32]), 1))
    signal(filled)


@gluon.jit
def _bring_values(ring: gl.tuple, inputs: gl.tuple, place: gl.tuple, count: gl.tensor, KIND: gl.constexpr) -> None:
    stage, lap = stage_of(ring.v, count)
    filled = ring.values_filled.index(stage)
    mbarrier.wait(ring.values_emptied.index(stage), lap ^ 1)
    mbarrier.expect(filled, KEYS * KIND.v * 2)
    copy_tile(inputs.values_described, [place[0], place[1] + KIND.nope], filled, ring.v.index(stage))


@gluon.jit
def load(
    desks: gl.tuple,
    ring: gl.tuple,
    inputs: gl.tuple,
    plan: gl.tuple,
    drawn: gl.tensor,
    total: gl.tensor,
    KIND: gl.constexpr,
) -> None:
    """`drawn` counts the jobs that programs have taken after their first."""
    gdc_wait()
    gdc_launch_dependents()
    number, jobs, loaded = gl.program_id(0), 0, 0
    while number < total:
        queries, wanted = find_queries(plan, inputs.boundaries, number // plan.splits, inputs.heads, 2 * ROWS)
        if wanted:
            split = number % plan.splits
            keys = find_keys(plan, inputs.lengths, inputs.first_keys, queries, split, KIND.causal, 2 * ROWS, KEYS)
            steps = gl.maximum(keys.end_tile - keys.first_tile, 1)
            first_position = keys.first_position - keys.first_tile * KEYS
            job = Job(steps, queries.batch, queries.first_row, queries.end_row, first_position, queries.head, split)
            for step in range(steps):
                # A job with no keys gets a tile from before the first, which TMA fills with zeros.
                row = gl.where(keys.first_tile < keys.end_tile, keys.origin + (keys.first_tile + step) * KEYS, -KEYS)
                place = row, queries.head * (KIND.nope + KIND.v)
                _bring_keys(ring, inputs, place, loaded, KIND)
                if step == 0:
                    for which in gl.static_range(2):
                        _post(desks[which], inputs, job, jobs, which, KIND)
                _bring_values(ring, inputs, place, loaded, KIND)
                loaded += 1
            jobs += 1
        number = gl.num_programs(0) + gl.atomic_add(drawn, 1, sem="relaxed")

    for which in gl.static_range(2):
        mbarrier.wait(desks[which].emptied, (jobs & 1) ^ 1)
        desks[which].job.store(as_vector((0,)))
        announce(desks[which].filled)
    async_copy.commit_group()
    async_copy.wait_group(0)
