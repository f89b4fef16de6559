"""The warpgroup that walks its team's split-KV range of the schedule, hands out the jobs and fills the stages."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nibtile.mla.tiers.hopper.epilogue import row_addresses
from nibtile.mla.tiers.hopper.keys import ROWWISE, Span, commit_gathered, fill_stage, gather, look_up, prefetch_indices
from nibtile.mla.tiers.hopper.partials import Record, publish_records, write_record
from nibtile.mla.tiers.hopper.scheduler import FIXED_COST, KEYS, cost_of, describe, find_kv_range, group_at, team_of
from nibtile.mla.tiers.hopper.storage import Job, as_scalar, as_vector
from nibtile.runtime.kernels.counting import divide
from nibtile.runtime.kernels.gluon import opaque_zero
from nibtile.runtime.kernels.pipeline import producer_acquire


class Queries(NamedTuple):
    """Strides count 16 bytes, and go from batch entry, query, head and lane to the next."""

    latent: gl.tensor
    rope: gl.tensor
    latent_strides: gl.tuple
    rope_strides: gl.tuple


@gluon.jit
def _load_queries(q_smem: gl.tuple, queries: gl.tuple, job: gl.tuple, count: gl.tensor, CFG: gl.constexpr) -> None:
    rows = job.first_row + opaque_zero() + gl.arange(0, CFG.rows, gl.SliceLayout(1, ROWWISE))
    owned = rows < job.end_row
    latent = row_addresses(queries.latent, queries.latent_strides, job.batch, rows, CFG)
    rope = row_addresses(queries.rope, queries.rope_strides, job.batch, rows, CFG)
    producer_acquire(q_smem.pipeline, 0, count & 1)
    if CFG.rope:
        gather(q_smem.rope.index(0), rope, owned, queries.rope_strides[3], 0, CFG)
    gather(q_smem.left.index(0), latent, owned, queries.latent_strides[3], 0, CFG)
    gather(q_smem.right.index(0), latent, owned, queries.latent_strides[3], CFG.half, CFG)
    q_smem.job.store(as_vector(job))
    commit_gathered(q_smem.pipeline, 0)


@gluon.jit
def producer(
    q_smem: gl.tuple,
    kv_smem: gl.tuple,
    problem: gl.tuple,
    queries: gl.tuple,
    cache: gl.tuple,
    workspace: gl.tensor,
    nonce: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    cta, team = gl.program_id(0), team_of(problem, CFG)
    own_team = divide(cta, team)
    prefetch_indices(problem.lengths, problem.requests)
    prefetch_indices(cache.table, cache.table_extent)
    gdc_wait()
    gdc_launch_dependents()
    kv_range = find_kv_range(problem, own_team, CFG)
    for own in gl.static_range(2):
        write_record(workspace, 2 * cta + own, (0,))

    opening = gl.where(kv_range.aligned, 0, 1)  # the slot of a job that others continue
    request, start, jobs, loaded = kv_range.request, kv_range.start, 0, 0
    while start < kv_range.end:
        each = describe(problem, request, CFG)
        first_position = gl.maximum(each.length - divide(each.end_row, CFG.heads), problem.earliest)
        first_position = gl.where(problem.causal != 0, first_position, each.length)
        turn, origin = gl.to_tensor(0), start + gl.where(kv_range.aligned, 0, FIXED_COST)  # of the group's first tile
        if not CFG.single:
            turn = divide(gl.maximum(kv_range.begin - start, 0), cost_of(kv_range, each.tiles))
            origin += turn * cost_of(kv_range, each.tiles)
        while (turn < each.groups) & (origin < kv_range.end):
            first_row = each.first_row + (group_at(turn, each.groups) * team + cta - own_team * team) * CFG.rows
            if first_row < each.end_row:
                first, last = gl.maximum(kv_range.begin - origin, 0), gl.minimum(kv_range.end - origin, each.tiles)
                slot = gl.where(last - first < each.tiles, 2 * cta + gl.where(first == 0, opening, 0), -1)

                # The tile's last row may see fewer keys than the schedule counted.
                seen = gl.minimum(first_position + divide(first_row + CFG.rows - 1, CFG.heads), each.length - 1) + 1
                first_key = (divide(each.first_key, KEYS) + first) * KEYS
                span = Span(request, each.first_key, gl.minimum(seen, first_key + (last - first) * KEYS))
                steps = gl.cdiv(gl.maximum(span.end, first_key + 1) - first_key, KEYS)
                job = Job(steps, request * (1 - CFG.packed), first_row, each.end_row, first_position, slot)
                entries = look_up(cache, span, first_key, CFG)
                for step in range(steps):
                    following = look_up(cache, span, first_key + (step + 1) * KEYS, CFG)
                    fill_stage(kv_smem, cache, span, first_key + step * KEYS, entries, loaded, CFG)
                    entries, loaded = following, loaded + 1
                    if step == 0:  # only now: a stage comes free before the queries of the last job do
                        _load_queries(q_smem, queries, job, jobs, CFG)
                jobs += 1
                if slot >= 0:
                    first_team = divide(origin + opaque_zero(), kv_range.size)
                    peers = divide(origin + each.tiles - 1, kv_range.size) - first_team + 1
                    record = Record(peers, own_team - first_team, opening, job.batch, first_row, each.end_row)
                    write_record(workspace, slot, record)
            turn, origin = turn + 1, origin + cost_of(kv_range, each.tiles + opaque_zero())
        request, start = request + 1, start + each.groups * cost_of(kv_range, each.tiles + opaque_zero())

    publish_records(workspace, nonce, CFG)
    if CFG.converts:
        producer_acquire(kv_smem.front, 0, loaded & 1)
        kv_smem.has_tile.store(as_scalar(0))
        commit_gathered(kv_smem.front, 0)
    producer_acquire(q_smem.pipeline, 0, jobs & 1)
    q_smem.job.store(as_vector((0,)))
    commit_gathered(q_smem.pipeline, 0)
    async_copy.commit_group()
    async_copy.wait_group(0)
