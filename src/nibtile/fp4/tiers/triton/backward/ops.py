"""Which kernels each backward launches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nibtile.fp4.common.combine import combine
from nibtile.fp4.common.dense_rows import term_count
from nibtile.fp4.common.operand import Operand
from nibtile.fp4.common.routing import route
from nibtile.fp4.experts import token_passes
from nibtile.fp4.params import Layer, layer_call
from nibtile.fp4.tiers.triton.backward.activation import gating_back
from nibtile.fp4.tiers.triton.backward.gemm import product_back
from nibtile.fp4.tiers.triton.gemm import product
from nibtile.fp4.tiers.triton.heuristics import back_config, expert_config
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import row_passes
from nibtile.runtime.library import plain_torch


@plain_torch
def linear_backward(
    d_out: Tensor, codes: Tensor, scales: Tensor, format: str, layout: str, global_scale: Tensor | None, d_x: Tensor
) -> None:
    (rows, features), depth = d_out.shape, d_x.shape[1]
    weight = Operand(codes[None], scales[None], format, layout, global_scale)
    config = back_config(gpu_of(d_x.device), rows, 1, features * depth, d_out.dtype == torch.bfloat16)
    product_back(d_out, weight, d_x, config)


def moe_backward(*arguments: Any) -> None:
    layer, gradients = layer_call(arguments)
    x, up, bias, width = layer.x, Operand(*layer.up), layer.up_bias, layer.width

    def gate_and_up(tokens: Tensor, chosen: Tensor) -> Tensor:
        count, choices = chosen.shape
        config = expert_config(gpu_of(x.device), count, choices, len(up.codes), term_count(x.dtype, up.format))
        routes, both = route(chosen, len(up.codes), config.row_tile), x.new_empty((chosen.numel(), 2 * width))
        product(tokens[None], None, None, up, bias, both[None], config, routes, gathers=True)
        return both

    back_through_experts(gate_and_up, layer, *gradients)


def back_through_experts(
    gate_and_up: Callable[[Tensor, Tensor], Tensor],
    layer: Layer,
    d_out: Tensor,
    d_x: Tensor,
    d_weights: Tensor,
    d_up_bias: Tensor | None,
) -> None:
    """`gate_and_up` makes the first product of some tokens again. Routes give a pair one row, whatever their tiles."""
    (x, ids, weights, activation, width), up, down = layer[:5], Operand(*layer.up), Operand(*layer.down)
    if d_up_bias is not None:
        d_up_bias.zero_()
    if ids.numel() == 0 or x.numel() == 0:
        d_x.zero_()
        return
    experts, hidden = len(up.codes), x.shape[1]
    for part in token_passes(ids, hidden, width, x.itemsize):
        chosen, pairs = ids[part], ids[part].numel()
        config = back_config(gpu_of(x.device), pairs, experts, 2 * width * hidden, x.dtype == torch.bfloat16)
        both, d_gated = gate_and_up(x[part], chosen), x.new_empty((pairs, width), dtype=torch.float32)
        routes, d_rows = route(chosen, experts, config.row_tile), x.new_empty((pairs, hidden))
        product_back(d_out[part], down, d_gated, config, routes, gathers=True)
        gating_back(both, d_gated, routes, chosen, weights[part], experts, activation, d_weights[part])
        product_back(both, up, d_rows, config, routes)
        combine(d_rows, routes, chosen, x.new_ones(()).expand(chosen.shape), experts, d_x[part])
        if d_up_bias is not None:
            _add_by_expert(both, chosen, d_up_bias)
        del both, d_gated, d_rows


@plain_torch
def _add_by_expert(rows: Tensor, ids: Tensor, sums: Tensor) -> None:
    """By a product, since a scatter's sums have no fixed order. The rows of no expert come last, and are not filled."""
    experts = torch.arange(len(sums), device=ids.device)
    owners = ids.flatten().long().where(((ids >= 0) & (ids < len(sums))).flatten(), len(sums)).sort().values[:, None]
    for part in row_passes(len(rows), len(sums) + rows.shape[1], 2**25):
        sums.addmm_((owners[part] == experts).float().T, rows[part].float().where(owners[part] < len(sums), 0))
