"""Which kernels each op launches."""

import torch
from torch import Tensor

from nibtile.fp4.common.activation import activate_rows
from nibtile.fp4.common.combine import combine
from nibtile.fp4.common.dense_rows import copy_passes, dense_rows, of_rows, term_count
from nibtile.fp4.common.fp8_rows import fp8_rows
from nibtile.fp4.common.global_scale import row_scales, tensor_scale
from nibtile.fp4.common.routing import Routes, route
from nibtile.fp4.experts import token_passes
from nibtile.fp4.formats import BLOCK_SIZES, RULES
from nibtile.fp4.params import DequantizeParams, FP4Operand, LinearParams, MatmulParams, MoeParams, QuantizeParams
from nibtile.fp4.tiers.triton.backward.ops import linear_backward, moe_backward
from nibtile.fp4.tiers.triton.cublas import cublas_gemm, suits_cublas
from nibtile.fp4.tiers.triton.dequantize_blocks import dequantize_blocks
from nibtile.fp4.tiers.triton.fp8_weight import fp8_scales
from nibtile.fp4.tiers.triton.gemm import gemm
from nibtile.fp4.tiers.triton.gptq import gptq_block
from nibtile.fp4.tiers.triton.heuristics import (
    GemmConfig,
    expert_config,
    fuses_dequantizing,
    fuses_quantizing,
    gemm_config,
    has_fp4_units,
    scaled_config,
)
from nibtile.fp4.tiers.triton.quantize_blocks import quantize_blocks
from nibtile.fp4.tiers.triton.scaled_gemm import scaled_gemm
from nibtile.fp4.tiers.triton.unpack import unpacked
from nibtile.runtime.device import gpu_of

__all__ = ["dequantize", "gptq_block", "linear", "linear_backward", "matmul", "moe", "moe_backward", "quantize"]


def quantize(params: QuantizeParams) -> None:
    x, format, rule, given_scale, codes, scales, found_scale = params
    if found_scale is not None:
        tensor_scale(x, rule, found_scale)
    quantize_blocks(x, format, rule, given_scale if found_scale is None else found_scale, codes, scales)


def dequantize(params: DequantizeParams) -> None:
    dequantize_blocks(params.operand.at(None), params.out[None])


def _gemm_in_fp8(
    x: Tensor,
    weight: FP4Operand,
    bias: Tensor | None,
    out: Tensor,
    config: GemmConfig,
    routes: Routes | None = None,
    gathers: bool = False,
) -> None:
    """The 16-bit tensor cores multiply values of E4M3."""
    scales = fp8_scales(weight, out.shape[1], x.shape[1], routes)
    a, a_scale = fp8_rows(x, torch.bfloat16, routes if gathers else None)
    gemm(a[None], None, a_scale, weight, bias, out[None], config, routes, gathers, scales)


def _gemm_by_expert(
    x: Tensor,
    weight: FP4Operand,
    bias: Tensor | None,
    out: Tensor,
    config: GemmConfig,
    routes: Routes,
    gathers: bool = False,
) -> None:
    gemm(x[None], None, None, weight, bias, out[None], config, routes, gathers)


def linear(params: LinearParams) -> None:
    x, activations, input_scale, weight, bias, out = params
    if out.numel() == 0:
        return
    gpu, (m, n), k = gpu_of(x.device), out.shape, x.shape[1]
    if activations == "nvfp4" and input_scale is None:
        input_scale = x.new_empty((m,), dtype=torch.float32)
        row_scales(x, RULES[activations][0], input_scale)
    weight, format = weight.at(None), weight.format
    if activations == "fp8":
        for _, part in copy_passes(1, m, k):
            _gemm_in_fp8(x[part], weight, bias, out[part], gemm_config(gpu, 1, part.stop - part.start, n, k, 1))
        return
    if activations == format and has_fp4_units(gpu, format):
        a_codes, a_scales = (weight.codes.new_empty((1, m, k // size)) for size in (2, BLOCK_SIZES[format]))
        quantize_blocks(x, format, RULES[format][0], input_scale, a_codes, a_scales)
        a = FP4Operand(a_codes, a_scales, format, "plain", input_scale)
        return scaled_gemm(a, unpacked(weight, n, k), bias, out[None], scaled_config(gpu, 1, m, n, k))

    if activations is None or fuses_quantizing(m, n * k, activations):
        terms = term_count(x.dtype, format) if activations is None else 1
        config = gemm_config(gpu, 1, m, n, k, terms)
        return gemm(x[None], activations, input_scale, weight, bias, out[None], config)

    for _, part in copy_passes(1, m, k):
        scale, config = of_rows(input_scale, part), gemm_config(gpu, 1, part.stop - part.start, n, k, 1)
        gemm(dense_rows(x[part], activations, scale)[None], None, scale, weight, bias, out[None, part], config)


def matmul(params: MatmulParams) -> None:
    a, b, out = params
    if out.numel() == 0:
        return
    gpu, (batch, m, n), k = gpu_of(out.device), out.shape, 2 * a.codes.shape[2]
    if a.format == b.format and has_fp4_units(gpu, a.format):
        b = unpacked(b, n, k)
        if suits_cublas(a, b, out):
            return cublas_gemm(a, b, out)
        return scaled_gemm(a, b, None, out, scaled_config(gpu, batch, m, n, k))

    if fuses_dequantizing(m, n * k):
        return gemm(a, None, a.global_scale, b, None, out, gemm_config(gpu, batch, m, n, k, 1))

    for matrices, part in copy_passes(batch, m, k, a.layout):
        target, weight = out[matrices, part], b.at(matrices)
        dense_a = dense_rows(a.part(matrices, part)).view(*target.shape[:2], k)
        config = gemm_config(gpu, *target.shape, k, 1)
        gemm(dense_a, None, of_rows(a.global_scale, part), weight, None, target, config)
        del dense_a


def moe(params: MoeParams) -> None:
    layer, down_bias, activations, out = params
    x, ids, weights, activation, width, up, up_bias, down = layer
    if ids.numel() == 0 or out.numel() == 0:
        out.zero_()
        return
    gpu, experts, hidden = gpu_of(x.device), layer.experts, x.shape[1]
    terms = 1 if activations else max(term_count(x.dtype, up.format), term_count(x.dtype, down.format))
    # Rounded before the activation too, some values would then take another code of E4M3 than on the other tiers.
    multiply, wide = (_gemm_in_fp8, torch.float32) if activations else (_gemm_by_expert, x.dtype)
    for part in token_passes(ids, hidden, width, wide.itemsize):
        chosen = ids[part]
        config, pairs = expert_config(gpu, len(chosen), ids.shape[1], experts, terms), chosen.numel()
        routes = route(chosen, experts, config.block_m)
        gate_up = x.new_empty((pairs, layer.up_features), dtype=wide)
        activated, results = x.new_empty((pairs, width)), x.new_empty((pairs, hidden))
        multiply(x[part], up, up_bias, gate_up, config, routes, gathers=True)
        activate_rows(gate_up[:, :width], gate_up[:, -width:], activation, activated)
        multiply(activated, down, down_bias, results, config, routes)
        combine(results, routes.rows, weights[part], out[part])
        del gate_up, activated, results
