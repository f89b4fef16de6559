"""Which kernels each op launches."""

import torch

from nibtile.fp4.common.activation import activate_rows
from nibtile.fp4.common.combine import combine
from nibtile.fp4.common.dense_rows import copy_passes, dense_rows, of_rows, term_count
from nibtile.fp4.common.global_scale import row_scales, tensor_scale
from nibtile.fp4.common.routing import route
from nibtile.fp4.experts import token_passes
from nibtile.fp4.formats import BLOCK_SIZES, RULES
from nibtile.fp4.params import DequantizeParams, FP4Operand, LinearParams, MatmulParams, MoeParams, QuantizeParams
from nibtile.fp4.tiers.triton.backward.ops import linear_backward, moe_backward
from nibtile.fp4.tiers.triton.cublas import cublas_gemm, suits_cublas
from nibtile.fp4.tiers.triton.dequantize_blocks import dequantize_blocks
from nibtile.fp4.tiers.triton.gemm import gemm
from nibtile.fp4.tiers.triton.heuristics import (
    expert_config,
    fuses_dequantizing,
    fuses_quantizing,
    gemm_config,
    has_fp4_units,
    scaled_config,
)
from nibtile.fp4.tiers.triton.quantize_blocks import quantize_blocks
from nibtile.fp4.tiers.triton.scaled_gemm import scaled_gemm
from nibtile.runtime.device import gpu_of

__all__ = ["dequantize", "linear", "linear_backward", "matmul", "moe", "moe_backward", "quantize"]


def quantize(params: QuantizeParams) -> None:
    x, format, rule, given_scale, codes, scales, found_scale = params
    if found_scale is not None:
        tensor_scale(x, rule, found_scale)
    quantize_blocks(x, format, rule, given_scale if found_scale is None else found_scale, codes, scales)


def dequantize(params: DequantizeParams) -> None:
    dequantize_blocks(params.operand.at(None), params.out[None])


def linear(params: LinearParams) -> None:
    x, activations, input_scale, weight, bias, out = params
    if out.numel() == 0:
        return
    gpu, (m, n), k = gpu_of(x.device), out.shape, x.shape[1]
    if activations == "nvfp4" and input_scale is None:
        input_scale = x.new_empty((m,), dtype=torch.float32)
        row_scales(x, RULES[activations][0], input_scale)
    weight, format = weight.at(None), weight.format
    if activations == format and weight.layout != "fragments" and has_fp4_units(gpu, format):
        a_codes, a_scales = (weight.codes.new_empty((1, m, k // size)) for size in (2, BLOCK_SIZES[format]))
        quantize_blocks(x, format, RULES[format][0], input_scale, a_codes, a_scales)
        a = FP4Operand(a_codes, a_scales, format, "plain", input_scale)
        return scaled_gemm(a, weight, bias, out[None], scaled_config(gpu, 1, m, n, k))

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
    if a.format == b.format and b.layout != "fragments" and has_fp4_units(gpu, a.format):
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
    layer, down_bias, out = params
    x, ids, weights, activation, width, up, up_bias, down = layer
    if ids.numel() == 0 or out.numel() == 0:
        out.zero_()
        return
    gpu, experts, hidden = gpu_of(x.device), layer.experts, x.shape[1]
    terms = max(term_count(x.dtype, up.format), term_count(x.dtype, down.format))
    for part in token_passes(ids, hidden, width, x.itemsize):
        chosen = ids[part]
        config, pairs = expert_config(gpu, len(chosen), ids.shape[1], experts, terms), chosen.numel()
        routes = route(chosen, experts, config.block_m)
        gate_up, activated, results = (x.new_empty((pairs, size)) for size in (layer.up_features, width, hidden))
        gemm(x[None, part], None, None, up, up_bias, gate_up[None], config, routes, gathers=True)
        activate_rows(gate_up[:, :width], gate_up[:, -width:], activation, activated)
        gemm(activated[None], None, None, down, down_bias, results[None], config, routes)
        combine(results, routes, chosen, weights[part], experts, out[part])
        del gate_up, activated, results
