"""Which calls the Hopper kernels take, and what runs around them."""

from typing import Any

import torch
from torch import Tensor

from nibtile.fp4.common.activation import swiglu
from nibtile.fp4.common.combine import combine
from nibtile.fp4.common.dense_rows import copy_passes, dense_rows, of_rows, term_count
from nibtile.fp4.common.global_scale import row_scales
from nibtile.fp4.common.operand import Operand
from nibtile.fp4.common.routing import Routes, route
from nibtile.fp4.experts import token_passes
from nibtile.fp4.formats import BLOCK_SIZES, RULES
from nibtile.fp4.params import FP4Operand, layer_call, linear_call, matmul_call
from nibtile.fp4.tiers.hopper.gemm import Gemm, gemm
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


def _reads_weight(codes: Tensor, scales: Tensor, format: str, layout: str, k: int) -> bool:
    """The producer copies codes in runs of 16 bytes, and scales in runs of at least 4."""
    if not 0 < k <= MAX_K:
        return False
    return layout == "fragments" or (
        k % (4 * BLOCK_SIZES[format] if layout == "plain" else 32) == 0
        and codes.is_contiguous()
        and scales.is_contiguous()
        and (codes.data_ptr() | scales.data_ptr()) % 16 == 0
    )


def single_launch(x: Tensor, weight: FP4Operand, bias: Tensor | None, out: Tensor) -> Gemm | None:
    """All of `linear` on rows that are not quantised, if they need no copy."""
    (m, n), k, (_, _, format, layout, _) = out.shape, x.shape[1], weight
    if layout != "fragments" or term_count(x.dtype, format) > 1 or not tma_can_describe(x):
        return None
    if m * n == 0 or k > MAX_K:
        return None
    schedule = gemm_schedule(gpu_of(x.device), 1, m, n, k, 1, True)
    return Gemm(x, None, weight, bias, out, schedule=schedule, k=k)


def linear(*arguments: Any) -> Any:
    x, activations, input_scale, weight, bias, out = linear_call(arguments)
    codes, scales, format, layout, _ = weight
    if activations is None and (whole := single_launch(x, weight, bias, out)):
        return whole(x, None, weight, bias, out)
    (m, n), k, packed = out.shape, x.shape[1], layout == "fragments"
    terms = term_count(x.dtype, format) if activations is None else 1
    if terms > 2 or m * n == 0 or not _reads_weight(codes, scales, format, layout, k):
        return NotImplemented
    gpu = gpu_of(x.device)
    if activations == format == "mxfp4" and not packed and x.dtype == torch.bfloat16 and tma_can_describe(x):
        if tiling := small_tiling(gpu, m, n, k):
            return small_gemm(x, codes, scales, layout, bias, out, tiling)
    if not packed and not suits_rows(m, layout):
        return NotImplemented

    if activations == "nvfp4" and input_scale is None:
        input_scale = x.new_empty((m,), dtype=torch.float32)
        row_scales(x, RULES[activations][0], input_scale)
    for _, part in copy_passes(1, m, k * terms):
        schedule = gemm_schedule(gpu, 1, part.stop - part.start, n, k, terms, packed)
        scale = of_rows(input_scale, part)
        left = dense_rows(x[part], activations, scale, terms=terms, reorders=not packed)
        gemm(left, scale, weight, bias, out[part], schedule=schedule, k=k, terms=terms)
        del left
    return None


def matmul(*arguments: Any) -> Any:
    a, (b_codes, b_scales, b_format, b_layout, b_global_scale), out = matmul_call(arguments)
    (batch, m, _), k, packed = out.shape, 2 * a[0].shape[2], b_layout == "fragments"
    if out.numel() == 0 or out.stride(2) != 1 or not _reads_weight(b_codes, b_scales, b_format, b_layout, k):
        return NotImplemented
    if not packed and not suits_rows(m, b_layout):
        return NotImplemented
    gpu, rows_of_a = gpu_of(out.device), Operand(*a[:4], None)
    for matrices, part in copy_passes(batch, m, k, rows_of_a.layout):
        weight = b_codes[matrices], b_scales[matrices], b_format, b_layout, b_global_scale
        target = out[matrices, part]
        schedule = gemm_schedule(gpu, *target.shape, k, 1, packed)
        left = dense_rows(rows_of_a.part(matrices, part), reorders=not packed)
        gemm(left, of_rows(a[4], part), weight, None, target, schedule=schedule, k=k)
        del left
    return None


def _gate_and_up(
    x: Tensor, routes: Routes, up: FP4Operand, bias: Tensor | None, width: int, schedule: Schedule
) -> Tensor:
    terms, gate_up = term_count(x.dtype, up[2]), x.new_empty((len(routes.rows), 2 * width))
    left = dense_rows(x, terms=terms) if terms > 1 or not tma_can_describe(x) else x
    gemm(left, None, up, bias, gate_up, routes.table, routes.tokens, schedule=schedule, k=x.shape[1], terms=terms)
    return gate_up


def moe(*arguments: Any) -> Any:
    layer, (down_bias, out) = layer_call(arguments)
    x, ids, weights, activation, width, up, up_bias, down = layer
    gpu, experts, hidden = gpu_of(x.device), layer.experts, x.shape[1]
    up_terms, down_terms = term_count(x.dtype, up[2]), term_count(x.dtype, down[2])
    if not up[3] == down[3] == "fragments" or up_terms > 2 or max(hidden, width) > MAX_K or not ids.numel():
        return NotImplemented

    for part in token_passes(ids, hidden, width, x.itemsize):
        chosen, pairs = ids[part], ids[part].numel()
        block_m, up_schedule, down_schedule = expert_schedules(
            gpu, *chosen.shape, experts, hidden, width, up_terms, down_terms
        )
        routes, activated = route(chosen, experts, block_m), x.new_empty((pairs, width))
        gate_up = _gate_and_up(x[part], routes, up, up_bias, width, up_schedule)
        swiglu(gate_up, activation, activated)
        del gate_up
        left, results = activated if down_terms == 1 else dense_rows(activated, terms=2), x.new_empty((pairs, hidden))
        gemm(left, None, down, down_bias, results, routes.table, schedule=down_schedule, k=width, terms=down_terms)
        combine(results, routes, chosen, weights[part], experts, out[part])
        del left, activated, results
    return None


def moe_backward(*arguments: Any) -> Any:
    """Only the forward's first GEMM, which is made again, has a Hopper kernel."""
    layer, gradients = layer_call(arguments)
    x, up, width, experts = layer.x, layer.up, layer.width, layer.experts
    terms = term_count(x.dtype, up[2])
    if up[3] != "fragments" or terms > 2 or max(x.shape[1], width) > MAX_K:
        return NotImplemented

    def gate_and_up(tokens: Tensor, chosen: Tensor) -> Tensor:
        block_m, schedule, _ = expert_schedules(
            gpu_of(x.device), *chosen.shape, experts, x.shape[1], width, terms, terms
        )
        return _gate_and_up(tokens, route(chosen, experts, block_m), up, layer.up_bias, width, schedule)

    experts_backward(gate_and_up, layer, *gradients)
    return None
