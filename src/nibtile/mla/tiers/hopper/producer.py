"""The warpgroup that walks its team's stretch of the schedule, hands out the jobs and fills the stages."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nibtile.mla.tiers.hopper.epilogue import row_addresses
from nibtile.mla.tiers.hopper.keys import ROWWISE, Span, announce, fill_stage, gather, look_up, prefetch_indices
from nibtile.mla.tiers.hopper.partials import Record, publish_records, write_record
from nibtile.mla.tiers.hopper.scheduler import FIXED_COST, KEYS, cost_of, describe, find_stretch, group_at, team_of
from nibtile.mla.tiers.hopper.storage import Job, as_vector
from nibtile.runtime.kernels.counting import divide
from nibtile.runtime.kernels.gluon import fresh_zero


class Queries(NamedTuple):
    """Strides count 16 bytes, and go from batch entry, query, head and lane to the next."""

    latent: gl.tensor
    rope: gl.tensor
    latent_strides: gl.tuple
    rope_strides: gl.tuple


@gluon.jit
def _post(desk: gl.tuple, queries: gl.tuple, job: gl.tuple, count: gl.tensor, KIND: gl.constexpr) -> None:
    rows = job.first_row + fresh_zero() + gl.arange(0, KIND.rows, gl.SliceLayout(1, ROWWISE))
    owned = rows < job.end_row
    latent = row_addresses(queries.latent, queries.latent_strides, job.batch, rows, KIND)
    rope = row_addresses(queries.rope, queries.rope_strides, job.batch, rows, KIND)
    mbarrier.wait(desk.emptied, (count & 1) ^ 1)
    if KIND.rope:
        gather(desk.rope.index(0), rope, owned, queries.rope_strides[3], 0, KIND)
    gather(desk.left.index(0), latent, owned, queries.latent_strides[3], 0, KIND)
    gather(desk.right.index(0), latent, owned, queries.latent_strides[3], KIND.half, KIND)
    desk.job.store(as_vector(job))
    announce(desk.filled)


@gluon.jit
def load(
    desk: gl.tuple,
    ring: gl.tuple,
    problem: gl.tuple,
    queries: gl.tuple,
    cache: gl.tuple,
    scratch: gl.tensor,
    nonce: gl.tensor,
    KIND: gl.constexpr,
) -> None:
    program, team = gl.program_id(0), team_of(problem, KIND)
    own_team = divide(program, team)
    prefetch_indices(problem.lengths, problem.requests)
    prefetch_indices(cache.table, cache.table_extent)
    gdc_wait()
    gdc_launch_dependents()
    stretch = find_stretch(problem, own_team, KIND)
    for own in gl.static_range(2):
        write_record(scratch, 2 * program + own, (0,))

    opening = gl.where(stretch.aligned, 0, 1)  # the slot of a job that others continue
    request, start, jobs, loaded = stretch.request, stretch.start, 0, 0
    while start < stretch.end:
        each = describe(problem, request, KIND)
        first_position = gl.maximum(each.length - divide(each.end_row, KIND.heads), problem.earliest)
        first_position = gl.where(problem.causal != 0, first_position, each.length)
        turn, origin = gl.to_tensor(0), start + gl.where(stretch.aligned, 0, FIXED_COST)  # of the group's first tile
        if not KIND.single:
            turn = divide(gl.maximum(stretch.begin - start, 0), cost_of(stretch, each.tiles))
            origin += turn * cost_of(stretch, each.tiles)
        while (turn < each.groups) & (origin < stretch.end):
            first_row = each.first_row + (group_at(turn, each.groups) * team + program - own_team * team) * KIND.rows
            if first_row < each.end_row:
                first, last = gl.maximum(stretch.begin - origin, 0), gl.minimum(stretch.end - origin, each.tiles)
                slot = gl.where(last - first < each.tiles, 2 * program + gl.where(first == 0, opening, 0), -1)

                # The tile's last row may see fewer keys than the schedule counted.
                seen = gl.minimum(first_position + divide(first_row + KIND.rows - 1, KIND.heads), each.length - 1) + 1
                first_key = (divide(each.first_key, KEYS) + first) * KEYS
                span = Span(request, each.first_key, gl.minimum(seen, first_key + (last - first) * KEYS))
                steps = gl.cdiv(gl.maximum(span.end, first_key + 1) - first_key, KEYS)
                job = Job(steps, request * (1 - KIND.packed), first_row, each.end_row, first_position, slot)
                entries = look_up(cache, span, first_key, KIND)
                for step in range(steps):
                    following = look_up(cache, span, first_key + (step + 1) * KEYS, KIND)
                    fill_stage(ring, cache, span, first_key + step * KEYS, entries, loaded, KIND)
                    entries, loaded = following, loaded + 1
                    if step == 0:  # only now: a stage comes free before the queries of the last job do
                        _post(desk, queries, job, jobs, KIND)
                jobs += 1
                if slot >= 0:
                    first_team = divide(origin + fresh_zero(), stretch.size)
                    sharers = divide(origin + each.tiles - 1, stretch.size) - first_team + 1
                    record = Record(sharers, own_team - first_team, opening, job.batch, first_row, each.end_row)
                    write_record(scratch, slot, record)
            turn, origin = turn + 1, origin + cost_of(stretch, each.tiles + fresh_zero())
        request, start = request + 1, start + each.groups * cost_of(stretch, each.tiles + fresh_zero())

    publish_records(scratch, nonce, KIND)
    mbarrier.wait(desk.emptied, (jobs & 1) ^ 1)
    desk.job.store(as_vector((0,)))
    announce(desk.filled)
    async_copy.commit_group()
    async_copy.wait_group(0)
