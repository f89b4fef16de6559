"""(I + A)^-1 for a chunk of an A that is in memory. Tiles and arithmetic are those of `kkt_solve`."""

import torch
import triton
import triton.language as tl

from nibtile.gdn.common.chunks import chunk_slots, locate_chunk
from nibtile.gdn.common.heuristics import dot_precision
from nibtile.gdn.common.inverse import invert_by_merges, invert_by_substitution, is_trusted, store_block
from nibtile.gdn.params import SolveTrilParams
from nibtile.gdn.tiers.triton.heuristics import chunk_config
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.arguments import at, moved, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit
def _load_lower(a: tl.tuple, live: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    # Whole rows load as vectors; what lies on and above the diagonal is dropped afterwards.
    block = tl.load(at(a, (0, rows, 0, columns)), mask=rows < live, other=0.0)
    return tl.where(rows > columns, block.to(tl.float32), 0.0)


@triton.jit(do_not_specialize=["sequences", "tokens"])
def _solve_tril_kernel(
    a: tl.tuple,
    out: tl.tensor,
    cu_seqlens: "tl.tensor | None",
    sequences: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    head = (tl.program_id(0) % HEADS).to(tl.int64)
    batch, first, owned, live = locate_chunk(cu_seqlens, sequences, tokens, tl.program_id(0) // HEADS, CHUNK)
    out += ((batch * tokens + first) * HEADS + head) * CHUNK
    if live <= 0:
        store_block(out, tl.zeros((CHUNK, CHUNK), tl.float32), owned, HEADS)
        return

    a = moved(a, (batch, first, head))
    lower = _load_lower(a, live, CHUNK)
    OPERANDS: tl.constexpr = tl.float32 if out.dtype.element_ty == tl.float32 else tl.float16
    inverse = invert_by_merges(lower, OPERANDS, PRECISION)
    store_block(out, inverse, owned, HEADS)
    if not is_trusted(inverse):
        store_block(out, invert_by_substitution(_load_lower(a, live, CHUNK), GATHER=True), owned, HEADS)


def solve_tril(params: SolveTrilParams) -> None:
    A, cu_seqlens, out = params
    gpu, (heads, chunk_size) = gpu_of(A.device), out.shape[2:]
    config = chunk_config(gpu, chunk_size, key_width=0, key_bytes=2, float32_inverse=out.dtype == torch.float32)
    slots, varlen = chunk_slots(out, cu_seqlens, chunk_size)
    launch(
        _solve_tril_kernel,
        (slots * heads,),
        *(strided(A), out, *varlen),
        HEADS=heads,
        CHUNK=chunk_size,
        PRECISION=dot_precision(gpu, out.dtype == torch.float32),
        num_warps=config.warps,
        maxnreg=config.max_registers,
    )
