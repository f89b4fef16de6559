"""The ops of the linear layer and of the experts, and autograd's view of them.

A backward multiplies by the same FP4 bytes as its forward. The linear layer keeps nothing else, and the experts keep
their inputs.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nibtile.fp4.params import LINEAR_BACKWARD_SCHEMA, LINEAR_SCHEMA, MOE_BACKWARD_SCHEMA, MOE_SCHEMA, FP4Operand
from nibtile.fp4.tensor import as_rows
from nibtile.runtime.autograd import (
    as_forward,
    distinct,
    first_order,
    keep_for_backward,
    wants_gradient,
    without_backward,
)
from nibtile.runtime.forward_mode import primal_and_tangent
from nibtile.runtime.integers import row_passes
from nibtile.runtime.library import define_op, plain_torch

linear_op = define_op("fp4", "linear", LINEAR_SCHEMA)
_linear_backward_op = define_op("fp4", "linear_backward", LINEAR_BACKWARD_SCHEMA)
_moe_op = define_op("fp4", "moe", MOE_SCHEMA)
_moe_backward_op = define_op("fp4", "moe_backward", MOE_BACKWARD_SCHEMA)


def run_linear(
    x: Tensor, bias: Tensor | None, input_scale: Tensor | None, weight: FP4Operand, activations: str | None, n: int
) -> Tensor:
    out = x.new_empty((*x.shape[:-1], n))
    linear_op(as_rows(x), activations, input_scale, *weight, bias, as_rows(out))
    return out


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, bias, input_scale, codes, scales, format, layout, global_scale, activations, n = arguments
        keep_for_backward(ctx, codes, scales, global_scale)
        ctx.settings = format, layout, x.shape[-1], *ctx.needs_input_grad[:2]
        return run_linear(x, bias, input_scale, (codes, scales, format, layout, global_scale), activations, n)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (codes, scales, global_scale), (format, layout, k, for_x, for_bias) = ctx.saved_tensors, ctx.settings
        d_x = None
        if for_x:
            with as_forward(ctx):
                d_x = d_out.new_empty((*d_out.shape[:-1], k))
                _linear_backward_op(as_rows(d_out), codes, scales, format, layout, global_scale, as_rows(d_x))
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


def run_experts(x: Tensor, ids: Tensor, weights: Tensor, *others: Any) -> Tensor:
    out = x.new_empty(x.shape)
    _moe_op(as_rows(x), as_rows(ids), as_rows(weights), *others, as_rows(out))
    return out


class Experts(torch.autograd.Function):
    """Takes the arguments of the op."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        keep_for_backward(ctx, *[each if isinstance(each, Tensor) else None for each in arguments])
        ctx.settings = [None if isinstance(each, Tensor) else each for each in arguments]
        return run_experts(*arguments)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.settings, strict=True)
        x, ids, weights, *layer, down_bias = [setting if tensor is None else tensor for tensor, setting in pairs]
        up_bias = layer[7]
        with as_forward(ctx):
            routed, given = (as_rows(x), as_rows(ids), as_rows(weights)), as_rows(d_out)
            d_x, d_weights = x.new_empty(x.shape), x.new_zeros(ids.shape, dtype=torch.float32)
            d_up_bias, d_down_bias = (
                x.new_zeros(each.shape, dtype=torch.float32) if ctx.needs_input_grad[place] else None
                for each, place in ((up_bias, 10), (down_bias, 16))
            )
            _moe_backward_op(*routed, *layer, given, as_rows(d_x), as_rows(d_weights), d_up_bias)
            if down_bias is not None:
                _through_down_bias(*routed[1:], down_bias, given, as_rows(d_weights), d_down_bias)
        gradients, inputs = (d_x, d_weights, d_up_bias, d_down_bias), (x, weights, up_bias, down_bias)
        d_x, d_weights, d_up_bias, d_down_bias = first_order("fp4.moe", gradients, inputs, d_out)
        return d_x, None, d_weights, *[None] * 7, d_up_bias, *[None] * 5, d_down_bias


@plain_torch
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
