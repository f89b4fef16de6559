"""Quantise a matrix to codes and scales.

A tile is up to 4,096 values: four 16-byte loads a thread, and whole 128-byte lines of codes.
"""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.operand import as_vector, block_size, k_alignment, load_vector
from nibtile.fp4.common.rounding import quantize_tile
from nibtile.fp4.tiers.triton.heuristics import elementwise_tiles
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import at, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit(do_not_specialize=["m", "k"])
def _quantize_kernel(
    x: tl.tuple,
    out: tl.tensor,
    scales: tl.tensor,
    global_scale: "tl.tuple | None",
    m: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    RULE: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    k = k // ALIGN * ALIGN
    steps = tl.cdiv(k, BLOCK_K)
    step = tl.program_id(0) % steps
    rows = (tl.program_id(0) // steps).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    inside = (rows < m) & (columns < k)

    tile = tl.load(at(x, (rows, columns)), mask=inside, other=0.0)
    row_scales = None
    if global_scale is not None:
        row_scales = load_vector(global_scale, rows, m)
    codes, scale_bytes, _ = quantize_tile(tile, row_scales, FORMAT, RULE)

    low, high = tl.split(tl.reshape(codes, (BLOCK_M, BLOCK_K // 2, 2)))
    _store_bytes(out, low | (high << 4), rows, m, step, k // 2)
    _store_bytes(scales, scale_bytes, rows, m, step, k // block_size(FORMAT))


@triton.jit
def _store_bytes(
    out: tl.tensor, tile: tl.tensor, rows: tl.tensor, m: tl.tensor, step: tl.tensor, width: tl.tensor
) -> None:
    columns = step * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    tl.store(out + rows * width + columns, tile.to(tl.uint8), mask=(rows < m) & (columns < width))


def quantize_blocks(
    x: Tensor, format: str, rule: str, global_scale: Tensor | None, out: Tensor, scales: Tensor
) -> None:
    """Write codes to `out` and scale bytes to `scales`. Both are dense."""
    rows, k = x.shape
    block_m, block_k = elementwise_tiles(k)
    launch(
        _quantize_kernel,
        (ceil_div(rows, block_m) * ceil_div(k, block_k),),
        *(strided(x), out, scales, as_vector(global_scale), rows, k),
        FORMAT=format,
        RULE=rule,
        ALIGN=k_alignment(k),
        BLOCK_M=block_m,
        BLOCK_K=block_k,
        enable_fp_fusion=False,
    )
