"""a @ b.T for two FP4 operands of one format, on the block-scaled units of Blackwell and gfx950.

Codes and scales go to `tl.dot_scaled` as they are, from any layout but fragments. With few rows the weight is the first
operand, so that the rows take the instruction's short side. `tuning.scaled_config` has the sizes. This kernel has been
compiled for those GPUs, and has run only where Triton emulates `dot_scaled`.
"""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.epilogue import finish
from nibtile.fp4.common.operand import Operand, depth_alignment, load_tile_as_bytes
from nibtile.fp4.tiers.triton.gemm import tile_origin
from nibtile.fp4.tiers.triton.heuristics import ProductConfig
from nibtile.fp4.tiers.triton.split_k import Ending, keep
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import await_inputs, launch


@triton.jit
def _by_die(DIES: tl.constexpr) -> tl.tensor:
    """Programs are dealt to the dies in turn, and each die has its own L2. This gives each a run of neighbours."""
    die, programs = tl.program_id(0) % DIES, tl.num_programs(0)
    return die * (programs // DIES) + tl.minimum(die, programs % DIES) + tl.program_id(0) // DIES


@triton.jit(do_not_specialize=["row_count", "depth"])
def _scaled_product_kernel(
    left: tl.tuple,
    weight: tl.tuple,
    parts: "tl.tensor | None",
    out: tl.tensor,
    out_strides: tl.tuple,
    left_scale: "tl.tuple | None",
    weight_scale: "tl.tuple | None",
    bias: "tl.tuple | None",
    row_count: tl.tensor,
    feature_count: tl.tensor,
    depth: tl.tensor,
    FORMAT: tl.constexpr,
    LEFT_LAYOUT: tl.constexpr,
    LAYOUT: tl.constexpr,
    ALIGN: tl.constexpr,
    ROW_TILE: tl.constexpr,
    FEATURE_TILE: tl.constexpr,
    DEPTH_TILE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DIES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    depth = depth // ALIGN * ALIGN
    batch, first_row, first_feature = tile_origin(_by_die(DIES), row_count, feature_count, ROW_TILE, FEATURE_TILE)
    rows, features = first_row + tl.arange(0, ROW_TILE), first_feature + tl.arange(0, FEATURE_TILE)
    steps, split, splits = tl.cdiv(depth, DEPTH_TILE), tl.program_id(1), tl.num_programs(1)

    sums = tl.zeros((FEATURE_TILE, ROW_TILE) if TRANSPOSED else (ROW_TILE, FEATURE_TILE), tl.float32)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        a, a_scales = load_tile_as_bytes(
            left, batch, rows, row_count, step, depth, FORMAT, LEFT_LAYOUT, DEPTH_TILE, ALIGN
        )
        b, b_scales = load_tile_as_bytes(
            weight, batch, features, feature_count, step, depth, FORMAT, LAYOUT, DEPTH_TILE, ALIGN
        )
        if FORMAT == "nvfp4":
            a_scales, b_scales = a_scales.to(tl.float8e4nv, bitcast=True), b_scales.to(tl.float8e4nv, bitcast=True)
        if TRANSPOSED:
            sums = tl.dot_scaled(b, b_scales, "e2m1", tl.trans(a), a_scales, "e2m1", sums)
        else:
            sums = tl.dot_scaled(a, a_scales, "e2m1", tl.trans(b), b_scales, "e2m1", sums)

    if TRANSPOSED:
        rows, features = rows[None, :], features[:, None]
    else:
        rows, features = rows[:, None], features[None, :]
    if parts is None:
        finish(sums, out, out_strides, left_scale, weight_scale, bias, batch, rows, features, row_count, feature_count)
    else:
        keep(sums, parts, batch, rows, features, row_count, feature_count)


def scaled_product(left: Operand, weight: Operand, bias: Tensor | None, out: Tensor, config: ProductConfig) -> None:
    """Fill `out [L, M, N]`."""
    gpu, (batch, rows, features), depth = gpu_of(out.device), out.shape, 2 * left.codes.shape[2]
    ending = Ending(out, left.global_scale, weight.global_scale, bias, config.splits)
    # 16 x 16 instructions and four waves a unit suit AMD's small tiles.
    options = {"matrix_instr_nonkdim": 16, "waves_per_eu": 4 if config.warps == 2 else 0} if gpu.is_amd else {}
    launch(
        _scaled_product_kernel,
        (batch * ceil_div(rows, config.row_tile) * ceil_div(features, config.feature_tile), config.splits),
        gpu,
        *(left.arguments(), weight.arguments(), ending.parts, *ending.arguments, rows, features, depth),
        FORMAT=weight.format,
        LEFT_LAYOUT=left.layout,
        LAYOUT=weight.layout,
        ALIGN=depth_alignment(depth),
        ROW_TILE=config.row_tile,
        FEATURE_TILE=config.feature_tile,
        DEPTH_TILE=config.depth_tile,
        TRANSPOSED=config.transposed,
        DIES=config.dies,
        num_warps=config.warps,
        num_stages=config.stages,
        **options,
    )
    ending.sum_splits()
