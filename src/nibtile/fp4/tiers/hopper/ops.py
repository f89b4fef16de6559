"""Which calls the Hopper kernels take, and what runs around them."""

from typing import Any

import torch
from torch import Tensor

from nibtile.fp4.common.activation import gating
from nibtile.fp4.common.combine import combine
from nibtile.fp4.common.dense_rows import copy_passes, dense_rows, of_rows, term_count
from nibtile.fp4.common.global_scale import row_scales
from nibtile.fp4.common.operand import Operand
from nibtile.fp4.common.routing import Routes, route
from nibtile.fp4.experts import token_passes
from nibtile.fp4.formats import BLOCK_SIZES, RULES
from nibtile.fp4.params import Stored, layer_call, linear_call, matmul_call
from nibtile.fp4.tiers.hopper.gemm import Product, product
from nibtile.fp4.tiers.hopper.heuristics import MAX_DEPTH, Plan, expert_plans, product_plan, small_tiling, suits_rows
from nibtile.fp4.tiers.hopper.small_gemm import small_product
from nibtile.fp4.tiers.triton.backward.ops import back_through_experts
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.gluon import is_describable


def _reads_weight(codes: Tensor, scales: Tensor, format: str, layout: str, depth: int) -> bool:
    """The loader copies codes in runs of 16 bytes, and scales in runs of at least 4."""
    if not 0 < depth <= MAX_DEPTH:
        return False
    return layout == "fragments" or (
        depth % (4 * BLOCK_SIZES[format] if layout == "plain" else 32) == 0
        and codes.is_contiguous()
        and scales.is_contiguous()
        and (codes.data_ptr() | scales.data_ptr()) % 16 == 0
    )


def single_launch(x: Tensor, weight: Stored, bias: Tensor | None, out: Tensor) -> Product | None:
    """All of `linear` on rows that are not quantised, if they need no copy."""
    (rows, features), depth, (_, _, format, layout, _) = out.shape, x.shape[1], weight
    if layout != "fragments" or term_count(x.dtype, format) > 1 or not is_describable(x):
        return None
    if rows * features == 0 or depth > MAX_DEPTH:
        return None
    plan = product_plan(gpu_of(x.device), 1, rows, features, depth, 1, True)
    return Product(x, None, weight, bias, out, plan=plan, depth=depth)


def linear(*arguments: Any) -> Any:
    x, activations, input_scale, weight, bias, out = linear_call(arguments)
    codes, scales, format, layout, _ = weight
    if activations is None and (whole := single_launch(x, weight, bias, out)):
        return whole(x, None, weight, bias, out)
    (rows, features), depth, packed = out.shape, x.shape[1], layout == "fragments"
    terms = term_count(x.dtype, format) if activations is None else 1
    if terms > 2 or rows * features == 0 or not _reads_weight(codes, scales, format, layout, depth):
        return NotImplemented
    gpu = gpu_of(x.device)
    if activations == format == "mxfp4" and not packed and x.dtype == torch.bfloat16 and is_describable(x):
        if tiling := small_tiling(gpu, rows, features, depth):
            return small_product(x, codes, scales, layout, bias, out, tiling)
    if not packed and not suits_rows(rows, layout):
        return NotImplemented

    if activations == "nvfp4" and input_scale is None:
        input_scale = x.new_empty((rows,), dtype=torch.float32)
        row_scales(x, RULES[activations][0], input_scale)
    for _, part in copy_passes(1, rows, depth * terms):
        plan = product_plan(gpu, 1, part.stop - part.start, features, depth, terms, packed)
        scale = of_rows(input_scale, part)
        left = dense_rows(x[part], activations, scale, terms=terms, reorders=not packed)
        product(left, scale, weight, bias, out[part], plan=plan, depth=depth, terms=terms)
        del left
    return None


def matmul(*arguments: Any) -> Any:
    a, (b_codes, b_scales, b_format, b_layout, b_global_scale), out = matmul_call(arguments)
    (batch, rows, _), depth, packed = out.shape, 2 * a[0].shape[2], b_layout == "fragments"
    if out.numel() == 0 or out.stride(2) != 1 or not _reads_weight(b_codes, b_scales, b_format, b_layout, depth):
        return NotImplemented
    if not packed and not suits_rows(rows, b_layout):
        return NotImplemented
    gpu, rows_of_a = gpu_of(out.device), Operand(*a[:4], None)
    for matrices, part in copy_passes(batch, rows, depth, rows_of_a.layout):
        weight = b_codes[matrices], b_scales[matrices], b_format, b_layout, b_global_scale
        target = out[matrices, part]
        plan = product_plan(gpu, *target.shape, depth, 1, packed)
        left = dense_rows(rows_of_a.part(matrices, part), reorders=not packed)
        product(left, of_rows(a[4], part), weight, None, target, plan=plan, depth=depth)
        del left
    return None


def _gate_and_up(x: Tensor, routes: Routes, up: Stored, bias: Tensor | None, width: int, plan: Plan) -> Tensor:
    terms, both = term_count(x.dtype, up[2]), x.new_empty((len(routes.rows), 2 * width))
    left = dense_rows(x, terms=terms) if terms > 1 or not is_describable(x) else x
    product(left, None, up, bias, both, routes.table, routes.tokens, plan=plan, depth=x.shape[1], terms=terms)
    return both


def moe(*arguments: Any) -> Any:
    layer, (down_bias, out) = layer_call(arguments)
    x, ids, weights, activation, width, up, up_bias, down = layer
    gpu, experts, hidden = gpu_of(x.device), layer.experts, x.shape[1]
    up_terms, down_terms = term_count(x.dtype, up[2]), term_count(x.dtype, down[2])
    if not up[3] == down[3] == "fragments" or up_terms > 2 or max(hidden, width) > MAX_DEPTH or not ids.numel():
        return NotImplemented

    for part in token_passes(ids, hidden, width, x.itemsize):
        chosen, pairs = ids[part], ids[part].numel()
        row_tile, up_plan, down_plan = expert_plans(gpu, *chosen.shape, experts, hidden, width, up_terms, down_terms)
        routes, gated = route(chosen, experts, row_tile), x.new_empty((pairs, width))
        both = _gate_and_up(x[part], routes, up, up_bias, width, up_plan)
        gating(both, activation, gated)
        del both
        left, results = gated if down_terms == 1 else dense_rows(gated, terms=2), x.new_empty((pairs, hidden))
        product(left, None, down, down_bias, results, routes.table, plan=down_plan, depth=width, terms=down_terms)
        combine(results, routes, chosen, weights[part], experts, out[part])
        del left, gated, results
    return None


def moe_backward(*arguments: Any) -> Any:
    """Only the forward's first product, which is made again, has a Hopper kernel."""
    layer, gradients = layer_call(arguments)
    x, up, width, experts = layer.x, layer.up, layer.width, layer.experts
    terms = term_count(x.dtype, up[2])
    if up[3] != "fragments" or terms > 2 or max(x.shape[1], width) > MAX_DEPTH:
        return NotImplemented

    def gate_and_up(tokens: Tensor, chosen: Tensor) -> Tensor:
        row_tile, plan, _ = expert_plans(gpu_of(x.device), *chosen.shape, experts, x.shape[1], width, terms, terms)
        return _gate_and_up(tokens, route(chosen, experts, row_tile), up, layer.up_bias, width, plan)

    back_through_experts(gate_and_up, layer, *gradients)
    return None
