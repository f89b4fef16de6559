"""Quantise a matrix to codes and scales.

A tile is up to 4,096 values: four 16-byte loads a thread, and whole 128-byte lines of codes.
"""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.operand import as_vector, block_size, depth_alignment, load_vector
from nibtile.fp4.common.rounding import quantize_tile
from nibtile.fp4.tiers.triton.heuristics import elementwise_tiles
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import await_inputs, launch


@triton.jit(do_not_specialize=["row_count", "depth"])
def _quantize_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    global_scale: "tl.tuple | None",
    x_strides: tl.tuple,
    row_count: tl.tensor,
    depth: tl.tensor,
    FORMAT: tl.constexpr,
    RULE: tl.constexpr,
    ALIGN: tl.constexpr,
    ROW_TILE: tl.constexpr,
    DEPTH_TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    depth = depth // ALIGN * ALIGN
    steps = tl.cdiv(depth, DEPTH_TILE)
    step = tl.program_id(0) % steps
    rows = (tl.program_id(0) // steps).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)[:, None]
    columns = step * DEPTH_TILE + tl.arange(0, DEPTH_TILE)[None, :]
    inside = (rows < row_count) & (columns < depth)

    tile = tl.load(x + rows * x_strides[0] + columns.to(tl.int64) * x_strides[1], mask=inside, other=0.0)
    row_scales = None
    if global_scale is not None:
        row_scales = load_vector(global_scale, rows, row_count)
    codes, scale_bytes, _ = quantize_tile(tile, row_scales, FORMAT, RULE)

    low, high = tl.split(tl.reshape(codes, (ROW_TILE, DEPTH_TILE // 2, 2)))
    _store_bytes(out, low | (high << 4), rows, row_count, step, depth // 2)
    _store_bytes(scales, scale_bytes, rows, row_count, step, depth // block_size(FORMAT))


@triton.jit
def _store_bytes(
    out: tl.tensor, tile: tl.tensor, rows: tl.tensor, row_count: tl.tensor, step: tl.tensor, width: tl.tensor
) -> None:
    columns = step * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    tl.store(out + rows * width + columns, tile.to(tl.uint8), mask=(rows < row_count) & (columns < width))


def quantize_blocks(
    x: Tensor, format: str, rule: str, global_scale: Tensor | None, out: Tensor, scales: Tensor
) -> None:
    """Write codes to `out` and scale bytes to `scales`. Both are dense."""
    rows, depth = x.shape
    row_tile, depth_tile = elementwise_tiles(depth)
    launch(
        _quantize_kernel,
        (ceil_div(rows, row_tile) * ceil_div(depth, depth_tile),),
        gpu_of(x.device),
        *(x, out, scales, as_vector(global_scale), x.stride(), rows, depth),
        FORMAT=format,
        RULE=rule,
        ALIGN=depth_alignment(depth),
        ROW_TILE=row_tile,
        DEPTH_TILE=depth_tile,
        enable_fp_fusion=False,
    )
