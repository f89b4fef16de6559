"""Split-K's reduction: add up the splits in a fixed order, and run the epilogue.

A program takes 256 features of one row, and all their splits in one round of loads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.epilogue import epilogue
from nibtile.fp4.common.operand import as_vector
from nibtile.fp4.tiers.triton.heuristics import MAX_SPLITS
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_BLOCK_N = 256


@triton.jit
def store_partial(
    acc: tl.tensor,
    partials: tl.tensor,
    batch: tl.tensor,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
) -> None:
    """In place of `epilogue`, for one of the splits along the grid's second axis."""
    partials += ((batch * m + offs_m) * tl.num_programs(1) + tl.program_id(1)) * n + offs_n
    tl.store(partials, acc, mask=(offs_m < m) & (offs_n < n))


@triton.jit(do_not_specialize=["splits", "m"])
def _split_k_reduce_kernel(
    partials: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    a_scale: "tl.tuple | None",
    weight_scale: "tl.tuple | None",
    bias: "tl.tuple | None",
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
    epilogue(acc, out, out_strides, a_scale, weight_scale, bias, batch, row, offs_n, m, n)


def batch_strides(batched: Tensor) -> tuple[int, ...]:
    """With one batch, its stride follows M for no purpose, and would only add compilations."""
    strides = batched.stride()
    return strides if batched.shape[0] > 1 else (0, *strides[1:])


class SplitK:
    """Where a GEMM's kernel puts its sums: `partials [L, M, splits, N]`, or without splits `out [L, M, N]`."""

    def __init__(
        self, out: Tensor, a_scale: Tensor | None, weight_scale: Tensor | None, bias: Tensor | None, splits: int
    ) -> None:
        batch, m, n = out.shape
        self.partials = out.new_empty((batch, m, splits, n), dtype=torch.float32) if splits > 1 else None
        # Those of `epilogue`, from `out` to `bias`.
        self.arguments = out, batch_strides(out), as_vector(a_scale), as_vector(weight_scale), as_vector(bias)

    def reduce(self) -> None:
        if self.partials is None:
            return
        batch, m, splits, n = self.partials.shape
        launch(
            _split_k_reduce_kernel,
            (batch * m * ceil_div(n, _BLOCK_N),),
            gpu_of(self.partials.device),
            *(self.partials, *self.arguments, splits, m, n),
            SPLIT_TILE=MAX_SPLITS,
            BLOCK_N=_BLOCK_N,
            num_warps=2,
        )
