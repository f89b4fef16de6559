"""An expert layer on Hopper, forward and backward.

A few tokens take two GEMVs, which also route, activate and add up. More are sorted by expert for two grouped GEMMs, of
which the first gathers its rows in the producer and activates in the epilogue.
"""

from functools import partial

import torch
from torch import Tensor

from nibtile.fp4.common.combine import combine, scatter
from nibtile.fp4.common.dense_rows import dense_rows, term_count
from nibtile.fp4.common.fp8_rows import fp8_rows
from nibtile.fp4.common.gemv_experts import declines_experts, moe_by_gemvs
from nibtile.fp4.common.routing import Routes, route
from nibtile.fp4.experts import Activation, token_passes
from nibtile.fp4.params import FP4Operand, Layer, MoeBackwardParams, MoeParams
from nibtile.fp4.tiers.hopper.gemm import gemm
from nibtile.fp4.tiers.hopper.heuristics import expert_block_m, expert_schedule, routed_tile, sorts_first, suits_gemvs
from nibtile.fp4.tiers.triton.backward.ops import Dgrad, dequantized_dgrad, experts_backward
from nibtile.layers.ampere.fp4_gemv import is_in_pairs
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.gluon import tma_can_describe
from nibtile.runtime.tiers import Declined


class _Grouped:
    """The GEMMs of one pass's tokens."""

    def __init__(self, layer: Layer, ids: Tensor, *, fp8: bool = False, backward: bool = False) -> None:
        terms = 1 if fp8 else max(term_count(layer.x.dtype, each.format) for each in (layer.up, layer.down))
        routing = len(ids), ids.shape[1], layer.experts
        block_m = expert_block_m(*routing, terms, backward)
        self.routes: Routes = route(ids, layer.experts, *routed_tile(block_m, terms))
        self._schedule = partial(expert_schedule, gpu_of(ids.device), block_m, *routing)
        self._terms, self._fp8 = terms, fp8

    def multiply(
        self,
        x: Tensor,
        weight: FP4Operand,
        out: Tensor,
        bias: Tensor | None = None,
        *,
        gathers: bool = False,
        activation: Activation | None = None,
        transposed: bool = False,
    ) -> Tensor:
        (table, tokens, *_), terms, k = self.routes, self._terms, x.shape[1]
        n, a_scale = out.shape[1] * (activation.parts if activation else 1), None
        schedule = self._schedule(n, k, terms, self._fp8)
        sorts = gathers and terms == 1 and sorts_first(schedule.tiling, n)
        if self._fp8:
            a, a_scale = fp8_rows(x, torch.float8_e4m3fn, self.routes if gathers else None, sorts)
        elif sorts:
            a = scatter(x, self.routes.rows)
        else:
            a = x if terms == 1 and tma_can_describe(x) else dense_rows(x, terms=terms)
        gemm(
            *(a, a_scale, weight, bias, out, table, tokens if gathers and not sorts else None),
            schedule=schedule,
            k=k,
            terms=terms,
            activation=activation,
            transposed=transposed,
        )
        return out

    def dgrad(self, d_out: Tensor, weight: FP4Operand, out: Tensor, gathers: bool) -> None:
        self.multiply(d_out, weight, out, gathers=gathers, transposed=True)


def moe(params: MoeParams) -> Declined | None:
    layer, down_bias, activations, out = params
    x, ids, weights, activation, width, up, up_bias, down = layer
    experts, hidden = layer.experts, x.shape[1]
    if declined := declines_experts(layer):
        return declined

    are_few = suits_gemvs(len(ids), ids.shape[1], experts, hidden, layer.up_features, width)
    if are_few and activations is None and is_in_pairs(x):
        moe_by_gemvs(params)
        return None
    for part in token_passes(ids, hidden, width, x.itemsize):
        grouped, pairs = _Grouped(layer, ids[part], fp8=activations == "fp8"), ids[part].numel()
        rows = grouped.multiply(x[part], up, x.new_empty((pairs, width)), up_bias, gathers=True, activation=activation)
        rows = grouped.multiply(rows, down, x.new_empty((pairs, hidden)), down_bias)
        combine(rows, grouped.routes.rows, weights[part], out[part])
        del rows
    return None


def moe_backward(params: MoeBackwardParams) -> Declined | None:
    layer = params.layer
    if declined := declines_experts(layer):
        return declined

    def start(x: Tensor, ids: Tensor, gate_up: Tensor) -> tuple[Routes, Dgrad]:
        grouped = _Grouped(layer, ids, backward=True)
        grouped.multiply(x, layer.up, gate_up, layer.up_bias, gathers=True)
        return (grouped.routes, grouped.dgrad) if x.dtype == torch.bfloat16 else dequantized_dgrad(layer, ids)

    experts_backward(start, params)
    return None
