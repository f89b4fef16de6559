"""A packed weight in the plain layout, which FP4 units read. A program takes 64 features by 256 of K."""

import triton
import triton.language as tl

from nibtile.fp4.common.operand import as_operand, block_size, load_tile
from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.fp4.params import FP4Operand
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_BLOCK_N, _BLOCK_K = tl.constexpr(64), tl.constexpr(256)


@triton.jit(do_not_specialize=["n", "k"])
def _unpack_kernel(
    weight: tl.tuple, codes: tl.tensor, scales: tl.tensor, n: tl.tensor, k: tl.tensor, PDL: tl.constexpr
) -> None:
    pdl_wait(PDL)
    BLOCK: tl.constexpr = block_size(weight.format)
    k = k // weight.align * weight.align
    steps, n_tiles = tl.cdiv(k, _BLOCK_K), tl.cdiv(n, _BLOCK_N)
    step, tile = tl.program_id(0) % steps, tl.program_id(0) // steps
    batch, rows = (tile // n_tiles).to(tl.int64), tile % n_tiles * _BLOCK_N + tl.arange(0, _BLOCK_N)
    words, own = load_tile(weight, batch, rows, n, step, k, _BLOCK_K)
    row, inside = (batch * n + rows)[:, None], (rows < n)[:, None]
    word = step * (_BLOCK_K // 8) + tl.arange(0, _BLOCK_K // 8)[None, :]
    tl.store(codes.to(tl.pointer_type(tl.int32)) + row * (k // 8) + word, words, inside & (word < k // 8))
    block = step * (_BLOCK_K // BLOCK) + tl.arange(0, _BLOCK_K // BLOCK)[None, :]
    tl.store(scales + row * (k // BLOCK) + block, own, inside & (block < k // BLOCK))


def unpacked(weight: FP4Operand, n: int, k: int) -> FP4Operand:
    """Of matrices `[L, N, K]`. One in another layout stays as it is."""
    if weight.layout != "fragments":
        return weight
    matrices = len(weight.codes)
    codes, scales = (weight.codes.new_empty((matrices, n, k // size)) for size in (2, BLOCK_SIZES[weight.format]))
    grid = (matrices * ceil_div(n, _BLOCK_N.value) * ceil_div(k, _BLOCK_K.value),)
    launch(_unpack_kernel, grid, as_operand(weight, k), codes, scales, n, k, num_warps=8)
    return weight._replace(codes=codes, scales=scales, layout="plain")
