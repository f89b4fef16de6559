"""Which kernels each backward launches."""

from collections.abc import Callable

import torch
from torch import Tensor

from nibtile.fp4.common.combine import combine
from nibtile.fp4.common.dense_rows import term_count
from nibtile.fp4.common.routing import Routes, route
from nibtile.fp4.experts import token_passes
from nibtile.fp4.params import FP4Operand, Layer, LinearBackwardParams, MoeBackwardParams
from nibtile.fp4.tiers.triton.backward.activation import activation_backward
from nibtile.fp4.tiers.triton.backward.gemm import dgrad_gemm
from nibtile.fp4.tiers.triton.gemm import gemm
from nibtile.fp4.tiers.triton.heuristics import dgrad_config, expert_config
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import row_passes

# Fills `d_out @ weight` by expert, and is told whether `d_out` holds tokens.
Dgrad = Callable[[Tensor, FP4Operand, Tensor, bool], None]


def linear_backward(params: LinearBackwardParams) -> None:
    d_out, weight, d_x = params
    (m, n), k = d_out.shape, d_x.shape[1]
    config = dgrad_config(gpu_of(d_x.device), m, 1, n * k, d_out.dtype == torch.bfloat16)
    dgrad_gemm(d_out, weight.at(None), d_x, config)


def moe_backward(params: MoeBackwardParams) -> None:
    layer = params.layer

    def start(x: Tensor, ids: Tensor, gate_up: Tensor) -> tuple[Routes, Dgrad]:
        config = expert_config(
            gpu_of(x.device), len(ids), ids.shape[1], layer.experts, term_count(x.dtype, layer.up.format)
        )
        routes = route(ids, layer.experts, config.block_m)
        gemm(x[None], None, None, layer.up, layer.up_bias, gate_up[None], config, routes, gathers=True)
        return dequantized_dgrad(layer, ids)

    experts_backward(start, params)


def dequantized_dgrad(layer: Layer, ids: Tensor) -> tuple[Routes, Dgrad]:
    """Routes give a pair the same row, whatever their tiles."""
    values, is_bf16 = layer.up_features * layer.x.shape[1], layer.x.dtype == torch.bfloat16
    config = dgrad_config(gpu_of(ids.device), ids.numel(), layer.experts, values, is_bf16)
    routes = route(ids, layer.experts, config.block_m)
    return routes, lambda d_out, weight, out, gathers: dgrad_gemm(d_out, weight, out, config, routes, gathers)


def experts_backward(
    start: Callable[[Tensor, Tensor, Tensor], tuple[Routes, Dgrad]], params: MoeBackwardParams
) -> None:
    """`start` takes some tokens and their ids, and fills in their first GEMM again."""
    (x, ids, weights, activation, width, up, _, down), d_out, d_x, d_weights, d_up_bias = params
    if d_up_bias is not None:
        d_up_bias.zero_()
    if ids.numel() == 0 or x.numel() == 0:
        d_x.zero_()
        return
    hidden = x.shape[1]
    for part in token_passes(ids, hidden, width, x.itemsize):
        chosen, pairs = ids[part], ids[part].numel()
        gate_up, d_rows = x.new_empty((pairs, params.layer.up_features)), x.new_empty((pairs, hidden))
        d_activated = x.new_empty((pairs, width), dtype=torch.float32)
        routes, dgrad = start(x[part], chosen, gate_up)
        dgrad(d_out[part], down, d_activated, True)
        activation_backward(gate_up, d_activated, routes, weights[part], activation, d_weights[part])
        dgrad(gate_up, up, d_rows, False)
        combine(d_rows, routes.rows, x.new_ones(()).expand(chosen.shape), d_x[part])
        if d_up_bias is not None:
            _add_by_expert(gate_up, chosen, d_up_bias)
        del gate_up, d_activated, d_rows


def _add_by_expert(rows: Tensor, ids: Tensor, sums: Tensor) -> None:
    """By a GEMM, since a scatter's sums have no fixed order. The rows of no expert come last, and are not filled."""
    experts = torch.arange(len(sums), device=ids.device)
    owners = ids.flatten().long().where(((ids >= 0) & (ids < len(sums))).flatten(), len(sums)).sort().values[:, None]
    for part in row_passes(len(rows), len(sums) + rows.shape[1], 2**25):
        sums.addmm_((owners[part] == experts).float().T, rows[part].float().where(owners[part] < len(sums), 0))
