"""Which calls the `mma.sync` kernels take, and what runs around them."""

import torch
from torch import Tensor

from nibtile.fp4.common.combine import combine
from nibtile.fp4.common.dense_rows import copy_passes, dense_rows, of_rows, term_count
from nibtile.fp4.common.gemv_experts import declines_experts, moe_by_gemvs
from nibtile.fp4.common.global_scale import row_scales
from nibtile.fp4.common.routing import Routes, route
from nibtile.fp4.experts import Activation, token_passes
from nibtile.fp4.formats import RULES
from nibtile.fp4.fragments import MAX_K
from nibtile.fp4.params import FP4Operand, Layer, LinearParams, MatmulParams, MoeBackwardParams, MoeParams
from nibtile.fp4.tiers.ampere.cublas import linear_by_cublas, suits_cublas
from nibtile.fp4.tiers.ampere.gemm import gemm
from nibtile.fp4.tiers.ampere.heuristics import (
    expert_schedule,
    expert_tiling,
    gemm_schedule,
    suits_gemvs,
    unpacking_rows,
)
from nibtile.fp4.tiers.triton.backward.ops import Dgrad, dequantized_dgrad, experts_backward
from nibtile.fp4.tiers.triton.heuristics import has_fp4_units
from nibtile.layers.ampere.fp4_gemv import is_in_pairs
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.gluon import tma_can_describe
from nibtile.runtime.tiers import Declined

__all__ = ["linear", "matmul", "moe", "moe_backward"]

_FP8 = Declined("the activations are FP8")


def _declines(rows_format: str | None, weight: FP4Operand, m: int, n: int, k: int) -> Declined | None:
    gpu = gpu_of(weight.codes.device)
    if rows_format == weight.format and has_fp4_units(gpu, weight.format) and m >= unpacking_rows(gpu):
        return Declined("the FP4 units are faster")
    if 0 in (m, n, k) or k > MAX_K:
        return Declined(f"it needs M, N and K above 0, and K of at most {MAX_K}")
    return None if weight.layout == "fragments" else Declined("the weight is not packed")


def _multiply(
    a: Tensor, a_scale: Tensor | None, weight: FP4Operand, bias: Tensor | None, out: Tensor, terms: int = 1
) -> None:
    schedule = gemm_schedule(gpu_of(a.device), len(a), out.shape[1], a.shape[1])
    gemm(a, a_scale, weight, bias, out, schedule=schedule, terms=terms)


def linear(params: LinearParams) -> Declined | None:
    x, activations, input_scale, weight, bias, out = params
    (m, n), k, terms = out.shape, x.shape[1], term_count(x.dtype, weight.format) if activations is None else 1
    if declined := _FP8 if activations == "fp8" else _declines(activations, weight, m, n, k):
        return declined
    if terms > 2:
        return Declined("x is float32")

    if activations is None and terms == 1 and tma_can_describe(x):
        if suits_cublas(x, weight, bias, out):
            linear_by_cublas(x, weight, bias, out)
        else:
            _multiply(x, None, weight, bias, out)
        return None
    if activations == "nvfp4" and input_scale is None:
        input_scale = x.new_empty((m,), dtype=torch.float32)
        row_scales(x, RULES[activations][0], input_scale)
    for _, part in copy_passes(1, m, k * terms):
        scale = of_rows(input_scale, part)
        _multiply(dense_rows(x[part], activations, scale, terms=terms), scale, weight, bias, out[part], terms)
    return None


def matmul(params: MatmulParams) -> Declined | None:
    a, b, out = params
    (batch, m, n), k = out.shape, 2 * a.codes.shape[2]
    if declined := _declines(a.format, b, batch * m, n, k):
        return declined
    for matrix in range(batch):
        for _, part in copy_passes(1, m, k, a.layout):
            rows = a.part(slice(matrix, matrix + 1), part)
            _multiply(dense_rows(rows), of_rows(a.global_scale, part), b.at(matrix), None, out[matrix, part])
    return None


class _Grouped:
    """The GEMMs of an expert layer, on the tokens that have these `ids`."""

    def __init__(self, layer: Layer, ids: Tensor, backward: bool = False) -> None:
        terms = max(term_count(layer.x.dtype, each.format) for each in (layer.up, layer.down))
        self.sizes, self.terms = (len(ids), ids.shape[1], layer.experts, terms, backward), terms
        self.routes = route(ids, layer.experts, expert_tiling(*self.sizes).block_m // terms)

    def multiply(
        self,
        rows: Tensor,
        weight: FP4Operand,
        bias: Tensor | None,
        out: Tensor,
        gathers: bool = False,
        activation: Activation | None = None,
    ) -> None:
        a = rows if self.terms == 1 and tma_can_describe(rows) else dense_rows(rows, terms=self.terms)
        features = out.shape[1] * (activation.parts if activation else 1)
        schedule = expert_schedule(gpu_of(a.device), *self.sizes, features, a.shape[1])
        routes = self.routes.table, self.routes.tokens if gathers else None
        gemm(a, None, weight, bias, out, *routes, schedule=schedule, terms=self.terms, activation=activation)


def moe(params: MoeParams) -> Declined | None:
    layer, down_bias, activations, out = params
    x, ids, weights, activation, width, up, up_bias, down = layer
    gpu, experts, hidden = gpu_of(x.device), layer.experts, x.shape[1]
    if declined := _FP8 if activations else declines_experts(layer):
        return declined
    if suits_gemvs(gpu, len(ids), ids.shape[1], experts, hidden * (layer.up_features + width)) and is_in_pairs(x):
        moe_by_gemvs(params)
        return None

    for part in token_passes(ids, hidden, width, x.itemsize):
        grouped = _Grouped(layer, ids[part])
        activated, results = (x.new_empty((ids[part].numel(), n)) for n in (width, hidden))
        grouped.multiply(x[part], up, up_bias, activated, True, activation)
        grouped.multiply(activated, down, down_bias, results)
        combine(results, grouped.routes.rows, weights[part], out[part])
        del activated, results
    return None


def moe_backward(params: MoeBackwardParams) -> Declined | None:
    """It repeats the first GEMM. The rest is the triton tier's."""
    layer = params.layer
    if declined := declines_experts(layer):
        return declined

    def start(x: Tensor, ids: Tensor, gate_up: Tensor) -> tuple[Routes, Dgrad]:
        _Grouped(layer, ids, backward=True).multiply(x, layer.up, layer.up_bias, gate_up, gathers=True)
        return dequantized_dgrad(layer, ids)

    experts_backward(start, params)
    return None
