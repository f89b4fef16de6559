"""Walking a segment's chunks with the state in registers, to give the result or else the segment's map.

A program holds S^T for up to 64 values. Transposed, each product's left operand is the state or the product before,
already in registers, and its right operand comes from memory as it lies there. So only three dots stand between one
state and the next, and nothing that depends on the state passes through shared memory but the result.

Rows of S^T do not depend on each other. So Phi^T is just K more rows, which start as the identity and have v = 0.

A float32 state can outgrow fp16 operands. An overflow reaches the last state as Inf or NaN, and the program then walks
its segment again with each row scaled into range. Scaling on every walk would take 4 to 9% longer.
"""

import triton
import triton.language as tl

from nibtile.gdn.common.launch import SCALARS
from nibtile.gdn.common.segments import find_job, map_rows, store_map
from nibtile.gdn.common.sequences import state_tile
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit
def chunk_tile(rows: tl.tensor, strides: tl.tuple, features: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`rows` points to the chunk's first."""
    offsets = tl.arange(0, mask.shape[0])[:, None].to(tl.int64) * strides[1] + features.to(tl.int64) * strides[3]
    return tl.load(rows + offsets, mask=mask, other=0.0)


@triton.jit
def _rounded(rows: tl.tensor, EXPONENT: tl.constexpr, SCALES: tl.constexpr, OPERANDS: tl.constexpr) -> tl.tuple:
    """With the factors that restore the rows, and those factors' reciprocals.

    With `SCALES`, a row whose largest exponent passes `EXPONENT` is first scaled down to it.
    """
    if SCALES:
        largest = tl.max(tl.abs(rows), 1, keep_dims=True).to(tl.int32, bitcast=True)
        excess = tl.maximum((largest >> 23 & 255) - (127 + EXPONENT), 0)
        grow, shrink = (
            ((127 + excess) << 23).to(tl.float32, bitcast=True),
            ((127 - excess) << 23).to(tl.float32, bitcast=True),
        )
        return (rows * shrink).to(OPERANDS), grow, shrink
    else:
        return rows.to(OPERANDS), 1.0, 1.0


@triton.jit(do_not_specialize=["sequences", "tokens", "all_tokens", "length", "windows"])
def scan_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    matrices: tl.tensor,
    scalars: tl.tensor,
    cu_seqlens: "tl.tensor | None",
    initial: "tl.tensor | None",
    out: "tl.tensor | None",
    final: "tl.tensor | None",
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
    final_strides: tl.tuple,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    TILES: tl.constexpr = ((V + K if out is None else V) + BLOCK_V - 1) // BLOCK_V
    OPERANDS: tl.constexpr = k.dtype.element_ty
    values, keys = tl.program_id(0) % TILES * BLOCK_V + tl.arange(0, BLOCK_V), tl.arange(0, BLOCK_K)[None, :]
    head, job = (tl.program_id(0) // TILES % HEADS).to(tl.int64), tl.program_id(0) // (TILES * HEADS)
    in_state = (values[:, None] < V) & (keys < K)

    sequence, batch, window, start, stop, opens, closes = find_job(
        cu_seqlens, sequences, tokens, length, windows, job, maps is not None, out is None
    )
    if (start < 0) | (opens & (tl.program_id(0) % TILES * BLOCK_V >= V)):  # a first segment needs no Phi
        return

    q += batch * q_strides[0] + head // GROUP * q_strides[2]
    k += batch * k_strides[0] + head // GROUP * k_strides[2]
    v += batch * v_strides[0] + head * v_strides[2]
    rows, row = tl.arange(0, CHUNK), head * all_tokens + batch * tokens
    state = tl.zeros((BLOCK_V, BLOCK_K), tl.float32)
    for SCALES in tl.static_range(2 if tl.float16 == OPERANDS else 1):
        if SCALES == 0 or tl.sum(state * 0.0) != 0.0:
            state = tl.zeros((BLOCK_V, BLOCK_K), tl.float32)
            if maps is not None:
                mapped = map_rows(maps, window, head, values[:, None], HEADS, K, V) + keys
                if out is None:
                    state = tl.where(values[:, None] - V == keys, 1.0, state)
                else:
                    state = tl.load(mapped, mask=in_state & (opens == 0), other=0.0)
            if initial is not None:
                source = state_tile(initial, initial_strides, sequence, head, keys, values[:, None])
                state += tl.load(source, mask=in_state & opens, other=0.0).to(tl.float32)

            for position in tl.range(start, stop, CHUNK, num_stages=1 if SCALES else STAGES):
                token, live = tl.cast(position, tl.int64), rows < stop - position
                has_keys, has_values = live[:, None] & (keys < K), live[:, None] & (values[None, :] < V)
                key = chunk_tile(k + token * k_strides[1], k_strides, keys, has_keys)
                value = chunk_tile(v + token * v_strides[1], v_strides, values[None, :], has_values)
                matrix = matrices + (row + token) * (2 * CHUNK) + (rows[:, None] * (2 * CHUNK) + rows[None, :])
                own = scalars + (row + token) * SCALARS
                writing = tl.load(matrix, mask=live[:, None], other=0.0)
                recall = tl.load(own + rows * SCALARS, mask=live, other=0.0)
                decay = tl.load(own + (tl.minimum(stop - position, CHUNK) - 1) * SCALARS + 2)

                rounded, of_state, _ = _rounded(state, 14, SCALES, OPERANDS)
                recalled = tl.dot(rounded, tl.trans(key), input_precision=PRECISION) * of_state
                residual = tl.trans(value).to(tl.float32) - recalled * recall[None, :]
                residual, of_residual, shrink = _rounded(residual, 7, SCALES, OPERANDS)  # `update` adds up 64 of them
                if out is not None:
                    query = chunk_tile(q + token * q_strides[1], q_strides, keys, has_keys)
                    mixing = tl.load(matrix + CHUNK, mask=live[:, None], other=0.0)
                    reach = tl.load(own + rows * SCALARS + 1, mask=live, other=0.0)
                    answer = tl.dot(rounded, tl.trans(query), input_precision=PRECISION) * reach[None, :]
                    answer *= of_state * shrink
                    answer = tl.dot(residual, tl.trans(mixing), answer, input_precision=PRECISION) * of_residual
                    target = out + ((batch * tokens + token) * HEADS + head) * V
                    target += rows[:, None].to(tl.int64) * (HEADS * V) + values[None, :]
                    tl.store(target, tl.trans(answer.to(OPERANDS)), mask=has_values)
                update = tl.dot(residual, tl.trans(writing), input_precision=PRECISION).to(OPERANDS)
                if tl.float16 == OPERANDS:
                    key = (key * tl.load(own + rows * SCALARS + 3, mask=live, other=0.0)[:, None]).to(OPERANDS)
                state = tl.dot(update, key, state * (decay * shrink), input_precision=PRECISION) * of_residual

    if out is None:
        kept = map_rows(maps, window, head, values[:, None], HEADS, K, V)
        store_map(kept, state, values[:, None], keys, K, V, tl.float32 != OPERANDS)
    elif final is not None:
        kept = state_tile(final, final_strides, sequence, head, keys, values[:, None])
        tl.store(kept, state, mask=in_state & closes)
