"""The scan's chunks in shared memory, and the warpgroup that moves them.

It asks for a chunk as soon as a stage is free. A spent stage holds its chunk's result in place of the values, so it
first takes that to global memory.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from nibtile.gdn.tiers.hopper.overlap import await_slots
from nibtile.gdn.tiers.hopper.tiles import BY_THREAD, CHUNK, IN_ORDER, SWIZZLED, request, row_addresses, runs_layout
from nibtile.gdn.tiers.hopper.workspace import DECAY, MIXING, WRITING, matrix_addresses
from nibtile.runtime.kernels.counting import next_stage
from nibtile.runtime.kernels.gluon import barrier, copy_async

SHARE = gl.constexpr(64)  # the values of one scanning warpgroup


class Ring(NamedTuple):
    """A scan for maps has no queries and no `mixing`."""

    k: gl.shared_memory_descriptor
    v: gl.tuple  # one for each scanning warpgroup
    writing: gl.shared_memory_descriptor
    numbers: gl.shared_memory_descriptor  # a run of each of the first few kinds
    decays: gl.shared_memory_descriptor
    q: gl.shared_memory_descriptor
    mixing: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


class Traffic(NamedTuple):
    """Each pointer is to the batch entry's first token, and to the program's head and first value."""

    q: "gl.tensor | None"  # with None, `mixing` stays behind too
    k: gl.tensor
    v: gl.tensor
    out: "gl.tensor | None"
    matrices: gl.tensor
    numbers: gl.tensor
    strides: gl.tuple  # between the tokens of q, k, v and out, and between the kinds of numbers
    value_features: gl.tensor  # from the program's first on
    counters: "gl.tensor | None"  # given, the factors are still being made
    first_slot: gl.tensor


@gluon.jit
def _tiles(STAGES: gl.constexpr, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, WIDTH], SWIZZLED)


@gluon.jit
def new_ring(
    STAGES: gl.constexpr, KEY_TILE: gl.constexpr, GROUPS: gl.constexpr, ANSWERS: gl.constexpr, KINDS: gl.constexpr
) -> gl.tuple:
    k, writing = _tiles(STAGES, KEY_TILE), _tiles(STAGES, CHUNK)
    v: gl.tuple = ()
    for _ in gl.static_range(GROUPS):
        v += (_tiles(STAGES, SHARE),)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=128)  # every thread's copies
        mbarrier.init(emptied.index(stage), count=GROUPS)
    numbers = gl.allocate_shared_memory(gl.float32, [STAGES, KINDS * CHUNK], IN_ORDER)
    decays = gl.allocate_shared_memory(gl.float32, [STAGES, 1], IN_ORDER)
    q, mixing = (_tiles(STAGES, KEY_TILE), _tiles(STAGES, CHUNK)) if ANSWERS else (k, writing)
    return Ring(k, v, writing, numbers, decays, q, mixing, filled, emptied)


@gluon.jit
def _request_chunk(
    ring: gl.tuple, stage: gl.tensor, traffic: gl.tuple, token: gl.tensor, count: gl.tensor, K: gl.constexpr
) -> None:
    strides = traffic.strides
    request(ring.k.index(stage), traffic.k + token * strides[1], strides[1], count, K)
    for group in gl.static_range(len(ring.v)):
        v, features = traffic.v + token * strides[2] + group * SHARE, traffic.value_features - group * SHARE
        request(ring.v[group].index(stage), v, strides[2], count, features)
    addresses, kept = matrix_addresses(traffic.matrices, token, count, WRITING)
    copy_async(ring.writing.index(stage), addresses, kept)
    if traffic.q is not None:
        request(ring.q.index(stage), traffic.q + token * strides[0], strides[0], count, K)
        addresses, kept = matrix_addresses(traffic.matrices, token, count, MIXING)
        copy_async(ring.mixing.index(stage), addresses, kept)
    entries, one = gl.arange(0, ring.numbers.shape[1], BY_THREAD), gl.arange(0, 1, BY_THREAD)
    kinds, offsets, numbers = entries // CHUNK, entries % CHUNK, traffic.numbers + token
    copy_async(ring.numbers.index(stage), numbers + kinds * strides[4] + offsets, offsets < count)
    copy_async(ring.decays.index(stage), numbers + DECAY * strides[4] + one, one == 0)
    async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)


@gluon.jit
def move_chunks(
    ring: gl.tuple,
    traffic: gl.tuple,
    start: gl.tensor,
    stop: gl.tensor,
    HEADS: gl.constexpr,
    K: gl.constexpr,
    BACKWARDS: gl.constexpr,
) -> None:
    LAG: gl.constexpr = ring.k.shape[0] * CHUNK
    stage, phase, ready = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)
    for position in range(start, stop + LAG, CHUNK):
        first = start + (stop - start - 1) // CHUNK * CHUNK - (position - start) if BACKWARDS else position
        token, spent = gl.cast(first, gl.int64), LAG if BACKWARDS else -LAG
        if traffic.counters is not None:
            if (ready == 0) & (position < stop):
                slot = traffic.first_slot + (position - start) // CHUNK
                ready = await_slots(traffic.counters, slot, gl.cdiv(stop - position, CHUNK), HEADS)
            ready -= 1
        mbarrier.wait(ring.emptied.index(stage), phase)
        results: gl.tuple = ()
        if traffic.out is not None:
            for group in gl.static_range(len(ring.v)):
                results += (ring.v[group].index(stage).load(runs_layout(SHARE)),)
            barrier()
        if position < stop:
            _request_chunk(ring, stage, traffic, token, stop - first, K)
        count = gl.where(position - LAG < start, 0, stop - first - spent)
        for group in gl.static_range(len(results)):
            out, stride = traffic.out + group * SHARE, traffic.strides[3]
            features = traffic.value_features - group * SHARE
            addresses, wanted = row_addresses(out + (token + spent) * stride, stride, count, features, SHARE)
            gl.store(addresses, results[group], wanted)
        stage, phase = next_stage(stage, phase, ring.k.shape[0])
