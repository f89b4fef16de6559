"""The running sum of the gate within each chunk.

A program takes one chunk of up to 32 heads: heads are the contiguous axis, and 32 floats fill a cache line.
"""

import triton
import triton.language as tl

from nibtile.gdn.common.chunks import chunk_slots, locate_chunk
from nibtile.gdn.params import CumsumParams
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit(do_not_specialize=["sequences", "tokens", "batch_stride"])
def _cumsum_kernel(
    g: tl.tensor,
    out: tl.tensor,
    cu_seqlens: "tl.tensor | None",
    sequences: tl.tensor,
    tokens: tl.tensor,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    REVERSE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    head_tiles = tl.cdiv(HEADS, HEAD_TILE)
    batch, first, owned, live = locate_chunk(cu_seqlens, sequences, tokens, tl.program_id(0) // head_tiles, CHUNK)
    rows = tl.arange(0, CHUNK)[:, None]
    heads = (tl.program_id(0) % head_tiles * HEAD_TILE + tl.arange(0, HEAD_TILE)[None, :]).to(tl.int64)

    g += batch * batch_stride + (first + rows) * token_stride + heads * head_stride
    gate = tl.load(g, mask=(rows < live) & (heads < HEADS), other=0.0).to(tl.float32)
    sums = tl.cumsum(gate, 0, reverse=REVERSE) * scale
    tl.store(out + (batch * tokens + first + rows) * HEADS + heads, sums, mask=(rows < owned) & (heads < HEADS))


def cumsum(params: CumsumParams) -> None:
    g, cu_seqlens, chunk_size, reverse, scale, out = params
    heads = g.shape[2]
    head_tile = tile_for(heads, 1, min(32, 4096 // chunk_size))
    slots, varlen = chunk_slots(out, cu_seqlens, chunk_size)
    launch(
        _cumsum_kernel,
        (slots * ceil_div(heads, head_tile),),
        *(g, out, *varlen, *g.stride(), scale),
        HEADS=heads,
        HEAD_TILE=head_tile,
        CHUNK=chunk_size,
        REVERSE=reverse,
        num_warps=2,
    )
