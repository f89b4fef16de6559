"""What the gradients' kernel has in shared memory, and the warpgroup that loads it.

A *job* is a chunk of a key head. Its *steps* are its value heads, 128 values at a time. For KDA, the tokens
of every tile are `interleaved`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy
from triton.language import condition

from nibtile.gdn.common.chunks import locate_chunk, state_offsets
from nibtile.gdn.tiers.hopper.channels import prefetch_gates
from nibtile.gdn.tiers.hopper.tiles import BY_THREAD, CHUNK, SWIZZLED, UNSWIZZLED, interleaved, load_async
from nibtile.gdn.tiers.hopper.workspace import ALL_FIELDS, scalar_run
from nibtile.runtime.kernels.arguments import at, moved
from nibtile.runtime.kernels.gluon import cp_async, prefetch, run_ptx
from nibtile.runtime.kernels.pipeline import new_pipeline, producer_acquire, producer_commit_cp_async

WIDTH = gl.constexpr(128)  # of every tile; narrower keys and values are filled with zeros
_LINE = gl.constexpr(64)  # the values in a line of L2
_IN_SQUARES = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))


class Sources(NamedTuple):
    q: gl.tuple
    k: gl.tuple
    v: gl.tuple
    d_out: gl.tensor
    d_v: gl.tensor
    updates: gl.tensor
    states: gl.tensor
    scalars: gl.tensor
    cu_seqlens: "gl.tensor | None"
    sequences: gl.tensor
    tokens: gl.tensor
    all_tokens: gl.tensor
    jobs: gl.tensor


class Job(NamedTuple):
    slot: gl.tensor
    key_head: gl.tensor
    batch: gl.tensor
    first: gl.tensor
    owned: gl.tensor
    count: gl.tensor


class SharedStorage(NamedTuple):
    """The first three are still in use when the next arrive, so there are two of each."""

    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    scalars: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    d_out: gl.shared_memory_descriptor
    d_v: gl.shared_memory_descriptor
    updates: gl.shared_memory_descriptor
    state: gl.shared_memory_descriptor
    d_state: gl.shared_memory_descriptor
    pipeline: gl.tuple


@gluon.jit
def _tile(SHAPE: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.bfloat16, SHAPE, SWIZZLED)


@gluon.jit
def shared_storage() -> gl.tuple:
    pipeline = new_pipeline(1, 128, 1)  # every thread's copies
    return SharedStorage(
        *(_tile([2, CHUNK, WIDTH]), _tile([2, CHUNK, WIDTH])),
        gl.allocate_shared_memory(gl.float32, [2, ALL_FIELDS * CHUNK], UNSWIZZLED),
        *(_tile([CHUNK, WIDTH]), _tile([CHUNK, WIDTH]), _tile([CHUNK, WIDTH]), _tile([CHUNK, WIDTH])),
        *(_tile([WIDTH, WIDTH]), _tile([WIDTH, WIDTH]), pipeline),
    )


@gluon.jit
def locate_job(sources: gl.tuple, index: gl.tensor, KEY_HEADS: gl.constexpr) -> gl.tuple:
    slot = index // KEY_HEADS
    batch, first, owned, count = locate_chunk(sources.cu_seqlens, sources.sequences, sources.tokens, slot, CHUNK)
    key_head = gl.cast(index % KEY_HEADS, gl.int64)
    return Job(slot.to(gl.int64), key_head, batch, first, owned, count)


@gluon.jit
def _state_rows(sources: gl.tuple, job: gl.tuple, head: gl.tensor, first: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    return sources.states + (job.slot * CFG.heads + head) * (2 * CFG.V * CFG.K) + first * CFG.K


@gluon.jit
def _load_job(
    smem: gl.tuple, side: gl.tensor, sources: gl.tuple, job: gl.tuple, K: gl.constexpr, INTERLEAVED: gl.constexpr
) -> None:
    place = job.batch, job.first, job.key_head
    load_async(smem.q.index(side), at(sources.q, place), sources.q.strides[1], job.count, K, INTERLEAVED)
    load_async(smem.k.index(side), at(sources.k, place), sources.k.strides[1], job.count, K, INTERLEAVED)


@gluon.jit
def _load_step(
    smem: gl.tuple,
    side: gl.tensor,
    sources: gl.tuple,
    job: gl.tuple,
    step: gl.tensor,
    CFG: gl.constexpr,
    INTERLEAVED: gl.constexpr,
) -> None:
    SLICES: gl.constexpr = (CFG.V + WIDTH - 1) // WIDTH
    head, first_value = job.key_head * CFG.group + step // SLICES, step % SLICES * WIDTH if SLICES > 1 else 0
    row, features = job.batch * sources.tokens + job.first, CFG.V - first_value
    entry = (row * CFG.heads + head) * CFG.V + first_value
    load_async(smem.d_out, sources.d_out + entry, CFG.heads * CFG.V, job.count, features, INTERLEAVED)
    load_async(smem.d_v, sources.d_v + entry, CFG.heads * CFG.V, job.count, features, INTERLEAVED)
    load_async(smem.updates, sources.updates + entry, CFG.heads * CFG.V, job.count, features, INTERLEAVED)
    own_v = at(sources.v, (job.batch, job.first, head)) + first_value
    load_async(smem.v, own_v, sources.v.strides[1], job.count, features, INTERLEAVED)

    values = gl.arange(0, WIDTH, gl.SliceLayout(1, _IN_SQUARES))[:, None]
    keys = gl.arange(0, WIDTH, gl.SliceLayout(0, _IN_SQUARES))[None, :]
    states = _state_rows(sources, job, head, first_value, CFG) + state_offsets(values, keys, CFG.K)
    wanted = (values < gl.where(job.count > 0, features, 0)) & (keys < CFG.K)
    cp_async(smem.state, states, wanted)
    cp_async(smem.d_state, states + CFG.V * CFG.K, wanted)

    entries = gl.arange(0, ALL_FIELDS * CHUNK, BY_THREAD)
    tokens = interleaved(entries) if INTERLEAVED else entries % CHUNK
    scalars = scalar_run(sources.scalars + row + tokens, head, sources.all_tokens, entries // CHUNK, True)
    cp_async(smem.scalars.index(side), scalars, tokens < job.count)


@gluon.jit
def _prefetch_rows(first: gl.tensor, stride: gl.tensor, count: gl.tensor, features: gl.tensor) -> None:
    PIECES: gl.constexpr = WIDTH // _LINE
    pieces = gl.arange(0, CHUNK * PIECES, BY_THREAD)
    rows, columns = pieces // PIECES, pieces % PIECES * _LINE
    prefetch(first + rows.to(gl.int64) * stride + columns, (rows < gl.minimum(count, CHUNK)) & (columns < features), 1)


@gluon.jit
def _prefetch_step(sources: gl.tuple, job: gl.tuple, step: gl.tensor, CFG: gl.constexpr) -> None:
    """Draw a step's tiles into L2 while shared memory has no room for them."""
    SLICES: gl.constexpr = (CFG.V + WIDTH - 1) // WIDTH
    head, first_value = job.key_head * CFG.group + step // SLICES, step % SLICES * WIDTH if SLICES > 1 else 0
    features = CFG.V - first_value
    entry = ((job.batch * sources.tokens + job.first) * CFG.heads + head) * CFG.V + first_value
    _prefetch_rows(sources.d_out + entry, CFG.heads * CFG.V, job.count, features)
    _prefetch_rows(sources.d_v + entry, CFG.heads * CFG.V, job.count, features)
    _prefetch_rows(sources.updates + entry, CFG.heads * CFG.V, job.count, features)
    _prefetch_rows(at(sources.v, (job.batch, job.first, head)) + first_value, sources.v.strides[1], job.count, features)
    offsets = gl.arange(0, WIDTH * WIDTH // _LINE, BY_THREAD) * _LINE
    states = _state_rows(sources, job, head, first_value, CFG) + offsets
    prefetch(states, (offsets < features * CFG.K) & (job.count > 0), 1)
    prefetch(states + CFG.V * CFG.K, (offsets < features * CFG.K) & (job.count > 0), 1)
    count = gl.where(step == 0, job.count, 0)
    _prefetch_rows(at(sources.q, (job.batch, job.first, job.key_head)), sources.q.strides[1], count, CFG.K)
    _prefetch_rows(at(sources.k, (job.batch, job.first, job.key_head)), sources.k.strides[1], count, CFG.K)


@gluon.jit
def producer(smem: gl.tuple, sources: gl.tuple, g: "gl.tuple | None", CFG: gl.constexpr) -> None:
    """KDA's `g` goes no further than L2."""
    STEPS: gl.constexpr = CFG.group * ((CFG.V + WIDTH - 1) // WIDTH)
    index, step, side, turn = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    while condition(index < sources.jobs, disable_licm=True):
        job = locate_job(sources, index, CFG.heads // CFG.group)
        if g is None:
            _prefetch_step(sources, job, step, CFG)
        producer_acquire(smem.pipeline, 0, turn)
        if g is not None:  # Its jobs are long. Any earlier, L2 would lose the lines again.
            _prefetch_step(sources, job, step, CFG)
            run_ptx("nanosleep.u32 4000;")  # or the consumers' loads would queue behind copies that miss
        if step == 0:
            _load_job(smem, side, sources, job, CFG.K, g is not None)
            side ^= 1
        _load_step(smem, turn, sources, job, step, CFG, g is not None)
        producer_commit_cp_async(smem.pipeline, 0)
        if g is not None:
            prefetch_gates(moved(g, (job.batch, job.first, job.key_head)), job.count, CFG.K)
        step, turn = (step + 1) % STEPS, turn ^ 1
        index += gl.where(step == 0, gl.num_programs(0), 0)
    async_copy.commit_group()
    async_copy.wait_group(0)
