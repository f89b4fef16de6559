"""Autograd's view of the linear layer and of the experts.

A backward multiplies by the same FP4 bytes as its forward. The linear layer keeps nothing else, and the experts keep
their inputs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nibtile.fp4.experts import Activation
from nibtile.fp4.params import (
    FP4Operand,
    Layer,
    LinearBackwardParams,
    LinearParams,
    MoeBackwardParams,
    MoeParams,
    linear_backward_op,
    linear_op,
    moe_backward_op,
    moe_op,
)
from nibtile.fp4.tensor import as_rows
from nibtile.runtime.autograd import (
    as_forward,
    distinct,
    first_order,
    keep_for_backward,
    wants_gradient,
    without_backward,
)
from nibtile.runtime.dispatch import flattened
from nibtile.runtime.forward_mode import primal_and_tangent
from nibtile.runtime.integers import row_passes


def run_linear(
    x: Tensor, bias: Tensor | None, input_scale: Tensor | None, weight: FP4Operand, activations: str | None, n: int
) -> Tensor:
    out = x.new_empty((*x.shape[:-1], n))
    linear_op(LinearParams(as_rows(x), activations, input_scale, weight, bias, as_rows(out)))
    return out


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        input_scale: Tensor | None,
        codes: Tensor,
        scales: Tensor,
        format: str,
        layout: str,
        global_scale: Tensor | None,
        activations: str | None,
        n: int,
    ) -> Tensor:
        keep_for_backward(ctx, codes, scales, global_scale)
        ctx.settings = format, layout, x.shape[-1], *ctx.needs_input_grad[:2]
        return run_linear(x, bias, input_scale, FP4Operand(codes, scales, format, layout, global_scale), activations, n)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (codes, scales, global_scale), (format, layout, k, for_x, for_bias) = ctx.saved_tensors, ctx.settings
        d_x = None
        if for_x:
            with as_forward(ctx):
                d_x = d_out.new_empty((*d_out.shape[:-1], k))
                weight = FP4Operand(codes, scales, format, layout, global_scale)
                linear_backward_op(LinearBackwardParams(as_rows(d_out), weight, as_rows(d_x)))
            d_x = without_backward("fp4.linear's gradient", d_x, d_out)
        return d_x, as_rows(d_out).sum(0, dtype=torch.float32) if for_bias else None, *[None] * 8


def tracked_linear(
    x: Tensor, bias: Tensor | None, input_scale: Tensor | None, weight: FP4Operand, activations: str | None, n: int
) -> Tensor:
    if wants_gradient(x, bias):
        return Linear.apply(*distinct(x, bias, input_scale, *weight), activations, n)
    return run_linear(x, bias, input_scale, weight, activations, n)


def linear_with_tangent(
    x: Tensor, bias: Tensor | None, input_scale: Tensor | None, weight: FP4Operand, activations: str | None, n: int
) -> Tensor:
    """For forward mode. As a gradient does, the tangent passes straight through the quantising of x."""
    (x, d_x), (bias, d_bias) = primal_and_tangent(x), (None, None) if bias is None else primal_and_tangent(bias)
    out = tracked_linear(x, bias, input_scale, weight, activations, n)
    if d_x is None and d_bias is None:
        return out
    d_x = torch.zeros_like(x) if d_x is None else d_x.to(x.dtype)
    return forward_ad.make_dual(out, tracked_linear(d_x, d_bias, None, weight, None, n))


def _by_token(layer: Layer) -> Layer:
    return Layer(as_rows(layer.x), as_rows(layer.ids), as_rows(layer.weights), *layer[3:])


def run_experts(layer: Layer, down_bias: Tensor | None, activations: str | None) -> Tensor:
    out = layer.x.new_empty(layer.x.shape)
    moe_op(MoeParams(_by_token(layer), down_bias, activations, as_rows(out)))
    return out


def tracked_experts(layer: Layer, down_bias: Tensor | None, activations: str | None) -> Tensor:
    if wants_gradient(layer.x, layer.weights, layer.up_bias, down_bias):
        return Experts.apply(*distinct(down_bias, *flattened(layer)), activations)
    return run_experts(layer, down_bias, activations)


def _layer_from(fields: Sequence[Any]) -> Layer:
    up, down = FP4Operand(*fields[8:13]), FP4Operand(*fields[14:19])
    return Layer._make((*fields[:3], Activation(*fields[3:7]), fields[7], up, fields[13], down))


class Experts(torch.autograd.Function):
    """Autograd sees no tensor inside a tuple, so a `Layer` comes flattened, and then `activations`."""

    @staticmethod
    def forward(ctx: Any, down_bias: Tensor | None, *fields: Any) -> Tensor:
        keep_for_backward(ctx, down_bias, *[each if isinstance(each, Tensor) else None for each in fields])
        ctx.settings = [None if isinstance(each, Tensor) else each for each in fields]
        return run_experts(_layer_from(fields), down_bias, fields[19])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        down_bias, *saved = ctx.saved_tensors
        layer = _layer_from([each if each is not None else ctx.settings[at] for at, each in enumerate(saved)])
        x, weights, up_bias = layer.x, layer.weights, layer.up_bias
        with as_forward(ctx):
            routed, given = _by_token(layer), as_rows(d_out)
            d_x, d_weights = x.new_empty(x.shape), x.new_zeros(weights.shape, dtype=torch.float32)
            d_down_bias, d_up_bias = (
                x.new_zeros(each.shape, dtype=torch.float32) if each is not None and ctx.needs_input_grad[at] else None
                for each, at in ((down_bias, 0), (up_bias, 14))
            )
            moe_backward_op(MoeBackwardParams(routed, given, as_rows(d_x), as_rows(d_weights), d_up_bias))
            if down_bias is not None:
                with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
                    _through_down_bias(routed.ids, routed.weights, down_bias, given, as_rows(d_weights), d_down_bias)
        gradients, inputs = (d_x, d_weights, d_up_bias, d_down_bias), (x, weights, up_bias, down_bias)
        by_x, by_weights, by_up_bias, by_down_bias = first_order("fp4.moe", gradients, inputs, d_out)
        return by_down_bias, by_x, None, by_weights, *[None] * 10, by_up_bias, *[None] * 6


def _through_down_bias(
    ids: Tensor, weights: Tensor, bias: Tensor, d_out: Tensor, d_weights: Tensor, d_bias: Tensor | None
) -> None:
    """Adds to both gradients, by GEMMs, since a scatter's sums have no fixed order."""
    experts = torch.arange(len(bias), device=ids.device)
    for part in row_passes(len(ids), ids.shape[1] * len(bias) + bias.shape[1], 2**25):
        chosen, given = ids[part, :, None] == experts, d_out[part].float()
        d_weights[part] += (given @ bias.float().T)[:, None].where(chosen, 0).sum(2)
        if d_bias is not None:
            d_bias += weights[part, :, None].float().where(chosen, 0).sum(1).T @ given
