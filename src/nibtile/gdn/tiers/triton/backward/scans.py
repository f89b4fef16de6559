"""The backward's two walks over a sequence's chunks, which do not depend on each other and so share a launch.

    forwards:   U  = solving (V - diag(recall) K S)
                S' = decay S + K^T diag(lasting) U
    backwards:  dV = mixing^T dO + solving^T diag(lasting) K dS'
                dS = decay dS' + Q^T diag(reach) dO - K^T diag(recall) dV

Each leaves the state with which it enters a chunk in memory. As in `gdn.tiers.triton.scan`, a program holds that
transposed. Without `states`, the walks find maps instead: see `gdn.common.walks`.
"""

import triton
import triton.language as tl

from nibtile.gdn.common.channels import chunk_decays, scanned_vectors
from nibtile.gdn.common.launch import SCALARS
from nibtile.gdn.common.walks import Ends, find_walk, first_state, store_last_state
from nibtile.gdn.tiers.triton.scan import chunk_tile, dense
from nibtile.runtime.kernels.arguments import moved
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit
def _walk(
    walk: tl.tuple,
    ends: tl.tuple,
    sources: tl.tuple,
    out: tl.tensor,
    states: "tl.tensor | None",
    CFG: tl.constexpr,
    BACKWARDS: tl.constexpr,
) -> None:
    """Backwards, `v` is dO, and the keys that wrote the state are the ones that read its gradient."""
    q, k, written, v, matrices, scalars, decayed = sources
    OPERANDS: tl.constexpr = k.ptr.dtype.element_ty
    FOR_MAPS: tl.constexpr = states is None
    values, keys = walk.first_value + tl.arange(0, CFG.block_v), tl.arange(0, CFG.block_k)[None, :]
    rows, first, end = tl.arange(0, CFG.chunk), walk.start, walk.stop
    chunks = tl.cdiv(end - first, CFG.chunk)
    state = tl.zeros((CFG.block_v, CFG.block_k), tl.float32)
    state = first_state(state, walk, ends, values[:, None], keys, CFG, BACKWARDS, FOR_MAPS)
    for step in tl.range(chunks, num_stages=CFG.stages):
        index = tl.cast(chunks - 1 - step if BACKWARDS else step, tl.int64)
        token = first + index * CFG.chunk
        live = rows < (end - token).to(tl.int32)
        has_keys, has_values = live[:, None] & (keys < CFG.K), live[:, None] & (values[None, :] < CFG.V)
        key = chunk_tile(k, token, keys, has_keys)
        value = tl.trans(chunk_tile(v, token, values[None, :], has_values))
        matrix = matrices + token * (2 * CFG.chunk) + (rows[:, None] * (2 * CFG.chunk) + rows[None, :])
        solving, own = tl.load(matrix, mask=live[:, None], other=0.0), scalars + token * SCALARS
        recall = tl.load(own + rows * SCALARS, mask=live, other=0.0)[None, :]
        lasting = tl.load(own + rows * SCALARS + 3, mask=live, other=0.0)[None, :]
        if decayed is None:
            decay, last_key = tl.load(own + (tl.minimum(end - token, CFG.chunk) - 1) * SCALARS + 2), key
        else:
            decay = tl.load(chunk_decays(decayed, walk.slot + index, walk.head, CFG) + keys, keys < CFG.K, 0.0)
            last_key = chunk_tile(written, token, keys, has_keys)

        rounded = state.to(OPERANDS)
        if not FOR_MAPS:
            kept = states + (((walk.slot + index) * CFG.heads + walk.head) * 2 + (1 if BACKWARDS else 0)) * (
                CFG.V * CFG.K
            )
            tl.store(kept + (values[:, None] * CFG.K + keys), rounded, mask=(values[:, None] < CFG.V) & (keys < CFG.K))
        recalled = tl.dot(rounded, tl.trans(key), input_precision=CFG.precision)
        if BACKWARDS:
            query = chunk_tile(q, token, keys, has_keys)
            reach = tl.load(own + rows * SCALARS + 1, mask=live, other=0.0)[None, :]
            found = tl.dot(
                value, tl.load(matrix + CFG.chunk, mask=live[:, None], other=0.0), input_precision=CFG.precision
            )
            found = tl.dot((recalled * lasting).to(OPERANDS), solving, found, input_precision=CFG.precision)
            state = tl.dot((value * reach).to(OPERANDS), query, state * decay, input_precision=CFG.precision)
            state = tl.dot((found * -recall).to(OPERANDS), last_key, state, input_precision=CFG.precision)
        else:
            found = tl.dot((value - recalled * recall).to(OPERANDS), tl.trans(solving), input_precision=CFG.precision)
            state = tl.dot((found * lasting).to(OPERANDS), last_key, state * decay, input_precision=CFG.precision)
        if not FOR_MAPS:
            target = out + (token + rows[:, None]) * (CFG.heads * CFG.V) + values[None, :]
            tl.store(target, tl.trans(found.to(OPERANDS)), mask=has_values)
    store_last_state(state, walk, ends, values[:, None], keys, CFG, BACKWARDS, FOR_MAPS, tl.float32 != OPERANDS)


@triton.jit(do_not_specialize=["sequences", "tokens", "all_tokens", "length", "windows"])
def scans_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tensor,
    matrices: tl.tensor,
    scalars: tl.tensor,
    decayed: "tl.tuple | None",
    cu_seqlens: "tl.tensor | None",
    initial: "tl.tuple | None",
    d_final: "tl.tuple | None",
    d_initial: "tl.tuple | None",
    d_v: tl.tensor,
    updates: tl.tensor,
    states: "tl.tensor | None",
    maps: "tl.tensor | None",
    length: tl.tensor,
    windows: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    all_tokens: tl.tensor,
    CFG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    walk = find_walk((cu_seqlens, sequences, tokens, length, windows), CFG, maps is not None, states is None)
    if walk.is_idle:
        return
    ends = Ends(initial, d_final, d_initial, maps)
    batch, head = walk.batch, walk.head
    row, entry = head * all_tokens + batch * tokens, (batch * tokens * CFG.heads + head) * CFG.V
    q, k, written = scanned_vectors(q, k, decayed, batch, head, row, CFG)
    matrices, scalars = matrices + row * (2 * CFG.chunk), scalars + row * SCALARS
    if walk.is_backwards:
        backwards = q, written, k, dense(d_out + entry, CFG), matrices, scalars, decayed
        _walk(walk, ends, backwards, d_v + entry, states, CFG, True)
    else:
        forwards = q, k, written, moved(v, (batch, 0, head)), matrices, scalars, decayed
        _walk(walk, ends, forwards, updates + entry, states, CFG, False)
