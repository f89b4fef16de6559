"""The scan's chunks in shared memory, and the warpgroup that moves them.

It asks for a chunk as soon as a stage is free. A spent stage holds its chunk's result in place of the values, so it
first takes that to global memory.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.tiers.hopper.overlap import await_slots
from nibtile.gdn.tiers.hopper.tiles import (
    BY_THREAD,
    CHUNK,
    SWIZZLED,
    UNSWIZZLED,
    load_async,
    row_addresses,
    vector_layout,
)
from nibtile.gdn.tiers.hopper.workspace import DECAY, MIXING, WRITING, matrix_addresses
from nibtile.runtime.kernels.gluon import barrier, cp_async
from nibtile.runtime.kernels.pipeline import advance, new_pipeline, producer_acquire, producer_commit_cp_async

CONSUMER_V = gl.constexpr(64)  # the values of one scanning warpgroup


class SharedStorage(NamedTuple):
    """A scan for maps has no queries and no `mixing`."""

    k: gl.shared_memory_descriptor  # that read the state
    written: gl.shared_memory_descriptor  # the keys that write it: the same tile, but for KDA
    v: gl.tuple  # one for each scanning warpgroup
    writing: gl.shared_memory_descriptor
    scalars: gl.shared_memory_descriptor  # a run of each of the first few kinds
    decays: gl.shared_memory_descriptor  # one, or one for each key channel
    q: gl.shared_memory_descriptor
    mixing: gl.shared_memory_descriptor
    pipeline: gl.tuple


class Pointers(NamedTuple):
    """Each pointer is to the batch entry's first token, and to the CTA's head and first value."""

    q: "gl.tensor | None"  # with None, `mixing` stays behind too
    k: gl.tensor
    written: "gl.tensor | None"  # for KDA, like the next
    decays: "gl.tensor | None"  # of the chunk at `first_slot`
    v: gl.tensor
    out: "gl.tensor | None"
    matrices: gl.tensor
    scalars: gl.tensor
    strides: gl.tuple  # between the tokens of q, k, v and out, and between the kinds of numbers
    value_features: gl.tensor  # from the CTA's first on
    counters: "gl.tensor | None"  # given, the WY terms are still being made
    first_slot: gl.tensor


@gluon.jit
def _tiles(STAGES: gl.constexpr, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, WIDTH], SWIZZLED)


@gluon.jit
def shared_storage(
    STAGES: gl.constexpr,
    BLOCK_K: gl.constexpr,
    GROUPS: gl.constexpr,
    ANSWERS: gl.constexpr,
    FIELDS: gl.constexpr,
    BY_CHANNEL: gl.constexpr,
) -> gl.tuple:
    k, writing = _tiles(STAGES, BLOCK_K), _tiles(STAGES, CHUNK)
    v: gl.tuple = ()
    for _ in gl.static_range(GROUPS):
        v += (_tiles(STAGES, CONSUMER_V),)
    pipeline = new_pipeline(STAGES, 128, GROUPS)  # every thread's copies
    scalars = gl.allocate_shared_memory(gl.float32, [STAGES, FIELDS * CHUNK], UNSWIZZLED)
    decays = gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_K if BY_CHANNEL else 1], UNSWIZZLED)
    q, mixing = (_tiles(STAGES, BLOCK_K), _tiles(STAGES, CHUNK)) if ANSWERS else (k, writing)
    return SharedStorage(
        k, _tiles(STAGES, BLOCK_K) if BY_CHANNEL else k, v, writing, scalars, decays, q, mixing, pipeline
    )


@gluon.jit
def state_decays(smem: gl.tuple, stage: gl.tensor, STATE: gl.constexpr) -> gl.tensor:
    return smem.decays.index(stage).load(gl.SliceLayout(0, STATE))[None, :]


@gluon.jit
def _load_chunk(
    smem: gl.tuple,
    stage: gl.tensor,
    pointers: gl.tuple,
    token: gl.tensor,
    count: gl.tensor,
    index: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    """`index` counts the chunks from `first_slot` on."""
    K: gl.constexpr = CFG.K
    strides = pointers.strides
    load_async(smem.k.index(stage), pointers.k + token * strides[1], strides[1], count, K)
    for group in gl.static_range(len(smem.v)):
        v, features = pointers.v + token * strides[2] + group * CONSUMER_V, pointers.value_features - group * CONSUMER_V
        load_async(smem.v[group].index(stage), v, strides[2], count, features)
    addresses, kept = matrix_addresses(pointers.matrices, token, count, WRITING)
    cp_async(smem.writing.index(stage), addresses, kept)
    if pointers.q is not None:
        load_async(smem.q.index(stage), pointers.q + token * strides[0], strides[0], count, K)
        addresses, kept = matrix_addresses(pointers.matrices, token, count, MIXING)
        cp_async(smem.mixing.index(stage), addresses, kept)
    entries, channels = gl.arange(0, smem.scalars.shape[1], BY_THREAD), gl.arange(0, smem.decays.shape[1], BY_THREAD)
    fields, offsets, scalars = entries // CHUNK, entries % CHUNK, pointers.scalars + token
    cp_async(smem.scalars.index(stage), scalars + fields * strides[4] + offsets, offsets < count)
    if pointers.written is None:
        cp_async(smem.decays.index(stage), scalars + DECAY * strides[4] + channels, channels == 0)
    else:
        load_async(smem.written.index(stage), pointers.written + token * strides[1], strides[1], count, K)
        cp_async(smem.decays.index(stage), pointers.decays + index * (CFG.heads * K) + channels, channels < K)
    producer_commit_cp_async(smem.pipeline, stage)


@gluon.jit
def producer(
    smem: gl.tuple, pointers: gl.tuple, start: gl.tensor, stop: gl.tensor, CFG: gl.constexpr, BACKWARDS: gl.constexpr
) -> None:
    LAG: gl.constexpr = smem.k.shape[0] * CHUNK
    stage, phase, ready = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for position in range(start, stop + LAG, CHUNK):
        first = start + (stop - start - 1) // CHUNK * CHUNK - (position - start) if BACKWARDS else position
        token, spent = gl.cast(first, gl.int64), LAG if BACKWARDS else -LAG
        if pointers.counters is not None:
            if (ready == 0) & (position < stop):
                slot = pointers.first_slot + (position - start) // CHUNK
                ready = await_slots(pointers.counters, slot, gl.cdiv(stop - position, CHUNK), CFG.heads)
            ready -= 1
        producer_acquire(smem.pipeline, stage, phase)
        results: gl.tuple = ()
        if pointers.out is not None:
            for group in gl.static_range(len(smem.v)):
                results += (smem.v[group].index(stage).load(vector_layout(CONSUMER_V)),)
            barrier()
        if position < stop:
            _load_chunk(smem, stage, pointers, token, stop - first, (token - start) // CHUNK, CFG)
        count = gl.where(position - LAG < start, 0, stop - first - spent)
        for group in gl.static_range(len(results)):
            out, stride = pointers.out + group * CONSUMER_V, pointers.strides[3]
            features = pointers.value_features - group * CONSUMER_V
            addresses, wanted = row_addresses(out + (token + spent) * stride, stride, count, features, CONSUMER_V)
            gl.store(addresses, results[group], wanted)
        stage, phase = advance(stage, phase, smem.k.shape[0])
