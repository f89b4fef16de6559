"""The scan of `gdn.kernels.scan`, with its products overlapped.

A warpgroup holds 64 rows of S^T, and a program has one or two. Of a chunk's five products, two give the result and
three the next state. They are issued in turns, so that the arithmetic between two of one kind runs during one of the
other. Chunks arrive two ahead. The values' tile is free by then to transpose the result.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait

from nibtile.gdn.hopper.tiles import CHUNK, SWIZZLED, as_left, await_requests, request, sums_layout, write_rows
from nibtile.gdn.kernels.chunk_factors import NUMBERS
from nibtile.gdn.kernels.segments import find_job, map_rows
from nibtile.gdn.kernels.sequences import state_tile
from nibtile.runtime.kernels.gluon import copy_async
from nibtile.runtime.kernels.launch import await_inputs


class Ring(NamedTuple):
    """A scan for maps has no queries and no `mixing`."""

    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    writing: gl.shared_memory_descriptor
    numbers: gl.shared_memory_descriptor  # every token's recall, and then every reach
    q: gl.shared_memory_descriptor
    mixing: gl.shared_memory_descriptor


class Sources(NamedTuple):
    """Each pointer is to the batch entry's first token."""

    q: gl.tensor
    k: gl.tensor
    v: gl.tensor
    matrices: gl.tensor
    numbers: gl.tensor
    value_features: gl.tensor  # from this program's first on
    stop: gl.tensor


@gluon.jit
def _tiles(COUNT: gl.constexpr, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.bfloat16, [COUNT, CHUNK, WIDTH], SWIZZLED)


@gluon.jit
def _request_chunk(
    ring: gl.tuple,
    stage: gl.tensor,
    sources: gl.tuple,
    strides: gl.tuple,
    position: gl.tensor,
    K: gl.constexpr,
    ANSWERS: gl.constexpr,
) -> None:
    """Past the segment's end it reads nothing."""
    token, count = gl.cast(position, gl.int64), sources.stop - position
    matrices = sources.matrices + token * (2 * CHUNK)
    request(ring.k.index(stage), sources.k + token * strides[1], strides[1], count, K)
    request(ring.v.index(stage), sources.v + token * strides[2], strides[2], count, sources.value_features)
    request(ring.writing.index(stage), matrices, 2 * CHUNK, count, CHUNK)
    if ANSWERS:
        request(ring.q.index(stage), sources.q + token * strides[0], strides[0], count, K)
        request(ring.mixing.index(stage), matrices + CHUNK, 2 * CHUNK, count, CHUNK)
    entries = gl.arange(0, 2 * CHUNK, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    numbers = sources.numbers + token * NUMBERS + (entries % CHUNK * NUMBERS + entries // CHUNK)
    copy_async(ring.numbers.index(stage), numbers, entries % CHUNK < count)
    async_copy.commit_group()


@gluon.jit
def _chunk_decay(sources: gl.tuple, position: gl.tensor) -> gl.tensor:
    last = gl.minimum(position + CHUNK, sources.stop) - 1
    return gl.load(sources.numbers + last.to(gl.int64) * NUMBERS + 2, position < sources.stop, 1.0)


@gluon.jit(do_not_specialize=["sequences", "tokens", "all_tokens", "length", "windows"])
def hopper_scan_kernel(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    matrices: gl.tensor,
    numbers: gl.tensor,
    cu_seqlens: "gl.tensor | None",
    initial: "gl.tensor | None",
    out: "gl.tensor | None",
    final: "gl.tensor | None",
    maps: "gl.tensor | None",
    length: gl.tensor,
    windows: gl.tensor,
    sequences: gl.tensor,
    tokens: gl.tensor,
    all_tokens: gl.tensor,
    q_strides: gl.tuple,
    k_strides: gl.tuple,
    v_strides: gl.tuple,
    initial_strides: gl.tuple,
    final_strides: gl.tuple,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    KEY_TILE: gl.constexpr,
    VALUE_TILE: gl.constexpr,
    STAGES: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    ANSWERS: gl.constexpr = out is not None
    TILES: gl.constexpr = ((V if ANSWERS else V + K) + VALUE_TILE - 1) // VALUE_TILE
    STATE: gl.constexpr = sums_layout(KEY_TILE, gl.num_warps())
    BLOCK: gl.constexpr = sums_layout(CHUNK, gl.num_warps())
    first_value, head = gl.program_id(0) % TILES * VALUE_TILE, (gl.program_id(0) // TILES % HEADS).to(gl.int64)
    sequence, batch, window, start, stop, opens, closes = find_job(
        cu_seqlens,
        sequences,
        tokens,
        length,
        windows,
        gl.program_id(0) // (TILES * HEADS),
        maps is not None,
        not ANSWERS,
    )
    if (start < 0) | (opens & (first_value >= V)):  # a first segment needs no Phi
        return

    row = head * all_tokens + batch * tokens
    sources = Sources(
        q + batch * q_strides[0] + head // GROUP * q_strides[2],
        k + batch * k_strides[0] + head // GROUP * k_strides[2],
        v + batch * v_strides[0] + head * v_strides[2] + first_value,
        matrices + row * (2 * CHUNK),
        numbers + row * NUMBERS,
        gl.multiple_of(V - first_value, 16),
        stop,
    )
    strides = q_strides[1], k_strides[1], v_strides[1]
    ring = Ring(
        _tiles(STAGES, KEY_TILE),
        _tiles(STAGES, VALUE_TILE),
        _tiles(STAGES, CHUNK),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2 * CHUNK], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        _tiles(STAGES, KEY_TILE),
        _tiles(STAGES, CHUNK),
    )
    for ahead in gl.static_range(STAGES - 1):
        _request_chunk(ring, ahead, sources, strides, start + ahead * CHUNK, K, ANSWERS)
    decay = _chunk_decay(sources, start)

    values = first_value + gl.arange(0, VALUE_TILE, gl.SliceLayout(1, STATE))[:, None]
    keys = gl.arange(0, KEY_TILE, gl.SliceLayout(0, STATE))[None, :]
    in_state, state = (values < V) & (keys < K), gl.zeros([VALUE_TILE, KEY_TILE], gl.float32, STATE)
    if not ANSWERS:
        state = gl.where(values - V == keys, 1.0, state)
    elif maps is not None:
        state = gl.load(map_rows(maps, window, head, values, HEADS, K, V) + keys, in_state & (opens == 0), 0.0)
    if initial is not None:
        source = state_tile(initial, initial_strides, sequence, head, keys, values)
        state += gl.load(source, in_state & opens, 0.0).to(gl.float32)

    stage, spent = gl.to_tensor(0), gl.to_tensor(STAGES - 1)
    nothing = gl.zeros([VALUE_TILE, CHUNK], gl.float32, BLOCK)
    for position in range(start, stop, CHUNK):
        rounded = as_left(state.to(gl.bfloat16), BLOCK)
        await_requests(STAGES - 2)  # past its barrier, every warp is also done with the `spent` stage
        key_tile, value_tile, own = ring.k.index(stage), ring.v.index(stage).permute((1, 0)), ring.numbers.index(stage)
        recalling = warpgroup_mma(rounded, key_tile.permute((1, 0)), nothing, use_acc=False, is_async=True)
        if ANSWERS:
            queries = ring.q.index(stage).permute((1, 0))
            answering = warpgroup_mma(rounded, queries, nothing, use_acc=False, is_async=True)
        _request_chunk(ring, spent, sources, strides, position + (STAGES - 1) * CHUNK, K, ANSWERS)
        state *= decay
        decay = _chunk_decay(sources, position + CHUNK)

        given, recall = value_tile.load(BLOCK), own.slice(0, CHUNK).load(gl.SliceLayout(0, BLOCK))
        recalled = warpgroup_mma_wait(1 if ANSWERS else 0, deps=[recalling, rounded])[0]
        residual = as_left((given.to(gl.float32) - recalled * recall[None, :]).to(gl.bfloat16), BLOCK)
        writing = ring.writing.index(stage).permute((1, 0))
        updating = warpgroup_mma(residual, writing, nothing, use_acc=False, is_async=True)
        if ANSWERS:
            reach = own.slice(CHUNK, CHUNK).load(gl.SliceLayout(0, BLOCK))
            answer = warpgroup_mma_wait(1, deps=[answering, rounded])[0] * reach[None, :]
            answering = warpgroup_mma(residual, ring.mixing.index(stage).permute((1, 0)), answer, is_async=True)
        update = as_left(warpgroup_mma_wait(1 if ANSWERS else 0, deps=[updating, residual])[0].to(gl.bfloat16), STATE)
        advancing = warpgroup_mma(update, key_tile, state, is_async=True)
        if ANSWERS:
            value_tile.store(warpgroup_mma_wait(1, deps=[answering, residual])[0].to(gl.bfloat16))
            target = out + ((batch * tokens + position) * HEADS + head) * V + first_value
            write_rows(ring.v.index(stage), target, HEADS * V, stop - position, sources.value_features)
        state = warpgroup_mma_wait(0, deps=[advancing, update])[0]
        stage, spent = gl.where(stage == STAGES - 1, 0, stage + 1), stage
    async_copy.wait_group(0)

    if not ANSWERS:
        gl.store(map_rows(maps, window, head, values, HEADS, K, V) + keys, state, (values < V + K) & (keys < K))
    elif final is not None:
        gl.store(state_tile(final, final_strides, sequence, head, keys, values), state, in_state & closes)
