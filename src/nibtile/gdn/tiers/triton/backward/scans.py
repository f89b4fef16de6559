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

from nibtile.gdn.common.launch import SCALARS
from nibtile.gdn.common.walks import Ends, find_walk, first_state, store_last_state
from nibtile.gdn.tiers.triton.scan import chunk_tile
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit
def _walk(
    walk: tl.tuple,
    ends: tl.tuple,
    sources: tl.tuple,
    strides: tl.tuple,
    out: tl.tensor,
    states: "tl.tensor | None",
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    BACKWARDS: tl.constexpr,
) -> None:
    """Backwards, `v` is dO."""
    q, k, v, matrices, scalars = sources
    OPERANDS: tl.constexpr = k.dtype.element_ty
    FOR_MAPS: tl.constexpr = states is None
    values, keys = walk.first_value + tl.arange(0, BLOCK_V), tl.arange(0, BLOCK_K)[None, :]
    rows, first, end, chunks = tl.arange(0, CHUNK), walk.start, walk.stop, tl.cdiv(walk.stop - walk.start, CHUNK)
    state = tl.zeros((BLOCK_V, BLOCK_K), tl.float32)
    state = first_state(state, walk, ends, values[:, None], keys, HEADS, K, V, BACKWARDS, FOR_MAPS)
    for step in tl.range(chunks, num_stages=STAGES):
        index = tl.cast(chunks - 1 - step if BACKWARDS else step, tl.int64)
        token = first + index * CHUNK
        live = rows < (end - token).to(tl.int32)
        has_keys, has_values = live[:, None] & (keys < K), live[:, None] & (values[None, :] < V)
        key = chunk_tile(k + token * strides[1][1], strides[1], keys, has_keys)
        value = tl.trans(chunk_tile(v + token * strides[2][1], strides[2], values[None, :], has_values))
        matrix = matrices + token * (2 * CHUNK) + (rows[:, None] * (2 * CHUNK) + rows[None, :])
        solving, own = tl.load(matrix, mask=live[:, None], other=0.0), scalars + token * SCALARS
        recall = tl.load(own + rows * SCALARS, mask=live, other=0.0)[None, :]
        lasting = tl.load(own + rows * SCALARS + 3, mask=live, other=0.0)[None, :]
        decay = tl.load(own + (tl.minimum(end - token, CHUNK) - 1) * SCALARS + 2)

        rounded = state.to(OPERANDS)
        if not FOR_MAPS:
            kept = states + (((walk.slot + index) * HEADS + walk.head) * 2 + (1 if BACKWARDS else 0)) * (V * K)
            tl.store(kept + (values[:, None] * K + keys), rounded, mask=(values[:, None] < V) & (keys < K))
        recalled = tl.dot(rounded, tl.trans(key), input_precision=PRECISION)
        if BACKWARDS:
            query = chunk_tile(q + token * strides[0][1], strides[0], keys, has_keys)
            reach = tl.load(own + rows * SCALARS + 1, mask=live, other=0.0)[None, :]
            found = tl.dot(value, tl.load(matrix + CHUNK, mask=live[:, None], other=0.0), input_precision=PRECISION)
            found = tl.dot((recalled * lasting).to(OPERANDS), solving, found, input_precision=PRECISION)
            state = tl.dot((value * reach).to(OPERANDS), query, state * decay, input_precision=PRECISION)
            state = tl.dot((found * -recall).to(OPERANDS), key, state, input_precision=PRECISION)
        else:
            found = tl.dot((value - recalled * recall).to(OPERANDS), tl.trans(solving), input_precision=PRECISION)
            state = tl.dot((found * lasting).to(OPERANDS), key, state * decay, input_precision=PRECISION)
        if not FOR_MAPS:
            target = out + (token + rows[:, None]) * (HEADS * V) + values[None, :]
            tl.store(target, tl.trans(found.to(OPERANDS)), mask=has_values)
    store_last_state(state, walk, ends, values[:, None], keys, HEADS, K, V, BACKWARDS, FOR_MAPS, tl.float32 != OPERANDS)


@triton.jit(do_not_specialize=["sequences", "tokens", "all_tokens", "length", "windows"])
def scans_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    d_out: tl.tensor,
    matrices: tl.tensor,
    scalars: tl.tensor,
    cu_seqlens: "tl.tensor | None",
    initial: "tl.tensor | None",
    d_final: "tl.tensor | None",
    d_initial: "tl.tensor | None",
    d_v: tl.tensor,
    updates: tl.tensor,
    states: "tl.tensor | None",
    maps: "tl.tensor | None",
    length: tl.tensor,
    windows: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    all_tokens: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    initial_strides: tl.tuple,
    d_final_strides: tl.tuple,
    d_initial_strides: tl.tuple,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    walk = find_walk(
        cu_seqlens, sequences, tokens, length, windows, HEADS, K, V, BLOCK_V, CHUNK, maps is not None, states is None
    )
    if walk.is_idle:
        return
    ends = Ends(initial, d_final, d_initial, maps, (initial_strides, d_final_strides, d_initial_strides))
    batch, head = walk.batch, walk.head
    q += batch * q_strides[0] + head // GROUP * q_strides[2]
    k += batch * k_strides[0] + head // GROUP * k_strides[2]
    v += batch * v_strides[0] + head * v_strides[2]
    row, entry = head * all_tokens + batch * tokens, (batch * tokens * HEADS + head) * V
    matrices, scalars = matrices + row * (2 * CHUNK), scalars + row * SCALARS
    if walk.is_backwards:
        _walk(
            *(walk, ends, (q, k, d_out + entry, matrices, scalars), (q_strides, k_strides, (0, HEADS * V, V, 1))),
            *(d_v + entry, states, HEADS, K, V, BLOCK_V, BLOCK_K, CHUNK, STAGES, PRECISION, True),
        )
    else:
        _walk(
            *(walk, ends, (q, k, v, matrices, scalars), (q_strides, k_strides, v_strides)),
            *(updates + entry, states, HEADS, K, V, BLOCK_V, BLOCK_K, CHUNK, STAGES, PRECISION, False),
        )
