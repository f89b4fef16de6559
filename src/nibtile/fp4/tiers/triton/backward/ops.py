"""Which kernels each backward launches."""

from collections.abc import Callable

import torch
from torch import Tensor

from nibtile.fp4.common.combine import combine
from nibtile.fp4.common.dense_rows import term_count
from nibtile.fp4.common.routing import route
from nibtile.fp4.experts import token_passes
from nibtile.fp4.params import LinearBackwardParams, MoeBackwardParams
from nibtile.fp4.tiers.triton.backward.activation import activation_backward
from nibtile.fp4.tiers.triton.backward.gemm import dgrad_gemm
from nibtile.fp4.tiers.triton.gemm import gemm
from nibtile.fp4.tiers.triton.heuristics import dgrad_config, expert_config
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import row_passes


def linear_backward(params: LinearBackwardParams) -> None:
    d_out, weight, d_x = params
    (m, n), k = d_out.shape, d_x.shape[1]
    config = dgrad_config(gpu_of(d_x.device), m, 1, n * k, d_out.dtype == torch.bfloat16)
    dgrad_gemm(d_out, weight.at(None), d_x, config)


def moe_backward(params: MoeBackwardParams) -> None:
    x, up, bias, features = params.layer.x, params.layer.up, params.layer.up_bias, params.layer.up_features

    def gate_and_up(tokens: Tensor, chosen: Tensor) -> Tensor:
        count, choices = chosen.shape
        config = expert_config(gpu_of(x.device), count, choices, len(up.codes), term_count(x.dtype, up.format))
        routes, gate_up = route(chosen, len(up.codes), config.block_m), x.new_empty((chosen.numel(), features))
        gemm(tokens[None], None, None, up, bias, gate_up[None], config, routes, gathers=True)
        return gate_up

    experts_backward(gate_and_up, params)


def experts_backward(gate_and_up: Callable[[Tensor, Tensor], Tensor], params: MoeBackwardParams) -> None:
    """`gate_and_up` makes the first GEMM of some tokens again. Routes give a pair one row, whatever their tiles."""
    (x, ids, weights, activation, width, up, _, down), d_out, d_x, d_weights, d_up_bias = params
    if d_up_bias is not None:
        d_up_bias.zero_()
    if ids.numel() == 0 or x.numel() == 0:
        d_x.zero_()
        return
    experts, hidden, values = len(up.codes), x.shape[1], params.layer.up_features * x.shape[1]
    for part in token_passes(ids, hidden, width, x.itemsize):
        chosen, pairs = ids[part], ids[part].numel()
        config = dgrad_config(gpu_of(x.device), pairs, experts, values, x.dtype == torch.bfloat16)
        gate_up, d_activated = gate_and_up(x[part], chosen), x.new_empty((pairs, width), dtype=torch.float32)
        routes, d_rows = route(chosen, experts, config.block_m), x.new_empty((pairs, hidden))
        dgrad_gemm(d_out[part], down, d_activated, config, routes, gathers=True)
        activation_backward(gate_up, d_activated, routes, chosen, weights[part], experts, activation, d_weights[part])
        dgrad_gemm(gate_up, up, d_rows, config, routes)
        combine(d_rows, routes, chosen, x.new_ones(()).expand(chosen.shape), experts, d_x[part])
        if d_up_bias is not None:
            _add_by_expert(gate_up, chosen, d_up_bias)
        del gate_up, d_activated, d_rows


def _add_by_expert(rows: Tensor, ids: Tensor, sums: Tensor) -> None:
    """By a GEMM, since a scatter's sums have no fixed order. The rows of no expert come last, and are not filled."""
    experts = torch.arange(len(sums), device=ids.device)
    owners = ids.flatten().long().where(((ids >= 0) & (ids < len(sums))).flatten(), len(sums)).sort().values[:, None]
    for part in row_passes(len(rows), len(sums) + rows.shape[1], 2**25):
        sums.addmm_((owners[part] == experts).float().T, rows[part].float().where(owners[part] < len(sums), 0))
