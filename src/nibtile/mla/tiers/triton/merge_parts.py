"""`mla.merge`. A program takes 2,048 values of a few rows, and goes through the parts in order."""

import triton
import triton.language as tl

from nibtile.mla.params import MergeParams
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit(do_not_specialize=["parts", "rows", "lse_part_stride"])
def _merge_parts_kernel(
    outs: tl.tensor,
    lses: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    strides: tl.tuple,
    lse_part_stride: tl.tensor,
    lse_row_stride: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    FEATURE_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    features = tl.program_id(1).to(tl.int64) * FEATURE_TILE + tl.arange(0, FEATURE_TILE)[None, :]
    outs, lses = outs + row * strides[1] + features * strides[2], lses + row * lse_row_stride

    row_max = tl.full((BLOCK_M, 1), -float("inf"), tl.float32)
    row_sum, acc = tl.zeros((BLOCK_M, 1), tl.float32), tl.zeros((BLOCK_M, FEATURE_TILE), tl.float32)
    for part in range(parts):
        logs = tl.load(lses + tl.cast(part, tl.int64) * lse_part_stride, mask=row < rows, other=0.0)
        values = tl.load(outs + tl.cast(part, tl.int64) * strides[0], mask=(row < rows) & (features < WIDTH))
        empty = tl.abs(logs) == float("inf")
        logs = tl.where(empty, -float("inf"), logs)
        new_max = tl.maximum(row_max, logs)
        shift = tl.where(new_max == -float("inf"), 0.0, new_max)
        weights, rescale = tl.exp(logs - shift), tl.exp(row_max - shift)
        acc = acc * rescale + tl.where(empty, 0.0, values.to(tl.float32)) * weights
        row_max, row_sum = new_max, row_sum * rescale + weights

    merged = acc / tl.where(row_sum == 0, 1.0, row_sum)
    tl.store(out + row * WIDTH + features, merged, mask=(row < rows) & (features < WIDTH))
    tl.store(lse + row, row_max + tl.log(row_sum), mask=(row < rows) & (tl.program_id(1) == 0))


def merge(params: MergeParams) -> None:
    outs, lses, out, lse = params
    parts, rows, width = outs.shape
    feature_tile = tile_for(width, 16, 2048)
    launch(
        _merge_parts_kernel,
        (ceil_div(rows, 2048 // feature_tile), max(ceil_div(width, feature_tile), 1)),
        *(outs, lses, out, lse, outs.stride(), *lses.stride(), parts, rows),
        WIDTH=width,
        BLOCK_M=2048 // feature_tile,
        FEATURE_TILE=feature_tile,
        num_warps=4,
    )
