"""A GEMM's A operand as dense 16-bit rows: copied, or rounded to FP4 values, or dequantised from FP4.

A thread has only one or two 16-byte loads, because the GEMM waits for this kernel.
Three options serve the hopper tier:

- With two terms, each fp16 row becomes two bf16 rows that add up to it exactly.
- Reordered, every 128 columns go in the order in which wgmma meets a weight that is not packed, and the last are
  padded with zeros. There a thread holds four words of one row, and dequantises nibbles i and i + 4 together: so column
  `32 * lane + 8 * word + 4 * half + i` moves to `32 * word + 8 * i + 2 * lane + half`.
- In tiles for `one_wave_gemm`, each tile of rows goes step by step, as shared memory holds it: in runs of 64 columns,
  with the 128-byte swizzle. Meanwhile that GEMM's weight is drawn into L2.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.dequantize import dequantize, residual_scale, take_term
from nibtile.fp4.common.mxfp4_ptx import round_to_mxfp4
from nibtile.fp4.common.operand import as_operand, as_vector, k_alignment, load_tile, load_vector
from nibtile.fp4.common.rounding import quantize_tile
from nibtile.fp4.formats import RULES
from nibtile.fp4.params import FP4Operand
from nibtile.runtime.integers import ceil_div, round_up, row_passes
from nibtile.runtime.kernels.arguments import at, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait, prefetch, prefetch_share

_BLOCK_K = 256
_COPY_ELEMENTS = 96 * 2**20  # at a time. With the partial sums, the workspace stays under 256 MiB.


@triton.jit
def _in_tiles(
    batch: tl.tensor, row: tl.tensor, columns: tl.tensor, m: tl.tensor, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    row, columns = row.to(tl.uint32), columns.to(tl.uint32)
    run = (batch.to(tl.uint32) * ((m + TILE - 1).to(tl.uint32) // TILE) + row // TILE) * (k >> 6) + columns // 64
    offsets = (run * TILE + row % TILE) * 64 + (columns % 64 ^ row % 8 * 8)
    return tl.max_contiguous(tl.multiple_of(offsets, (1, 8)), (1, 8))


@triton.jit(do_not_specialize=["m", "k", "code_bytes", "scale_bytes"])
def _dense_rows_kernel(
    a: tl.tuple,
    a_scale: "tl.tuple | None",
    out: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    codes: "tl.tensor | None",
    scales: "tl.tensor | None",
    code_bytes: tl.tensor,
    scale_bytes: tl.tensor,
    TILE: tl.constexpr,
    FORMAT: tl.constexpr,
    IS_DENSE: tl.constexpr,
    RULE: tl.constexpr,
    TERMS: tl.constexpr,
    REORDERS: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CAPABILITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    k = k // ALIGN * ALIGN
    steps, m_tiles = tl.cdiv(k, BLOCK_K), tl.cdiv(m, BLOCK_M)
    step, tile = tl.program_id(0) % steps, tl.program_id(0) // steps
    batch, rows = (tile // m_tiles).to(tl.int64), tile % m_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    row, columns = rows.to(tl.int64)[:, None], step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    if IS_DENSE and PDL:
        prefetch(
            at(a, (tl.minimum(row, m - 1), tl.minimum(step * BLOCK_K + 8 * tl.arange(0, BLOCK_K // 8), k - 1)[None, :]))
        )
    if TILE is not None:
        prefetch_share(codes, code_bytes)
        prefetch_share(scales, scale_bytes)
    pdl_wait(PDL)

    if IS_DENSE:
        inside = (row < m) & (columns < k)
        x = tl.load(at(a, (row, columns)), mask=inside, other=0.0)
        if RULE is not None and FORMAT == "mxfp4" and x.dtype == tl.bfloat16 and CAPABILITY >= 90:
            x = round_to_mxfp4(x)
        elif RULE is not None:
            row_scales = None
            if a_scale is not None:
                row_scales = load_vector(a_scale, row, m)
            _, _, x = quantize_tile(x, row_scales, FORMAT, RULE)
    else:
        words, own = load_tile(a, batch, rows, m, step, k, BLOCK_K)
        x = dequantize(words, own, FORMAT, tl.bfloat16, CAPABILITY).to(tl.float32) * residual_scale(FORMAT, tl.bfloat16)
        x = x.to(tl.bfloat16)

    if REORDERS:
        x = tl.permute(tl.reshape(x, (BLOCK_M * BLOCK_K // 128, 4, 4, 2, 4)), 0, 2, 4, 1, 3)
        x, k = tl.reshape(x, (BLOCK_M, BLOCK_K)), tl.cdiv(k, 128) * 128
    if TILE is None:
        out += (batch * m + row) * TERMS * k + columns
    else:
        out += _in_tiles(batch, rows[:, None], columns, m, k, TILE)
    inside = (row < m) & (columns < k)
    if TERMS == 1:
        tl.store(out, x, mask=inside)
    else:
        leading, rest = take_term(x.to(tl.float32))
        tl.store(out, leading, mask=inside)
        tl.store(out + k, rest, mask=inside)


def dense_rows(
    a: Tensor | FP4Operand,
    activations: str | None = None,
    a_scale: Tensor | None = None,
    *,
    terms: int = 1,
    reorders: bool = False,
    tiles: tuple[int, FP4Operand] | None = None,
) -> Tensor:
    """`[L * M * terms, K]` from FP4 `[L, M, K]` or dense `[M, K]`, in bf16 unless it is a mere copy.

    A dense one is first quantised to `activations`, if that names a format. Tensor scales are left to the GEMM.
    `tiles` gives a tile's rows, and the weight. The rows that fill a matrix's last tile are left as they were.
    """

    format: str | None
    if isinstance(a, FP4Operand):
        like, (batch, rows), k, format = a.codes, a.codes.shape[:2], 2 * a.codes.shape[2], a.format
    else:
        like, batch, (rows, k), format = a, 1, a.shape, activations
    dtype = like.dtype if format is None and terms == 1 else torch.bfloat16
    tile, weight = (None, (None, None)) if tiles is None else (tiles[0], tiles[1][:2])
    block_m = 4 if tile is None else 8  # Between two such GEMMs it has few SMs, so it should be few CTAs.
    out = like.new_empty((batch * round_up(rows, tile or 1) * terms, round_up(k, 128) if reorders else k), dtype=dtype)

    launch(
        _dense_rows_kernel,
        (batch * ceil_div(rows, block_m) * ceil_div(k, _BLOCK_K),),
        as_operand(a, k) if isinstance(a, FP4Operand) else strided(a),
        *(None if activations is None else as_vector(a_scale), out, rows, k),
        *(*weight, *(0 if each is None else each.nbytes for each in weight)),
        TILE=tile,
        FORMAT=format,
        IS_DENSE=isinstance(a, Tensor),
        RULE=None if activations is None else RULES[activations][0],
        TERMS=terms,
        REORDERS=reorders,
        ALIGN=k_alignment(k),
        BLOCK_M=block_m,
        BLOCK_K=_BLOCK_K,
    )
    return out


def copy_passes(batch: int, rows: int, width: int, layout: str = "plain") -> Iterator[tuple[slice, slice]]:
    """The matrices and rows that `dense_rows` takes at a time."""
    for matrices in row_passes(batch, rows * width, _COPY_ELEMENTS):
        for part in row_passes(rows, width, _COPY_ELEMENTS, 1 if layout == "plain" else 128):
            yield matrices, part


def of_rows(scale: Tensor | None, rows: slice) -> Tensor | None:
    return scale if scale is None or scale.ndim == 0 else scale[rows]


def term_count(dtype: torch.dtype, weight_format: str) -> int:
    """How many dots a dense A operand of `dtype` takes. MXFP4's range needs bf16, which holds 8 bits of it."""
    if dtype == torch.float32:
        return 3
    return 2 if dtype == torch.float16 and weight_format == "mxfp4" else 1
