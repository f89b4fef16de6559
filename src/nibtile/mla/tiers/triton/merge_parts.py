"""`mla.merge`. A program takes 2,048 values of a few rows, and goes through the parts in order."""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.launch import await_inputs, launch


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
    ROW_TILE: tl.constexpr,
    FEATURE_TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    row = tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)[:, None]
    features = tl.program_id(1).to(tl.int64) * FEATURE_TILE + tl.arange(0, FEATURE_TILE)[None, :]
    outs, lses = outs + row * strides[1] + features * strides[2], lses + row * lse_row_stride

    largest = tl.full((ROW_TILE, 1), -float("inf"), tl.float32)
    total, sums = tl.zeros((ROW_TILE, 1), tl.float32), tl.zeros((ROW_TILE, FEATURE_TILE), tl.float32)
    for part in range(parts):
        logs = tl.load(lses + tl.cast(part, tl.int64) * lse_part_stride, mask=row < rows, other=0.0)
        values = tl.load(outs + tl.cast(part, tl.int64) * strides[0], mask=(row < rows) & (features < WIDTH))
        empty = tl.abs(logs) == float("inf")
        logs = tl.where(empty, -float("inf"), logs)
        new_max = tl.maximum(largest, logs)
        shift = tl.where(new_max == -float("inf"), 0.0, new_max)
        weights, shrink = tl.exp(logs - shift), tl.exp(largest - shift)
        sums = sums * shrink + tl.where(empty, 0.0, values.to(tl.float32)) * weights
        largest, total = new_max, total * shrink + weights

    merged = sums / tl.where(total == 0, 1.0, total)
    tl.store(out + row * WIDTH + features, merged, mask=(row < rows) & (features < WIDTH))
    tl.store(lse + row, largest + tl.log(total), mask=(row < rows) & (tl.program_id(1) == 0))


def merge(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    parts, rows, width = outs.shape
    feature_tile = tile_for(width, 16, 2048)
    launch(
        _merge_parts_kernel,
        (ceil_div(rows, 2048 // feature_tile), max(ceil_div(width, feature_tile), 1)),
        gpu_of(out.device),
        *(outs, lses, out, lse, outs.stride(), *lses.stride(), parts, rows),
        WIDTH=width,
        ROW_TILE=2048 // feature_tile,
        FEATURE_TILE=feature_tile,
        num_warps=4,
    )
