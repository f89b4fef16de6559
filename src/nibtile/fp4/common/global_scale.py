"""NVFP4's tensor scale, from the largest magnitude among a row's or a matrix's finite blocks.

A program reduces one span of one row, 4,096 values at a time. A matrix takes a second pass over the spans' maxima.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4 import formats
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.minifloats import INFINITY_BITS, block_amax_bits
from nibtile.runtime.kernels.pdl import pdl_wait

_SPAN = 16_384
_LEAST_SCALE = tl.constexpr(formats.LEAST_GLOBAL_SCALE)


@triton.jit(do_not_specialize=["spans"])
def _amax_kernel(
    x: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    width: tl.tensor,
    span: tl.tensor,
    spans: tl.tensor,
    DIVISOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    program = tl.program_id(0).to(tl.int64)
    x += program // spans * strides[0]
    tile = tl.arange(0, 256)[:, None] * 16 + tl.arange(0, 16)[None, :]
    largest = tl.zeros((256,), tl.int32)
    for start in range(0, span, 4096):
        columns = program % spans * span + start + tile
        bits = block_amax_bits(tl.load(x + columns * strides[1], mask=columns < width, other=0.0).to(tl.float32))
        largest = tl.maximum(largest, tl.where(bits < INFINITY_BITS, bits, 0))
    result = tl.max(largest).to(tl.float32, bitcast=True)
    if DIVISOR is not None:
        result = tl.where(result > 0, tl.maximum(tl.div_rn(result, DIVISOR), _LEAST_SCALE), 1.0)
    tl.store(out + program, result)


def _reduce(x: Tensor, span: int, spans: int, divisor: float | None, out: Tensor) -> None:
    launch(_amax_kernel, (x.shape[0] * spans,), x, out, x.stride(), x.shape[1], span, spans, divisor)


def row_scales(x: Tensor, rule: str, out: Tensor) -> None:
    """One scale for each row of `x [rows, K]`."""
    _reduce(x, x.shape[1], 1, formats.AMAX_DIVISOR[rule], out)


def tensor_scale(x: Tensor, rule: str, out: Tensor) -> None:
    """One scale for all of `x [rows, K]`."""
    if x.is_contiguous():
        x = x.view(1, x.numel())
    spans = ceil_div(x.shape[1], _SPAN)
    maxima = x.new_empty((1, x.shape[0] * spans), dtype=torch.float32)
    _reduce(x, _SPAN, spans, None, maxima)
    row_scales(maxima, rule, out)
