"""Which calls the Hopper kernels take, and what runs around them."""

import torch

from nibtile.fp4.common.dense_rows import copy_passes, dense_rows, of_rows, term_count
from nibtile.fp4.common.fp8_rows import fp8_rows
from nibtile.fp4.common.global_scale import row_scales
from nibtile.fp4.formats import BLOCK_SIZES, RULES
from nibtile.fp4.fragments import MAX_K
from nibtile.fp4.params import FP4Operand, LinearBackwardParams, LinearParams, MatmulParams
from nibtile.fp4.tiers.hopper.experts import moe, moe_backward
from nibtile.fp4.tiers.hopper.gemm import gemm
from nibtile.fp4.tiers.hopper.heuristics import dgrad_schedule, gemm_schedule, one_wave_tiling, small_tiling, suits_rows
from nibtile.fp4.tiers.hopper.one_wave_gemm import one_wave_gemm
from nibtile.fp4.tiers.hopper.small_gemm import small_gemm
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.gluon import tma_can_describe
from nibtile.runtime.tiers import Declined

__all__ = ["linear", "linear_backward", "matmul", "moe", "moe_backward"]

_FLOAT32 = Declined("x is float32")
_FEW_ROWS = Declined("the weight is not packed, and with so few rows the triton tier is faster")


def _declines_weight(weight: FP4Operand, m: int, n: int, k: int) -> Declined | None:
    """The producer copies codes in vectors of 16 bytes, and scales in vectors of at least 4."""
    codes, scales, format, layout, _ = weight
    if 0 in (m, n, k) or k > MAX_K:
        return Declined(f"it needs M, N and K above 0, and K of at most {MAX_K}")
    if layout == "fragments":
        return None
    if k % (multiple := 4 * BLOCK_SIZES[format] if layout == "plain" else 32):
        return Declined(f"the weight is not packed, and K is no multiple of {multiple}")
    if not (codes.is_contiguous() and scales.is_contiguous()) or (codes.data_ptr() | scales.data_ptr()) % 16:
        return Declined("the weight is not packed, nor contiguous and aligned to 16 bytes")
    return None


def linear(params: LinearParams) -> Declined | None:
    x, activations, input_scale, weight, bias, out = params
    gpu, (m, n), k, packed = gpu_of(x.device), out.shape, x.shape[1], weight.layout == "fragments"
    terms = term_count(x.dtype, weight.format) if activations is None else 1
    if terms > 2:
        return _FLOAT32
    if declined := _declines_weight(weight, m, n, k):
        return declined

    if activations == "fp8":
        return _linear_fp8(params)
    if activations is None and packed and terms == 1 and tma_can_describe(x):
        gemm(x, None, weight, bias, out, schedule=gemm_schedule(gpu, 1, m, n, k, 1, True), k=k)
        return None
    if activations == weight.format == "mxfp4" and not packed and x.dtype == torch.bfloat16 and tma_can_describe(x):
        if tiling := small_tiling(gpu, m, n, k):
            small_gemm(x, weight.codes, weight.scales, weight.layout, bias, out, tiling)
            return None
    if not packed and not suits_rows(m, weight.layout):
        return _FEW_ROWS

    if activations == "nvfp4" and input_scale is None:
        input_scale = x.new_empty((m,), dtype=torch.float32)
        row_scales(x, RULES[activations][0], input_scale)
    for _, part in copy_passes(1, m, k * terms):
        scale, count = of_rows(input_scale, part), part.stop - part.start
        in_bf16 = terms == 1 and (activations is not None or x.dtype == torch.bfloat16)
        if not packed and in_bf16 and (wave := one_wave_tiling(gpu, 1, count, n, k)):
            a = dense_rows(x[part], activations, scale, reorders=True, tiles=(wave.rows, weight))
            one_wave_gemm(a, scale, weight.at(None), bias, out[None, part], wave, k)
        else:
            a = dense_rows(x[part], activations, scale, terms=terms, reorders=not packed)
            schedule = gemm_schedule(gpu, 1, count, n, k, terms, packed)
            gemm(a, scale, weight, bias, out[part], schedule=schedule, k=k, terms=terms)
        del a
    return None


def _linear_fp8(params: LinearParams) -> Declined | None:
    x, _, _, weight, bias, out = params
    if weight.layout != "fragments":
        return Declined("the weight is not packed, and the activations are FP8")
    (m, n), k = out.shape, x.shape[1]
    for _, part in copy_passes(1, m, k):
        schedule = gemm_schedule(gpu_of(x.device), 1, part.stop - part.start, n, k, 1, True, True)
        gemm(*fp8_rows(x[part], torch.float8_e4m3fn), weight, bias, out[part], schedule=schedule, k=k)
    return None


def linear_backward(params: LinearBackwardParams) -> Declined | None:
    d_out, weight, d_x = params
    (m, n), k = d_out.shape, d_x.shape[1]
    if weight.layout != "fragments" or d_out.dtype != torch.bfloat16:
        return Declined("it needs a packed weight, and a gradient in bf16")
    if weight.global_scale is not None and weight.global_scale.ndim:
        return Declined("with a tensor scale for each row, it would round the weight twice")
    if k == 0 or n % 8 or n > MAX_K or not tma_can_describe(d_out):
        return Declined(f"it needs aligned rows, and N a multiple of 8 of at most {MAX_K}")
    gemm(d_out, None, weight, None, d_x, schedule=dgrad_schedule(gpu_of(d_x.device), m, k, n), k=n, transposed=True)
    return None


def matmul(params: MatmulParams) -> Declined | None:
    a, b, out = params
    gpu, (batch, m, n), k, packed = gpu_of(out.device), out.shape, 2 * a.codes.shape[2], b.layout == "fragments"
    if declined := _declines_weight(b, batch * m, n, k):
        return declined
    if out.stride(2) != 1:
        return Declined("the result's last axis is not contiguous")
    if not packed and not suits_rows(m, b.layout):
        return _FEW_ROWS

    for matrices, part in copy_passes(batch, m, k, a.layout):
        target, weight = out[matrices, part], b.at(matrices)
        wave = None if packed else one_wave_tiling(gpu, len(target), target.shape[1], n, k)
        dense_a = dense_rows(a.part(matrices, part), reorders=not packed, tiles=wave and (wave.rows, weight))
        operands = dense_a, of_rows(a.global_scale, part), weight, None, target
        if wave:
            one_wave_gemm(*operands, wave, k)
        else:
            gemm(*operands, schedule=gemm_schedule(gpu, *target.shape, k, 1, packed), k=k)
        del dense_a, operands
    return None
