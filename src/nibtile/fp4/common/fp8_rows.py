"""FP8 activations: rows rounded to E4M3, each under its largest magnitude over 448.

For wgmma every 16 columns go in the order in which a packed word gives up its codes: column `8 * half + 2 * lane + i`
moves to `4 * lane + 2 * half + i`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4 import formats
from nibtile.fp4.common.routing import Routes
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.arguments import at, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.minifloats import INFINITY_BITS, round_minifloat
from nibtile.runtime.kernels.pdl import pdl_wait

_MOST, _LEAST_SCALE = tl.constexpr(formats.E4M3_MAX), tl.constexpr(formats.LEAST_GLOBAL_SCALE)


@triton.jit
def round_to_e4m3(values: tl.tensor) -> tl.tensor:
    """Float32 values within its range, with ties to even."""
    rounded = round_minifloat(tl.abs(values), 3, -6)[0]
    return tl.where(values < 0, -rounded, rounded)


@triton.jit
def _load_halves(
    x: tl.tuple, row: tl.tensor, inside: tl.tensor, start: tl.tensor, k: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """`[rows, K / 16, 8, 2]`, so that a thread has whole runs of 16."""
    columns = start + tl.arange(0, BLOCK_K // 16)[None, :, None] * 16 + tl.arange(0, 8)[None, None, :]
    row, mask = row[:, None, None], inside[:, None, None] & (columns < k)
    return tl.join(tl.load(at(x, (row, columns)), mask, 0.0), tl.load(at(x, (row, columns + 8)), mask, 0.0)).to(
        tl.float32
    )


@triton.jit
def _amax_bits(halves: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tl.max(halves.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 3), 2), 1)


@triton.jit(do_not_specialize=["m"])
def _fp8_rows_kernel(
    x: tl.tuple,
    out: tl.tensor,
    scales: tl.tensor,
    places: "tl.tensor | None",
    m: tl.tensor,
    k: tl.tensor,
    choices: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHOICE_TILE: tl.constexpr,
    SCATTERS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    inside, halves = row < m, _load_halves(x, row, row < m, 0, k, BLOCK_K)
    bits = _amax_bits(halves)
    for start in range(BLOCK_K, k, BLOCK_K):
        bits = tl.maximum(bits, _amax_bits(_load_halves(x, row, inside, start, k, BLOCK_K)))
    scale = tl.maximum(tl.div_rn(bits.to(tl.float32, bitcast=True), _MOST), _LEAST_SCALE)
    scale = tl.where(bits < INFINITY_BITS, scale, float("nan"))
    if places is None:
        tl.store(scales + row, scale, mask=inside)
    else:
        choice = tl.arange(0, CHOICE_TILE)[None, :]
        place = tl.load(places + row[:, None] * choices + choice, mask=inside[:, None] & (choice < choices), other=-1)
        tl.store(scales + place, scale[:, None], mask=place >= 0)

    multiplier = tl.div_rn(1.0, scale)[:, None, None, None]
    for start in range(0, k, BLOCK_K):
        if out.dtype.element_ty == tl.bfloat16:
            rounded = tl.permute(round_to_e4m3(halves * multiplier).to(tl.bfloat16), 0, 1, 3, 2)
        else:
            rounded = (halves * multiplier).to(tl.float8e4nv)
            rounded = tl.permute(tl.reshape(rounded, (BLOCK_M, BLOCK_K // 16, 4, 2, 2)), 0, 1, 2, 4, 3)
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        rounded = tl.reshape(rounded, (BLOCK_M, BLOCK_K))
        if SCATTERS:
            for each in range(choices):
                own = tl.load(places + row[:, None] * choices + each, inside[:, None], other=-1)
                tl.store(out + own.to(tl.int64) * k + columns, rounded, (own >= 0) & (columns < k))
        else:
            tl.store(out + row[:, None] * k + columns, rounded, inside[:, None] & (columns < k))
        if start + BLOCK_K < k:
            halves = _load_halves(x, row, inside, start + BLOCK_K, k, BLOCK_K)


def fp8_rows(
    x: Tensor, dtype: torch.dtype, routes: Routes | None = None, scatters: bool = False
) -> tuple[Tensor, Tensor]:
    """`x [M, K]` over its scales, in E4M3 for wgmma or as the same values in bf16, and the scales.

    With `routes` the rows are tokens, and a token's scale goes to each of its routed rows. If it `scatters`, so do
    its values.
    """
    (m, k), places = x.shape, None if routes is None else routes.rows
    count = m if places is None else len(places)
    out, scales = x.new_empty((count if scatters else m, k), dtype=dtype), x.new_empty((count,), dtype=torch.float32)
    block_k = tile_for(k, 256, 8192)
    block_m = max(1, 4096 // block_k)
    launch(
        _fp8_rows_kernel,
        (ceil_div(m, block_m),),
        *(
            strided(x),
            out,
            scales,
            places,
            m,
            k,
            count // m,
            block_m,
            block_k,
            tile_for(count // m, 1, 2**30),
            scatters,
        ),
        num_warps=block_m * block_k // 1024,
    )
    return out, scales
