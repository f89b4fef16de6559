"""Up to 128 rows times an FP8 weight, which is converted in registers.

The weight is the dot's left operand, so that few rows waste no tile. Split-K gives every SM some CTAs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nibtile.fp4.tiers.triton.split_k import SplitK, store_tile
from nibtile.fp8.params import LinearParams
from nibtile.layers.triton.matrices import widened
from nibtile.runtime.device import Gpu, gpu_of
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.arguments import kernel_config
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

BLOCK_N, _MOST_SPLITS = 64, 8


class Tiling(NamedTuple):
    block_m: int
    block_k: int
    splits: int


@triton.jit(do_not_specialize=["m"])
def _fp8_gemm_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: "tl.tensor | None",
    partials: "tl.tensor | None",
    epilogue: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    CFG: tl.constexpr,
    CAPABILITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    m_tiles = tl.cdiv(m, CFG.block_m)
    features = (tl.program_id(0) // m_tiles * CFG.block_n + tl.arange(0, CFG.block_n)).to(tl.int64)
    rows = (tl.program_id(0) % m_tiles * CFG.block_m + tl.arange(0, CFG.block_m)).to(tl.int64)
    own, first = tl.minimum(features, n - 1), tl.program_id(1) * CFG.span
    if CFG.blocks > 1:
        x += tl.program_id(0) // m_tiles * CFG.block_n // (n // CFG.blocks) * CFG.k
    acc = tl.zeros((CFG.block_n, CFG.block_m), tl.float32)
    for start in range(first, tl.minimum(first + CFG.span, CFG.k), CFG.block_k):
        columns = tl.multiple_of(start, CFG.block_k) + tl.arange(0, CFG.block_k)
        a = tl.load(codes + own[:, None] * CFG.k + columns[None, :], mask=(columns < CFG.k)[None, :], other=0)
        inside = (columns < CFG.k)[:, None] & (rows < m)[None, :]
        b = tl.load(x + rows[None, :] * (CFG.blocks * CFG.k) + columns[:, None], mask=inside, other=0.0)
        a = widened(a, CAPABILITY).to(b.dtype)
        if scales is None:
            acc = tl.dot(a, b, acc, input_precision=CFG.precision)
        else:  # no step spans two groups
            factors = tl.load(scales + own * tl.cdiv(CFG.k, CFG.group) + start // CFG.group)
            acc += tl.dot(a, b, input_precision=CFG.precision) * factors[:, None]
    store_tile(acc, partials, epilogue, (tl.cast(0, tl.int64), rows, features, m, n), True)


def tiling_for(gpu: Gpu, m: int, n: int, k: int, itemsize: int) -> Tiling:
    block_m = tile_for(m, 16, 64)
    tiles = ceil_div(m, block_m) * ceil_div(n, BLOCK_N)
    if tiles >= 0.9 * gpu.num_sms:  # a lone CTA needs deep stages
        return Tiling(block_m, (512 if tiles <= gpu.num_sms and gpu.shared_bytes > 2**17 else 256) // itemsize, 1)
    return Tiling(block_m, 256 // itemsize, max(1, min(_MOST_SPLITS, 4 * gpu.num_sms // tiles, k // 256)))


def gemm(params: LinearParams) -> None:
    """No tile of features may span two diagonal blocks."""
    x, weight, bias, blocks, out = params
    m, (n, k), gpu, by_row = len(x), weight.shape, gpu_of(x.device), weight.scales.shape[1] == 1
    block_m, block_k, splits = tiling_for(gpu, m, n, k, x.itemsize)
    block_k = block_k if by_row else min(block_k, weight.group)
    span = ceil_div(ceil_div(k, block_k), splits) * block_k
    sums = SplitK(out[None], None, weight.scales[:, 0] if by_row else None, bias, ceil_div(k, span))
    sizes = {"block_m": block_m, "block_n": BLOCK_N, "block_k": block_k, "k": k, "span": span, "group": weight.group}
    launch(
        _fp8_gemm_kernel,
        (ceil_div(m, block_m) * ceil_div(n, BLOCK_N), ceil_div(k, span)),
        *(x, weight.codes, None if by_row else weight.scales, sums.partials, sums.epilogue, m, n),
        kernel_config(**sizes, blocks=blocks, precision=gpu.float32_dot),
        num_warps=4,
        num_stages=3,
    )
    sums.reduce()
