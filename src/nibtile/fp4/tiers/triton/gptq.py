"""One block of GPTQ.

A tile is a block of a few rows under every candidate scale, 2,048 values in all. A block's values are rounded one after
another, so the tile is small, to give every SM many of those chains at once.
"""

import triton
import triton.language as tl

from nibtile.fp4.common.operand import block_size
from nibtile.fp4.formats import BLOCK_SIZES, GPTQ_SCALES
from nibtile.fp4.params import GptqBlockParams
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import at, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.minifloats import e4m3_values, round_minifloat
from nibtile.runtime.kernels.pdl import pdl_wait

_TILE = 2048


@triton.jit(do_not_specialize=["n"])
def _gptq_block_kernel(
    values: tl.tuple,
    upper: tl.tuple,
    codes: tl.tuple,
    scales: tl.tuple,
    errors: tl.tuple,
    n: tl.tensor,
    FORMAT: tl.constexpr,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    BLOCK: tl.constexpr = block_size(FORMAT)
    rows, places, steps = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK), tl.arange(0, COUNT)
    index, inside = (places[:, None], rows[None, :]), (rows < n)[None, :]
    block = tl.load(at(values, index), mask=inside, other=0.0)
    amax = tl.max(tl.abs(block), 0)[None, :]
    if FORMAT == "nvfp4":
        nearest = round_minifloat(tl.minimum(tl.div_rn(amax, 6.0), 448.0), 3, -6)[1]
        tried = tl.minimum(tl.maximum(nearest + FIRST + steps[:, None], 1), 126)
        scale = e4m3_values(tried, 0).to(tl.float32)
    else:
        tried = tl.minimum(tl.maximum((amax.to(tl.int32, bitcast=True) >> 23) - 2 + FIRST + steps[:, None], 1), 252)
        scale = (tried << 23).to(tl.float32, bitcast=True)
    multiplier = tl.div_rn(1.0, scale)

    rest = tl.broadcast_to(block[:, None, :], (BLOCK, COUNT, BLOCK_N))  # each value gives its place to its error
    nibbles = tl.zeros((BLOCK, COUNT, BLOCK_N), tl.int32)
    for i in range(BLOCK):
        is_here = (places == i)[:, None, None]
        value = tl.sum(tl.where(is_here, rest, 0.0), 0)
        rounded, code = round_minifloat(tl.minimum(tl.abs(value) * multiplier, 6.0), 1, 0)
        error = (value - tl.where(value < 0, -rounded, rounded) * scale) / tl.load(at(upper, (i, i)))
        shares = tl.load(at(upper, (i, places)), mask=places > i, other=0.0)
        rest = tl.where(is_here, error[None, :, :], rest - shares[:, None, None] * error[None, :, :])
        nibbles = tl.where(is_here, (code + tl.where(value < 0, 8, 0))[None, :, :], nibbles)

    wins = steps[:, None] == tl.argmin(tl.sum(rest * rest, 0), 0)[None, :]
    tl.store(at(scales, (rows,)), tl.sum(tl.where(wins, tried, 0), 0).to(tl.uint8), mask=rows < n)
    tl.store(at(codes, index), tl.sum(tl.where(wins[None, :, :], nibbles, 0), 1).to(tl.uint8), mask=inside)
    tl.store(at(errors, index), tl.sum(tl.where(wins[None, :, :], rest, 0.0), 1), mask=inside)


def gptq_block(params: GptqBlockParams) -> None:
    values, upper, format, *results = params
    rows, (first, count) = values.shape[1], GPTQ_SCALES[format]
    block_n = _TILE // (BLOCK_SIZES[format] * count)
    launch(
        _gptq_block_kernel,
        (ceil_div(rows, block_n),),
        *map(strided, (values, upper, *results)),
        rows,
        FORMAT=format,
        FIRST=first,
        COUNT=count,
        BLOCK_N=block_n,
    )
