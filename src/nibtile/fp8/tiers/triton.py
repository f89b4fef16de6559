"""For few rows the kernels dequantise in registers. For many, cuBLAS gets a dense copy."""

import torch
import triton
import triton.language as tl

from nibtile.fp4.experts import token_passes
from nibtile.fp8.params import DequantizeParams, LinearParams, MoeParams
from nibtile.fp8.tiers.triton_gemm import BLOCK_N, gemm
from nibtile.layers.params import Matrix
from nibtile.layers.triton.dense_gemm import dense_moe
from nibtile.layers.triton.dense_gemv import dense_gemv
from nibtile.layers.triton.gemv import Gemv
from nibtile.layers.triton.matrices import widened
from nibtile.runtime.integers import ceil_div, row_passes
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

__all__ = ["dequantize", "linear", "moe"]
_BLOCK_K = 2048
_MOST_FUSED_ROWS = 128
_DENSE_VALUES = 2**27  # at a time


@triton.jit
def _dequantize_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CAPABILITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row, step = (tl.program_id(0) // tl.cdiv(K, BLOCK_K)).to(tl.int64), tl.program_id(0) % tl.cdiv(K, BLOCK_K)
    columns = step * BLOCK_K + tl.arange(0, BLOCK_K)
    values = widened(tl.load(codes + row * K + columns, mask=columns < K, other=0), CAPABILITY).to(tl.float32)
    values *= tl.load(scales + row * tl.cdiv(K, GROUP) + columns // GROUP, mask=columns < K, other=0.0)
    tl.store(out + row * K + columns, values, mask=columns < K)


def dequantize(params: DequantizeParams) -> None:
    (codes, scales, group), out = params
    n, k = out.shape
    launch(_dequantize_kernel, (n * ceil_div(k, _BLOCK_K),), codes, scales, out, k, group, _BLOCK_K)


def linear(params: LinearParams) -> None:
    x, weight, bias, blocks, out = params
    if len(x) == 0:
        return None
    if blocks > 1 and (len(x) > _MOST_FUSED_ROWS or weight.shape[0] // blocks % BLOCK_N):
        for each in params.by_block():
            linear(each)
        return None
    if len(x) == blocks == 1:
        return dense_gemv(Gemv(x, [Matrix.of(weight, bias)], out))
    if len(x) <= _MOST_FUSED_ROWS:
        return gemm(params)
    for rows in row_passes(weight.shape[0], weight.shape[1], _DENSE_VALUES):
        dequantize(DequantizeParams(part := weight.at(rows), dense := x.new_empty(part.shape)))
        if bias is None:
            torch.mm(x, dense.T, out=out[:, rows])
        else:
            torch.addmm(bias[rows].to(x.dtype), x, dense.T, out=out[:, rows])
    return None


def moe(params: MoeParams) -> None:
    x, ids, weights, activation, up, down, out = params
    if ids.numel() == 0:
        out.zero_()
        return
    for part in token_passes(ids, down.shape[1], down.shape[2], x.itemsize):
        dense_moe(x[part], Matrix.of(up), Matrix.of(down), ids[part], weights[part], activation, out[part])
