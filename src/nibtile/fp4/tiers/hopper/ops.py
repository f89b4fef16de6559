"""Which calls the Hopper kernels take, and what runs around them."""

import torch
from torch import Tensor

from nibtile.fp4.common.activation import activate_rows
from nibtile.fp4.common.combine import combine
from nibtile.fp4.common.dense_rows import copy_passes, dense_rows, of_rows, term_count
from nibtile.fp4.common.global_scale import row_scales
from nibtile.fp4.common.routing import Routes, route
from nibtile.fp4.experts import token_passes
from nibtile.fp4.formats import BLOCK_SIZES, RULES
from nibtile.fp4.params import FP4Operand, Layer, LinearParams, MatmulParams, MoeBackwardParams, MoeParams
from nibtile.fp4.tiers.hopper.gemm import gemm
from nibtile.fp4.tiers.hopper.heuristics import (
    MAX_K,
    Schedule,
    expert_schedules,
    gemm_schedule,
    small_tiling,
    suits_rows,
)
from nibtile.fp4.tiers.hopper.small_gemm import small_gemm
from nibtile.fp4.tiers.triton.backward.ops import experts_backward
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.gluon import tma_can_describe
from nibtile.runtime.tiers import Declined

__all__ = ["linear", "matmul", "moe", "moe_backward"]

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
        schedule = gemm_schedule(gpu, 1, part.stop - part.start, n, k, terms, packed)
        scale = of_rows(input_scale, part)
        a = dense_rows(x[part], activations, scale, terms=terms, reorders=not packed)
        gemm(a, scale, weight, bias, out[part], schedule=schedule, k=k, terms=terms)
        del a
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
        target = out[matrices, part]
        schedule = gemm_schedule(gpu, *target.shape, k, 1, packed)
        dense_a = dense_rows(a.part(matrices, part), reorders=not packed)
        gemm(dense_a, of_rows(a.global_scale, part), b.at(matrices), None, target, schedule=schedule, k=k)
        del dense_a
    return None


def _declines_layer(layer: Layer, *weights: FP4Operand) -> Declined | None:
    if any(each.layout != "fragments" for each in weights):
        return Declined("the experts' weights are not packed")
    if max(layer.x.shape[1], layer.width) > MAX_K:
        return Declined(f"it needs H and I of at most {MAX_K}")
    return _FLOAT32 if layer.x.dtype == torch.float32 else None


def _gate_and_up(
    x: Tensor, routes: Routes, up: FP4Operand, bias: Tensor | None, features: int, schedule: Schedule
) -> Tensor:
    terms, gate_up = term_count(x.dtype, up.format), x.new_empty((len(routes.rows), features))
    a = dense_rows(x, terms=terms) if terms > 1 or not tma_can_describe(x) else x
    gemm(a, None, up, bias, gate_up, routes.table, routes.tokens, schedule=schedule, k=x.shape[1], terms=terms)
    return gate_up


def moe(params: MoeParams) -> Declined | None:
    layer, down_bias, out = params
    x, ids, weights, activation, width, up, up_bias, down = layer
    gpu, experts, hidden = gpu_of(x.device), layer.experts, x.shape[1]
    up_terms, down_terms = term_count(x.dtype, up.format), term_count(x.dtype, down.format)
    if declined := _declines_layer(layer, up, down):
        return declined
    if ids.numel() == 0:
        return Declined("no token has an expert")

    for part in token_passes(ids, hidden, width, x.itemsize):
        chosen, pairs = ids[part], ids[part].numel()
        block_m, up_schedule, down_schedule = expert_schedules(
            gpu, *chosen.shape, experts, hidden, width, up_terms, down_terms, activation.parts
        )
        routes, activated = route(chosen, experts, block_m), x.new_empty((pairs, width))
        gate_up = _gate_and_up(x[part], routes, up, up_bias, layer.up_features, up_schedule)
        activate_rows(gate_up[:, :width], gate_up[:, -width:], activation, activated)
        del gate_up
        a, results = activated if down_terms == 1 else dense_rows(activated, terms=2), x.new_empty((pairs, hidden))
        gemm(a, None, down, down_bias, results, routes.table, schedule=down_schedule, k=width, terms=down_terms)
        combine(results, routes, chosen, weights[part], experts, out[part])
        del a, activated, results
    return None


def moe_backward(params: MoeBackwardParams) -> Declined | None:
    """Only the forward's first GEMM, which is made again, has a Hopper kernel."""
    layer = params.layer
    x, up, width, experts = layer.x, layer.up, layer.width, layer.experts
    terms = term_count(x.dtype, up.format)
    if declined := _declines_layer(layer, up):
        return declined

    def gate_and_up(tokens: Tensor, chosen: Tensor) -> Tensor:
        block_m, schedule, _ = expert_schedules(
            gpu_of(x.device), *chosen.shape, experts, x.shape[1], width, terms, terms, layer.activation.parts
        )
        return _gate_and_up(tokens, route(chosen, experts, block_m), up, layer.up_bias, layer.up_features, schedule)

    experts_backward(gate_and_up, params)
    return None
