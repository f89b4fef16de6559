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

from nibtile.gdn.common.channels import chunk_decays, scanned_vectors
from nibtile.gdn.common.chunks import slot_of
from nibtile.gdn.common.launch import SCALARS
from nibtile.gdn.common.segments import find_segment, first_segment_state, store_segment_state
from nibtile.runtime.kernels.arguments import Strided, at, moved, offset_of
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit
def chunk_tile(x: tl.tuple, token: tl.tensor, features: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """From `token` on, of a `Strided` that starts at one batch entry and head."""
    offsets = offset_of(x, (0, tl.arange(0, mask.shape[0])[:, None], 0, features))
    return tl.load(at(x, (0, token)) + offsets, mask=mask, other=0.0)


@triton.jit
def dense(first: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    """The view of a contiguous `[B, T, HV, V]` from `first` on."""
    return Strided(first, (0, CFG.heads * CFG.V, CFG.V, 1))


@triton.jit
def _rounded(rows: tl.tensor, EXPONENT: tl.constexpr, SCALES: tl.constexpr, OPERANDS: tl.constexpr) -> tl.tuple:
    """With the factors that restore the rows, and those factors' reciprocals.

    With `SCALES`, a row whose largest exponent passes `EXPONENT` is first scaled down to it.
    """
    if SCALES:
        largest = tl.max(tl.abs(rows), 1, keep_dims=True).to(tl.int32, bitcast=True)
        excess = tl.maximum((largest >> 23 & 255) - (127 + EXPONENT), 0)
        grow = ((127 + excess) << 23).to(tl.float32, bitcast=True)
        shrink = ((127 - excess) << 23).to(tl.float32, bitcast=True)
        return (rows * shrink).to(OPERANDS), grow, shrink
    else:
        return rows.to(OPERANDS), 1.0, 1.0


@triton.jit(do_not_specialize=["sequences", "tokens", "all_tokens", "length", "windows"])
def scan_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    matrices: tl.tensor,
    scalars: tl.tensor,
    decayed: "tl.tuple | None",
    cu_seqlens: "tl.tensor | None",
    initial: "tl.tuple | None",
    out: "tl.tensor | None",
    final: "tl.tuple | None",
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
    OPERANDS: tl.constexpr = k.ptr.dtype.element_ty
    segment = find_segment((cu_seqlens, sequences, tokens, length, windows), maps is not None, out is None, CFG)
    if segment.is_idle:
        return
    batch, head, start, stop = segment.batch, segment.head, segment.start, segment.stop
    values, keys = segment.first_value + tl.arange(0, CFG.block_v), tl.arange(0, CFG.block_k)[None, :]
    rows, row = tl.arange(0, CFG.chunk), head * all_tokens + batch * tokens
    q, k, written = scanned_vectors(q, k, decayed, batch, head, row, CFG)
    v = moved(v, (batch, 0, head))
    state = tl.zeros((CFG.block_v, CFG.block_k), tl.float32)
    for SCALES in tl.static_range(2 if tl.float16 == OPERANDS else 1):
        if SCALES == 0 or tl.sum(state * 0.0) != 0.0:
            state = tl.zeros((CFG.block_v, CFG.block_k), tl.float32)
            state = first_segment_state(state, segment, initial, maps, values[:, None], keys, out is None, CFG)
            for position in tl.range(start, stop, CFG.chunk, num_stages=1 if SCALES else CFG.stages):
                token, live = tl.cast(position, tl.int64), rows < stop - position
                has_keys, has_values = live[:, None] & (keys < CFG.K), live[:, None] & (values[None, :] < CFG.V)
                key = chunk_tile(k, token, keys, has_keys)
                value = chunk_tile(v, token, values[None, :], has_values)
                matrix = matrices + (row + token) * (2 * CFG.chunk) + (rows[:, None] * (2 * CFG.chunk) + rows[None, :])
                own = scalars + (row + token) * SCALARS
                writing = tl.load(matrix, mask=live[:, None], other=0.0)
                recall = tl.load(own + rows * SCALARS, mask=live, other=0.0)
                if decayed is None:
                    decay = tl.load(own + (tl.minimum(stop - position, CFG.chunk) - 1) * SCALARS + 2)
                else:
                    slot = slot_of(cu_seqlens, tokens, segment.sequence, position, CFG.chunk)
                    decay = tl.load(chunk_decays(decayed, slot, head, CFG) + keys, keys < CFG.K, 0.0)

                rounded, of_state, _ = _rounded(state, 14, SCALES, OPERANDS)
                recalled = tl.dot(rounded, tl.trans(key), input_precision=CFG.precision) * of_state
                residual = tl.trans(value).to(tl.float32) - recalled * recall[None, :]
                residual, of_residual, shrink = _rounded(residual, 7, SCALES, OPERANDS)  # `update` adds up 64 of them
                if out is not None:
                    query = chunk_tile(q, token, keys, has_keys)
                    mixing = tl.load(matrix + CFG.chunk, mask=live[:, None], other=0.0)
                    reach = tl.load(own + rows * SCALARS + 1, mask=live, other=0.0)
                    answer = tl.dot(rounded, tl.trans(query), input_precision=CFG.precision) * reach[None, :]
                    answer *= of_state * shrink
                    answer = tl.dot(residual, tl.trans(mixing), answer, input_precision=CFG.precision) * of_residual
                    target = out + ((batch * tokens + token) * CFG.heads + head) * CFG.V
                    target += rows[:, None].to(tl.int64) * (CFG.heads * CFG.V) + values[None, :]
                    tl.store(target, tl.trans(answer.to(OPERANDS)), mask=has_values)
                update = tl.dot(residual, tl.trans(writing), input_precision=CFG.precision).to(OPERANDS)
                if decayed is not None:
                    key = chunk_tile(written, token, keys, has_keys)
                if tl.float16 == OPERANDS:
                    key = (key * tl.load(own + rows * SCALARS + 3, mask=live, other=0.0)[:, None]).to(OPERANDS)
                state = tl.dot(update, key, state * (decay * shrink), input_precision=CFG.precision) * of_residual

    store_segment_state(state, values[:, None], keys, segment, final, maps, out is None, tl.float32 != OPERANDS, CFG)
