"""Split-K's reduction: add up the splits in a fixed order, and run the epilogue.

A program takes 256 features of one row, and all their splits in one round of loads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.epilogue import Epilogue, epilogue
from nibtile.fp4.common.operand import as_vector
from nibtile.fp4.tiers.triton.heuristics import MAX_SPLITS
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import Strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_BLOCK_N = 256


@triton.jit
def store_tile(
    acc: tl.tensor, partials: "tl.tensor | None", args: tl.tuple, tile: tl.tuple, TRANSPOSED: tl.constexpr
) -> None:
    """Through the epilogue, or as one of the splits along the grid's second axis."""
    batch, rows, columns, m, n = tile
    offs_m, offs_n = (rows[None, :], columns[:, None]) if TRANSPOSED else (rows[:, None], columns[None, :])
    if partials is None:
        epilogue(acc, args, batch, offs_m, offs_n, m, n)
    else:
        partials += ((batch * m + offs_m) * tl.num_programs(1) + tl.program_id(1)) * n + offs_n
        tl.store(partials, acc, mask=(offs_m < m) & (offs_n < n))


@triton.jit(do_not_specialize=["splits", "m"])
def _split_k_reduce_kernel(
    partials: tl.tensor,
    args: tl.tuple,
    splits: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    SPLIT_TILE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    n_tiles = tl.cdiv(n, BLOCK_N)
    row = (tl.program_id(0) // n_tiles).to(tl.int64)
    offs_n = tl.program_id(0) % n_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.arange(0, SPLIT_TILE)[:, None]
    partials += (row * splits + split) * n + offs_n[None, :]
    acc = tl.sum(tl.load(partials, mask=(split < splits) & (offs_n < n)[None, :], other=0.0), 0)
    batch, row = row // m, row % m
    epilogue(acc, args, batch, row, offs_n, m, n)


def batched(matrices: Tensor) -> Strided:
    """With one matrix, its stride follows M for no purpose, and would only add compilations."""
    return Strided(matrices, matrices.stride() if len(matrices) > 1 else (0, *matrices.stride()[1:]))


class SplitK:
    """Where a GEMM's kernel puts its sums: `partials [L, M, splits, N]`, or without splits `out [L, M, N]`."""

    def __init__(
        self, out: Tensor, a_scale: Tensor | None, weight_scale: Tensor | None, bias: Tensor | None, splits: int
    ) -> None:
        batch, m, n = out.shape
        self.partials = out.new_empty((batch, m, splits, n), dtype=torch.float32) if splits > 1 else None
        self.epilogue = Epilogue(batched(out), as_vector(a_scale), as_vector(weight_scale), as_vector(bias))

    def reduce(self) -> None:
        if self.partials is None:
            return
        batch, m, splits, n = self.partials.shape
        launch(
            _split_k_reduce_kernel,
            (batch * m * ceil_div(n, _BLOCK_N),),
            *(self.partials, self.epilogue, splits, m, n),
            SPLIT_TILE=MAX_SPLITS,
            BLOCK_N=_BLOCK_N,
            num_warps=2,
        )
