"""FP4 to a dense matrix, in the tiles of `quantize_blocks`."""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.dequantize import e2m1_values, e8m0_bits
from nibtile.fp4.common.operand import Operand, as_vector, block_size, depth_alignment, load_tile, load_vector
from nibtile.fp4.tiers.triton.heuristics import elementwise_tiles
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import await_inputs, launch
from nibtile.runtime.kernels.minifloats import e4m3_values


@triton.jit(do_not_specialize=["row_count", "depth"])
def _dequantize_kernel(
    operand: tl.tuple,
    out: tl.tensor,
    global_scale: "tl.tuple | None",
    row_count: tl.tensor,
    depth: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    ALIGN: tl.constexpr,
    ROW_TILE: tl.constexpr,
    DEPTH_TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    BLOCK: tl.constexpr = block_size(FORMAT)
    depth = depth // ALIGN * ALIGN
    steps, row_tiles = tl.cdiv(depth, DEPTH_TILE), tl.cdiv(row_count, ROW_TILE)
    step, tile = tl.program_id(0) % steps, tl.program_id(0) // steps
    batch, rows = (tile // row_tiles).to(tl.int64), tile % row_tiles * ROW_TILE + tl.arange(0, ROW_TILE)
    words, scales = load_tile(operand, batch, rows, row_count, step, depth, FORMAT, LAYOUT, DEPTH_TILE, ALIGN)

    if FORMAT == "mxfp4":
        factors = e8m0_bits(scales).to(tl.float32, bitcast=True)
    else:
        factors = e4m3_values(scales, 0).to(tl.float32)
    values = tl.reshape(e2m1_values(words), (ROW_TILE, DEPTH_TILE // BLOCK, BLOCK))
    if out.dtype.element_ty == tl.float64:
        values = values.to(tl.float64)
    values = tl.reshape(values * factors[:, :, None], (ROW_TILE, DEPTH_TILE))

    rows, columns = rows.to(tl.int64)[:, None], step * DEPTH_TILE + tl.arange(0, DEPTH_TILE)[None, :]
    if global_scale is not None:
        values *= load_vector(global_scale, rows, row_count)
    tl.store(out + (batch * row_count + rows) * depth + columns, values, mask=(rows < row_count) & (columns < depth))


def dequantize_blocks(operand: Operand, out: Tensor) -> None:
    """Fill a dense `out [L, rows, K]`."""
    batch, rows, depth = out.shape
    row_tile, depth_tile = elementwise_tiles(depth)
    launch(
        _dequantize_kernel,
        (batch * ceil_div(rows, row_tile) * ceil_div(depth, depth_tile),),
        gpu_of(out.device),
        *(operand.arguments(), out, as_vector(operand.global_scale), rows, depth),
        FORMAT=operand.format,
        LAYOUT=operand.layout,
        ALIGN=depth_alignment(depth),
        ROW_TILE=row_tile,
        DEPTH_TILE=depth_tile,
    )
