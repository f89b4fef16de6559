"""What the gradients' kernel has in shared memory, and asking for it.

A *job* is a chunk of a key head. Its *steps* are its value heads, 128 values at a time.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from nibtile.gdn.hopper.scratch import ALL_KINDS, number_run, state_offsets
from nibtile.gdn.hopper.tiles import CHUNK, IN_ORDER, SWIZZLED, request
from nibtile.gdn.kernels.chunks import locate_chunk
from nibtile.runtime.kernels.gluon import copy_async

WIDTH = gl.constexpr(128)  # of every tile; narrower keys and values are filled with zeros
_IN_SQUARES = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [8, 1], [1, 0]))
_BY_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))


class Sources(NamedTuple):
    q: gl.tensor
    k: gl.tensor
    v: gl.tensor
    d_out: gl.tensor
    d_v: gl.tensor
    updates: gl.tensor
    states: gl.tensor
    numbers: gl.tensor
    strides: gl.tuple  # of q, k and v
    cu_seqlens: "gl.tensor | None"
    sequences: gl.tensor
    tokens: gl.tensor
    all_tokens: gl.tensor


class Job(NamedTuple):
    slot: gl.tensor
    key_head: gl.tensor
    batch: gl.tensor
    first: gl.tensor
    owned: gl.tensor
    count: gl.tensor


class Staged(NamedTuple):
    """The first three are still in use when the next arrive, so there are two of each."""

    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    numbers: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    d_out: gl.shared_memory_descriptor
    d_v: gl.shared_memory_descriptor
    updates: gl.shared_memory_descriptor
    state: gl.shared_memory_descriptor
    d_state: gl.shared_memory_descriptor


@gluon.jit
def _tile(SHAPE: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.bfloat16, SHAPE, SWIZZLED)


@gluon.jit
def new_staged() -> gl.tuple:
    return Staged(
        *(_tile([2, CHUNK, WIDTH]), _tile([2, CHUNK, WIDTH])),
        gl.allocate_shared_memory(gl.float32, [2, ALL_KINDS * CHUNK], IN_ORDER),
        *(_tile([CHUNK, WIDTH]), _tile([CHUNK, WIDTH]), _tile([CHUNK, WIDTH]), _tile([CHUNK, WIDTH])),
        *(_tile([WIDTH, WIDTH]), _tile([WIDTH, WIDTH])),
    )


@gluon.jit
def locate_job(sources: gl.tuple, index: gl.tensor, jobs: gl.tensor, KEY_HEADS: gl.constexpr) -> gl.tuple:
    """One past the last has no tokens."""
    slot = gl.minimum(index, jobs - 1) // KEY_HEADS
    batch, first, owned, count = locate_chunk(sources.cu_seqlens, sources.sequences, sources.tokens, slot, CHUNK)
    key_head = gl.cast(index % KEY_HEADS, gl.int64)
    return Job(slot.to(gl.int64), key_head, batch, first, owned, gl.where(index < jobs, count, 0))


@gluon.jit
def _rows(source: gl.tensor, strides: gl.tuple, job: gl.tuple, head: gl.tensor) -> gl.tensor:
    return source + job.batch * strides[0] + job.first * strides[1] + head * strides[2]


@gluon.jit
def request_job(staged: gl.tuple, side: gl.tensor, sources: gl.tuple, job: gl.tuple, K: gl.constexpr) -> None:
    q_strides, k_strides, _ = sources.strides
    request(staged.q.index(side), _rows(sources.q, q_strides, job, job.key_head), q_strides[1], job.count, K)
    request(staged.k.index(side), _rows(sources.k, k_strides, job, job.key_head), k_strides[1], job.count, K)


@gluon.jit
def request_step(
    staged: gl.tuple,
    side: gl.tensor,
    sources: gl.tuple,
    job: gl.tuple,
    step: gl.tensor,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
) -> None:
    SLICES: gl.constexpr = (V + WIDTH - 1) // WIDTH
    head, first_value = job.key_head * GROUP + step // SLICES, step % SLICES * WIDTH if SLICES > 1 else 0
    row, features, v_strides = job.batch * sources.tokens + job.first, V - first_value, sources.strides[2]
    entry = (row * HEADS + head) * V + first_value
    request(staged.d_out, sources.d_out + entry, HEADS * V, job.count, features)
    request(staged.d_v, sources.d_v + entry, HEADS * V, job.count, features)
    request(staged.updates, sources.updates + entry, HEADS * V, job.count, features)
    request(staged.v, _rows(sources.v, v_strides, job, head) + first_value, v_strides[1], job.count, features)

    values = gl.arange(0, WIDTH, gl.SliceLayout(1, _IN_SQUARES))[:, None]
    keys = gl.arange(0, WIDTH, gl.SliceLayout(0, _IN_SQUARES))[None, :]
    states = sources.states + (job.slot * HEADS + head) * (2 * V * K) + first_value * K + state_offsets(values, keys, K)
    wanted = (values < gl.where(job.count > 0, features, 0)) & (keys < K)
    copy_async(staged.state, states, wanted)
    copy_async(staged.d_state, states + V * K, wanted)

    entries = gl.arange(0, ALL_KINDS * CHUNK, _BY_THREAD)
    numbers = number_run(sources.numbers + row + entries % CHUNK, head, sources.all_tokens, entries // CHUNK, True)
    copy_async(staged.numbers.index(side), numbers, entries % CHUNK < job.count)
    async_copy.commit_group()
