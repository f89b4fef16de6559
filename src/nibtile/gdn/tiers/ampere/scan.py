"""`triton/scan.py`'s walk on `mma.sync`, for bf16.

A CTA's four warps hold 16 values each, one for each of the SM's tensor cores. They share only the chunk in shared
memory, so a chunk takes one barrier, and the next arrives meanwhile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.common.launch import SCALARS
from nibtile.gdn.common.segments import find_segment, first_segment_state, store_segment_state
from nibtile.gdn.tiers.ampere.products import (
    REACH,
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
    store_tokens,
)
from nibtile.gdn.tiers.ampere.stages import CHUNK, Chunk, Sources, copy_chunk, shared_bytes, stage_of
from nibtile.runtime.kernels.arguments import moved
from nibtile.runtime.kernels.gluon import barrier
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.warps import release_shared, reserve_shared, wait_for_copies, zero_accumulators


@gluon.jit(do_not_specialize=["sequences", "tokens", "all_tokens", "length", "windows"])
def ampere_scan_kernel(
    q: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    matrices: gl.tensor,
    scalars: gl.tensor,
    decayed: None,
    cu_seqlens: "gl.tensor | None",
    initial: "gl.tuple | None",
    out: "gl.tensor | None",
    final: "gl.tuple | None",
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
    segment = find_segment((cu_seqlens, sequences, tokens, length, windows), maps is not None, out is None, CFG)
    if segment.is_idle:
        return
    batch, head, first_value = segment.batch, segment.head, segment.first_value
    start, stop, row = segment.start, segment.stop, head * all_tokens + batch * tokens
    q, k = moved(q, (batch, 0, head // CFG.group)), moved(k, (batch, 0, head // CFG.group))
    sources = Sources(q, k, moved(v, (batch, 0, head)), matrices + row * (2 * CHUNK), scalars + row * SCALARS)

    memory = reserve_shared(shared_bytes(CFG.block_k))
    copy_chunk(sources, Chunk(0, start, stop - start, first_value), out is not None, CFG)
    tile, values, keys = state_tile(zero_accumulators(CFG.block_k // 8), first_value)
    state = state_of(first_segment_state(tile, segment, initial, maps, values, keys, out is None, CFG))
    for step in range(gl.cdiv(stop - start, CHUNK)):
        wait_for_copies(0)
        barrier()
        stage, token = stage_of(step, CFG), start + step * CHUNK
        given, following = read_values(stage), Chunk(step + 1, token + CHUNK, stop - token - CHUNK, first_value)
        recalled, answer = read_state(rounded(state), sources, following, out is not None, out is not None, CFG)
        residual = residual_of(given, recalled, stage)
        if out is not None:
            target = out + ((batch * tokens + token) * CFG.heads + head) * CFG.V
            answer = add_triangle(scaled(answer, stage, REACH), residual, stage.mixing, False)
            store_tokens(target, rounded(answer), stop - token, first_value, CFG)
        update = rounded(add_triangle(zero_accumulators(8), residual, stage.writing, False))
        state = add_rows(decayed_state(state, stage, stop - token), update, stage.keys, True)
    wait_for_copies(0)
    release_shared(memory)
    store_segment_state(*state_tile(state, first_value), segment, final, maps, out is None, True, CFG)
