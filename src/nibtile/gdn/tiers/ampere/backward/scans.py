"""`triton/backward/scans.py`'s two walks on `mma.sync`, for bf16, in the stages and products of `scan.py`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.common.launch import SCALARS
from nibtile.gdn.common.walks import Ends, find_walk, first_state, store_last_state
from nibtile.gdn.tiers.ampere.products import (
    LASTING,
    REACH,
    RECALL,
    add_rows,
    add_triangle,
    decayed_state,
    read_state,
    read_values,
    residual_of,
    rounded,
    scaled,
    state_of,
    state_tile,
    store_state,
    store_tokens,
    widened,
)
from nibtile.gdn.tiers.ampere.stages import CHUNK, Chunk, Sources, copy_chunk, shared_bytes, stage_of
from nibtile.gdn.tiers.triton.scan import dense
from nibtile.runtime.kernels.arguments import moved
from nibtile.runtime.kernels.gluon import barrier
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.warps import release_shared, reserve_shared, wait_for_copies, zero_accumulators


@gluon.jit
def _advance(
    state: gl.tuple, given: gl.tuple, recalled: gl.tuple, stage: gl.tuple, BACKWARDS: gl.constexpr
) -> gl.tuple:
    """From the decayed state to the next, with U or else dV."""
    if BACKWARDS:
        found = add_triangle(zero_accumulators(8), given, stage.mixing, True)
        found = add_triangle(found, rounded(scaled(recalled, stage, LASTING)), stage.writing, True)
        state = add_rows(state, rounded(scaled(widened(given), stage, REACH)), stage.queries, True)
        update = [[-each for each in tile] for tile in scaled(found, stage, RECALL)]
    else:
        found = add_triangle(zero_accumulators(8), residual_of(given, recalled, stage), stage.writing, False)
        update = scaled(found, stage, LASTING)
    return add_rows(state, rounded(update), stage.keys, True), rounded(found)


@gluon.jit
def _chunk_at(walk: gl.tuple, step: gl.tensor, BACKWARDS: gl.constexpr) -> gl.tuple:
    chunks = gl.cdiv(walk.stop - walk.start, CHUNK)
    token = walk.start + (chunks - 1 - step if BACKWARDS else step) * CHUNK
    return Chunk(step, token, gl.where(step < chunks, walk.stop - token, 0), walk.first_value)


@gluon.jit
def _walk(
    walk: gl.tuple,
    ends: gl.tuple,
    sources: gl.tuple,
    out: gl.tensor,
    states: "gl.tensor | None",
    CFG: gl.constexpr,
    BACKWARDS: gl.constexpr,
) -> None:
    """Backwards, the values are dO."""
    FOR_MAPS: gl.constexpr = states is None
    copy_chunk(sources, _chunk_at(walk, gl.to_tensor(0), BACKWARDS), BACKWARDS, CFG)
    tile, values, keys = state_tile(zero_accumulators(CFG.block_k // 8), walk.first_value)
    state = state_of(first_state(tile, walk, ends, values, keys, CFG, BACKWARDS, FOR_MAPS))
    for step in range(gl.cdiv(walk.stop - walk.start, CHUNK)):
        wait_for_copies(0)
        barrier()
        stage, chunk = stage_of(step, CFG), _chunk_at(walk, step, BACKWARDS)
        given, before = read_values(stage), rounded(state)
        recalled, _ = read_state(before, sources, _chunk_at(walk, step + 1, BACKWARDS), False, BACKWARDS, CFG)
        if not FOR_MAPS:
            slot = walk.slot + (chunk.token - walk.start) // CHUNK
            kept = states + ((slot * CFG.heads + walk.head) * 2 + (1 if BACKWARDS else 0)) * (CFG.V * CFG.K)
            store_state(kept, before, walk.first_value, CFG)
        state, found = _advance(decayed_state(state, stage, chunk.count), given, recalled, stage, BACKWARDS)
        if not FOR_MAPS:
            target = out + chunk.token.to(gl.int64) * (CFG.heads * CFG.V)
            store_tokens(target, found, chunk.count, walk.first_value, CFG)
    wait_for_copies(0)
    tile, values, keys = state_tile(state, walk.first_value)
    store_last_state(tile, walk, ends, values, keys, CFG, BACKWARDS, FOR_MAPS, True)


@gluon.jit(do_not_specialize=["sequences", "tokens", "all_tokens", "length", "windows"])
def ampere_scans_kernel(
    q: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    d_out: gl.tensor,
    matrices: gl.tensor,
    scalars: gl.tensor,
    decayed: None,
    cu_seqlens: "gl.tensor | None",
    initial: "gl.tuple | None",
    d_final: "gl.tuple | None",
    d_initial: "gl.tuple | None",
    d_v: gl.tensor,
    updates: gl.tensor,
    states: "gl.tensor | None",
    maps: "gl.tensor | None",
    length: gl.tensor,
    windows: gl.tensor,
    sequences: gl.tensor,
    tokens: gl.tensor,
    all_tokens: gl.tensor,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    pdl_wait(PDL)
    walk = find_walk((cu_seqlens, sequences, tokens, length, windows), CFG, maps is not None, states is None)
    if walk.is_idle:
        return
    ends, batch, head = Ends(initial, d_final, d_initial, maps), walk.batch, walk.head
    q, k = moved(q, (batch, 0, head // CFG.group)), moved(k, (batch, 0, head // CFG.group))
    row, entry = head * all_tokens + batch * tokens, (batch * tokens * CFG.heads + head) * CFG.V
    matrices, scalars = matrices + row * (2 * CHUNK), scalars + row * SCALARS
    memory = reserve_shared(shared_bytes(CFG.block_k))
    if walk.is_backwards:
        _walk(walk, ends, Sources(q, k, dense(d_out + entry, CFG), matrices, scalars), d_v + entry, states, CFG, True)
    else:
        _walk(
            walk,
            ends,
            Sources(q, k, moved(v, (batch, 0, head)), matrices, scalars),
            updates + entry,
            states,
            CFG,
            False,
        )
    release_shared(memory)
