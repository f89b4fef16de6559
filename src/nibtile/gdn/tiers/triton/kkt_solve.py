"""A chunk's A = tril(beta * decay * K K^T, -1) and, if asked, (I + A)^-1, without A leaving the SM.

One program takes one chunk of one value head, so A is a single tile of at most 64 x 64: one warpgroup's accumulator.
Heads are the fastest axis of the grid, so that neighbouring programs read neighbouring memory and share a key head's
rows in L2. A 16-bit result is merged from fp16 operands, which have three more bits than bf16 at the same speed.
"""

import torch
import triton
import triton.language as tl

from nibtile.gdn.common.chunks import chunk_slots, locate_chunk
from nibtile.gdn.common.gates import LOG2_E
from nibtile.gdn.common.heuristics import dot_precision
from nibtile.gdn.common.inverse import invert_by_merges, invert_by_substitution, is_trusted, positions, store_block
from nibtile.gdn.params import KktParams
from nibtile.gdn.tiers.triton.heuristics import chunk_config
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.arguments import at, by_token
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.minifloats import fp16_as_bf16
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit
def _lower_block(
    keys: tl.tensor,
    gates: "tl.tensor | None",
    betas: "tl.tensor | None",
    feature_stride: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    ROUND_SUMS: tl.constexpr,
) -> tl.tensor:
    """A in float32, from one pointer a row into each input. ROUND_SUMS avoids tensor cores, which truncate."""
    CHUNK: tl.constexpr = keys.shape[0]
    rows = tl.arange(0, CHUNK)
    if gates is not None:
        # Triton repeats a load of few values in every layout that uses them, here 18 times a thread. As two equal
        # columns the gates are read once and handed round in shared memory.
        gate = tl.load(tl.broadcast_to(gates[:, None], (CHUNK, 2)))
    if betas is not None:
        beta = tl.load(betas).to(tl.float32)

    lower = tl.zeros((CHUNK, CHUNK), tl.float32)
    for start in range(0, WIDTH, BLOCK_K):
        features = start + tl.arange(0, BLOCK_K)[None, :]
        mask = (rows < live)[:, None] & (features < WIDTH)
        tile = tl.load(keys[:, None] + features.to(tl.int64) * feature_stride, mask=mask, other=0.0)
        if ROUND_SUMS:
            lower = tl.dot(tile.to(tl.float32), tl.trans(tile.to(tl.float32)), lower, input_precision="ieee")
        else:
            lower = tl.dot(tile, tl.trans(tile), lower, input_precision=PRECISION)

    if gates is not None:
        gate = tl.max(gate.to(tl.float32), 1)
        # Subtracting before scaling keeps the difference exact when the gates themselves are large.
        decay = tl.clamp(gate[:, None] - gate[None, :], -50.0, 50.0, propagate_nan=tl.PropagateNan.ALL)
        lower *= tl.exp2(decay * LOG2_E)
    if betas is not None:
        lower *= beta[:, None]
    rows, varying, fixed = positions(CHUNK)
    return tl.where(tl.where(rows < live, rows, 0) - varying > fixed, lower, 0.0)


@triton.jit(do_not_specialize=["sequences", "tokens", "g_batch_stride", "beta_batch_stride"])
def _kkt_kernel(
    k: tl.tuple,
    g: "tl.tensor | None",
    beta: "tl.tensor | None",
    out: tl.tensor,
    cu_seqlens: "tl.tensor | None",
    sequences: tl.tensor,
    tokens: tl.tensor,
    g_batch_stride: tl.tensor,
    g_strides: tl.tuple,
    beta_batch_stride: tl.tensor,
    beta_strides: tl.tuple,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SOLVE: tl.constexpr,
    PRECISION: tl.constexpr,
    CAPABILITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    head = (tl.program_id(0) % HEADS).to(tl.int64)
    batch, first, owned, live = locate_chunk(cu_seqlens, sequences, tokens, tl.program_id(0) // HEADS, CHUNK)
    out += ((batch * tokens + first) * HEADS + head) * CHUNK
    if live <= 0:
        store_block(out, tl.zeros((CHUNK, CHUNK), tl.float32), owned, HEADS)
        return

    token = first + tl.arange(0, CHUNK)
    keys = at(k, (batch, token, head // GROUP))
    # The gates need no mask this way. Short of predicates, ptxas would load them only once the keys had come.
    token = first + tl.minimum(tl.arange(0, CHUNK), live - 1)
    if g is not None:
        g += batch * g_batch_stride + head * g_strides[1] + token * g_strides[0]
    if beta is not None:
        beta += batch * beta_batch_stride + head * beta_strides[1] + token * beta_strides[0]

    lower = _lower_block(keys, g, beta, k.strides[3], live, WIDTH, BLOCK_K, PRECISION, False)
    if SOLVE:
        OPERANDS: tl.constexpr = tl.float32 if out.dtype.element_ty == tl.float32 else tl.float16
        inverse = invert_by_merges(lower, OPERANDS, PRECISION)
        IN_BF16: tl.constexpr = out.dtype.element_ty == tl.bfloat16
        store_block(out, fp16_as_bf16(inverse, CAPABILITY) if IN_BF16 else inverse, owned, HEADS)
        if not is_trusted(inverse):
            # Forming A again spares the common path the registers to keep it.
            # A large inverse magnifies a bias in A a hundredfold, which a float32 result would show.
            EXACT: tl.constexpr = out.dtype.element_ty == tl.float32
            lower = _lower_block(keys, g, beta, k.strides[3], live, WIDTH, 16 if EXACT else BLOCK_K, PRECISION, EXACT)
            store_block(out, invert_by_substitution(lower, GATHER=True), owned, HEADS)
    else:
        store_block(out, lower, owned, HEADS)


def kkt(params: KktParams) -> None:
    k, g, beta, cu_seqlens, solve, out = params
    if out.numel() == 0:
        return
    gpu, (heads, chunk_size) = gpu_of(k.device), out.shape[2:]
    float32_inverse = solve and out.dtype == torch.float32
    config = chunk_config(gpu, chunk_size, k.shape[3], k.element_size(), float32_inverse)
    slots, varlen = chunk_slots(out, cu_seqlens, chunk_size)
    g_strides, beta_strides = ((0, 0, 0) if gate is None else by_token(gate).strides for gate in (g, beta))
    launch(
        _kkt_kernel,
        (slots * heads,),
        *(by_token(k), g, beta, out, *varlen, g_strides[0], g_strides[1:], beta_strides[0], beta_strides[1:]),
        HEADS=heads,
        GROUP=heads // k.shape[2],
        WIDTH=k.shape[3],
        CHUNK=chunk_size,
        BLOCK_K=config.block_k,
        SOLVE=solve,
        PRECISION=dot_precision(gpu, float32_inverse),
        num_warps=config.warps,
        num_stages=1,
        maxnreg=config.max_registers,
        # A float32 dot splits its operands by a subtraction. Fused with A's last product, that would see bits of A
        # that `solve_tril` never gets.
        enable_fp_fusion=not float32_inverse,
    )
