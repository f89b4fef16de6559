"""a @ b.T for two FP4 operands of one format, on the block-scaled units of Blackwell and gfx950.

Codes and scales go to `tl.dot_scaled` as they are, from any layout but fragments. With few rows the weight is the first
operand, so that the rows take the instruction's short side. `heuristics.scaled_config` has the sizes. This kernel has
been compiled for those GPUs, and has run only where Triton emulates `dot_scaled`.
"""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.operand import as_operand, load_tile_as_bytes
from nibtile.fp4.params import FP4Operand
from nibtile.fp4.tiers.triton.gemm import tile_origin
from nibtile.fp4.tiers.triton.heuristics import GemmConfig
from nibtile.fp4.tiers.triton.split_k import SplitK, store_tile
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit
def _by_die(DIES: tl.constexpr) -> tl.tensor:
    """Programs are dealt to the dies in turn, and each die has its own L2. This gives each a run of neighbours."""
    die, programs = tl.program_id(0) % DIES, tl.num_programs(0)
    return die * (programs // DIES) + tl.minimum(die, programs % DIES) + tl.program_id(0) // DIES


@triton.jit(do_not_specialize=["m", "k"])
def _scaled_gemm_kernel(
    a: tl.tuple,
    weight: tl.tuple,
    partials: "tl.tensor | None",
    args: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DIES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    k = k // weight.align * weight.align
    batch, m_start, n_start = tile_origin(_by_die(DIES), m, n, BLOCK_M, BLOCK_N)
    offs_m, offs_n = m_start + tl.arange(0, BLOCK_M), n_start + tl.arange(0, BLOCK_N)
    steps, split, splits = tl.cdiv(k, BLOCK_K), tl.program_id(1), tl.num_programs(1)

    acc = tl.zeros((BLOCK_N, BLOCK_M) if TRANSPOSED else (BLOCK_M, BLOCK_N), tl.float32)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        a_tile, a_scales = load_tile_as_bytes(a, batch, offs_m, m, step, k, BLOCK_K)
        b_tile, b_scales = load_tile_as_bytes(weight, batch, offs_n, n, step, k, BLOCK_K)
        if weight.format == "nvfp4":
            a_scales, b_scales = a_scales.to(tl.float8e4nv, bitcast=True), b_scales.to(tl.float8e4nv, bitcast=True)
        if TRANSPOSED:
            acc = tl.dot_scaled(b_tile, b_scales, "e2m1", tl.trans(a_tile), a_scales, "e2m1", acc)
        else:
            acc = tl.dot_scaled(a_tile, a_scales, "e2m1", tl.trans(b_tile), b_scales, "e2m1", acc)

    store_tile(acc, partials, args, (batch, offs_m, offs_n, m, n), TRANSPOSED)


def scaled_gemm(a: FP4Operand, weight: FP4Operand, bias: Tensor | None, out: Tensor, config: GemmConfig) -> None:
    """Fill `out [L, M, N]`."""
    gpu, (batch, m, n), k = gpu_of(out.device), out.shape, 2 * a.codes.shape[2]
    split_k = SplitK(out, a.global_scale, weight.global_scale, bias, config.splits)
    # 16 x 16 instructions and four waves a unit suit AMD's small tiles.
    options = {"matrix_instr_nonkdim": 16, "waves_per_eu": 4 if config.warps == 2 else 0} if gpu.is_amd else {}
    launch(
        _scaled_gemm_kernel,
        (batch * ceil_div(m, config.block_m) * ceil_div(n, config.block_n), config.splits),
        *(as_operand(a, k), as_operand(weight, k), split_k.partials, split_k.epilogue, m, n, k),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        TRANSPOSED=config.transposed,
        DIES=config.dies,
        num_warps=config.warps,
        num_stages=config.stages,
        **options,
    )
    split_k.reduce()
