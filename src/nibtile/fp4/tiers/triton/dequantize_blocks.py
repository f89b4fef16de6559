"""FP4 to a dense matrix, in the tiles of `quantize_blocks`."""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.dequantize import e2m1_values, e8m0_bits
from nibtile.fp4.common.operand import as_operand, as_vector, block_size, load_tile, load_vector
from nibtile.fp4.params import FP4Operand
from nibtile.fp4.tiers.triton.heuristics import elementwise_tiles
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.minifloats import e4m3_values
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit(do_not_specialize=["m", "k"])
def _dequantize_kernel(
    operand: tl.tuple,
    out: tl.tensor,
    global_scale: "tl.tuple | None",
    m: tl.tensor,
    k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    BLOCK: tl.constexpr = block_size(operand.format)
    k = k // operand.align * operand.align
    steps, m_tiles = tl.cdiv(k, BLOCK_K), tl.cdiv(m, BLOCK_M)
    step, tile = tl.program_id(0) % steps, tl.program_id(0) // steps
    batch, rows = (tile // m_tiles).to(tl.int64), tile % m_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    words, scales = load_tile(operand, batch, rows, m, step, k, BLOCK_K)

    if operand.format == "mxfp4":
        factors = e8m0_bits(scales).to(tl.float32, bitcast=True)
    else:
        factors = e4m3_values(scales, 0).to(tl.float32)
    values = tl.reshape(e2m1_values(words), (BLOCK_M, BLOCK_K // BLOCK, BLOCK))
    if out.dtype.element_ty == tl.float64:
        values = values.to(tl.float64)
    values = tl.reshape(values * factors[:, :, None], (BLOCK_M, BLOCK_K))

    rows, columns = rows.to(tl.int64)[:, None], step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    if global_scale is not None:
        values *= load_vector(global_scale, rows, m)
    tl.store(out + (batch * m + rows) * k + columns, values, mask=(rows < m) & (columns < k))


def dequantize_blocks(operand: FP4Operand, out: Tensor) -> None:
    """Fill a dense `out [L, rows, K]`."""
    batch, rows, k = out.shape
    block_m, block_k = elementwise_tiles(k)
    launch(
        _dequantize_kernel,
        (batch * ceil_div(rows, block_m) * ceil_div(k, block_k),),
        *(as_operand(operand, k), out, as_vector(operand.global_scale), rows, k),
        BLOCK_M=block_m,
        BLOCK_K=block_k,
    )
