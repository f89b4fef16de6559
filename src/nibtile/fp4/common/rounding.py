"""Quantising a tile that is in registers. Every step rounds as the torch tier's does, so the bytes agree.

A kernel that searches is compiled with `enable_fp_fusion=False`: a fused multiply-add would round its errors otherwise.
"""

import triton
import triton.language as tl

from nibtile.fp4 import formats
from nibtile.fp4.common.dequantize import e8m0_bits
from nibtile.fp4.common.operand import block_size
from nibtile.runtime.kernels.minifloats import INFINITY_BITS, block_amax_bits, e4m3_values, round_minifloat

_FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)
_SEARCH_FIRST, _SEARCH_LAST = tl.constexpr(formats.SEARCH_FIRST), tl.constexpr(formats.SEARCH_LAST)
_SEARCH_CEILING = tl.constexpr(formats.SEARCH_CEILING)


@triton.constexpr_function
def _mantissa_carry(rule: str) -> int:
    return formats.MANTISSA_CARRY[rule]


@triton.constexpr_function
def _overflow(dtype: tl.dtype) -> float:
    return formats.OVERFLOW[{tl.float16: "float16", tl.bfloat16: "bfloat16", tl.float32: "float32"}[dtype]]


@triton.jit
def _rounded(scaled: tl.tensor, limit: tl.tensor = 6.0) -> tuple[tl.tensor, tl.tensor]:
    """The values on FP4's grid, and their codes."""
    return round_minifloat(tl.minimum(scaled, limit), 1, 0)


@triton.jit
def _round_codes(scaled: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """The code of m is the least of 2m, m + 2, m / 2 + 4 and its block's `limit`, rounded to even.

    Adding 2^23 rounds, and leaves the integer in the low bits. This takes the busy integer units half as long as
    `round_minifloat` does.
    """
    low, middle, high = tl.fma(scaled, 2.0, 2.0**23), scaled + (2.0**23 + 2), tl.fma(scaled, 0.5, 2.0**23 + 4)
    least = tl.minimum(low.to(tl.uint32, bitcast=True), middle.to(tl.uint32, bitcast=True))
    limit = (limit | 0x4B000000).to(tl.uint32)[:, :, None]
    return tl.minimum(tl.minimum(least, high.to(tl.uint32, bitcast=True)), limit).to(tl.int32) & 7


@triton.jit
def _multiplier(reciprocal: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.div_rn(reciprocal, scale), _FLOAT32_MAX)


@triton.jit
def _search(magnitudes: tl.tensor, nearest: tl.tensor, global_scale: tl.tensor, OVERFLOW: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = magnitudes.shape[0]
    BLOCKS: tl.constexpr = magnitudes.shape[1]
    reciprocal, amax = tl.div_rn(1.0, global_scale), tl.max(magnitudes, 2)
    targets = tl.minimum(magnitudes * reciprocal[:, :, None], _SEARCH_CEILING)
    best = tl.maximum(nearest + _SEARCH_FIRST, 1)
    least = tl.full((ROWS, BLOCKS), float("inf"), tl.float32)
    for step in range(_SEARCH_FIRST, _SEARCH_LAST + 1):
        tried = tl.minimum(tl.maximum(nearest + step, 1), 126)
        scale = e4m3_values(tried, 0).to(tl.float32)
        multiplier = _multiplier(reciprocal, scale)
        errors = targets - _rounded(magnitudes * multiplier[:, :, None])[0] * scale[:, :, None]
        # Neighbours are summed pair by pair, which no layout can reorder.
        errors = tl.reshape(errors * errors, (ROWS, BLOCKS, 2, 2, 2, 2))
        error = tl.sum(tl.sum(tl.sum(tl.sum(errors, 5), 4), 3), 2)
        better = (error < least) & (_rounded(amax * multiplier)[0] * scale * global_scale < OVERFLOW)
        best, least = tl.where(better, tried, best), tl.where(better, error, least)
    return best


@triton.jit
def quantize_tile(
    x: tl.tensor, global_scale: "tl.tensor | None", FORMAT: tl.constexpr, RULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Quantise `x [rows, width]`, with `global_scale [rows, 1]` for NVFP4.

    Returns int32 codes `[rows, width]` and scale bytes `[rows, blocks]`, and the bf16 values that they stand for,
    without the tensor scale. The compiler drops what a caller does not use.
    """
    BLOCK: tl.constexpr = block_size(FORMAT)
    blocks = tl.reshape(x.to(tl.float32), (x.shape[0], x.shape[1] // BLOCK, BLOCK))
    amax_bits = block_amax_bits(blocks)
    finite, magnitudes = amax_bits < INFINITY_BITS, tl.abs(blocks)

    if FORMAT == "mxfp4":
        scales = tl.where(finite, tl.maximum(((amax_bits + _mantissa_carry(RULE)) >> 23) - 2, 0), 0xFF)
        multiplier = ((254 - scales) << 23).to(tl.float32, bitcast=True)
        scale = e8m0_bits(scales).to(tl.float32, bitcast=True)
        overflows = scales == 127 + (14 if x.dtype == tl.float16 else 126)  # 4 times this scale is past x's range
        top_code, top_value = tl.where(overflows, 5, 7), tl.where(overflows, 3.0, 6.0)
    else:
        reciprocal = tl.div_rn(1.0, global_scale)
        amax = amax_bits.to(tl.float32, bitcast=True)
        ideal = tl.div_rn(tl.div_rn(amax, 6.0), global_scale)
        scale, scales = round_minifloat(tl.minimum(tl.maximum(ideal, 2.0**-9), 448.0), 3, -6)
        if RULE == "search":
            scales = _search(magnitudes, scales, global_scale, _overflow(x.dtype))
            scale = e4m3_values(scales, 0).to(tl.float32)
        multiplier = _multiplier(reciprocal, scale)
        top_value, top_code = _rounded(amax * multiplier)
        overflows = top_value * scale * global_scale >= _overflow(x.dtype)
        top_value -= tl.where(overflows, tl.where(top_code <= 4, 0.5, tl.where(top_code <= 6, 1.0, 2.0)), 0.0)
        top_code -= overflows.to(tl.int32)
        scales, scale = tl.where(finite, scales, 0x7F), tl.where(finite, scale, float("nan"))

    scaled = magnitudes * multiplier[:, :, None]
    rounded = _rounded(scaled, top_value[:, :, None])[0]
    signs = blocks.to(tl.int32, bitcast=True) & -0x80000000
    codes = _round_codes(scaled, tl.where(finite, top_code, 0)) | (signs >> 28) & tl.where(finite, 8, 0)[:, :, None]
    values = (rounded.to(tl.int32, bitcast=True) | signs).to(tl.float32, bitcast=True) * scale[:, :, None]
    return tl.reshape(codes, x.shape), scales, tl.reshape(values, x.shape).to(tl.bfloat16)
