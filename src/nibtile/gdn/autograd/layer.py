"""Autograd's view of the convolution and of the norm."""

from typing import Any

import torch
from torch import Tensor

from nibtile.gdn.api.batch import new_batch
from nibtile.gdn.params import (
    ConvBackwardParams,
    ConvParams,
    NormBackwardParams,
    NormParams,
    conv_backward_op,
    conv_op,
    norm_backward_op,
    norm_op,
)
from nibtile.gdn.tiers.torch.sequences import boundaries_of
from nibtile.runtime.autograd import as_forward, first_order, keep_for_backward, spare_zeros


class Conv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        initial: Tensor | None,
        cu_seqlens: Tensor | None,
        silu: bool,
        kept: int,
        wants_final: bool,
    ) -> tuple[Tensor, ...]:
        ctx.silu = silu
        batch = new_batch("x", x, (x.shape[2], kept), x.dtype, cu_seqlens, initial, wants_final)
        conv_op(ConvParams(x, weight, bias, silu, batch))
        keep_for_backward(ctx, x, weight, bias, initial, cu_seqlens)
        spare_zeros(ctx)
        return (batch.out,) if batch.final is None else (batch.out, batch.final)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_final: Tensor | None = None) -> tuple[Tensor | None, ...]:
        x, weight, bias, initial, cu_seqlens = ctx.saved_tensors
        with as_forward(ctx):
            given, d_x = x.new_zeros(x.shape) if d_out is None else d_out.contiguous(), x.new_empty(x.shape)
            d_parameters = x.new_empty((weight.shape[1] + 1, x.shape[2]), dtype=torch.float32)
            d_window = None if initial is None else x.new_zeros(initial.mT.shape, dtype=torch.float32)
            conv_backward_op(
                ConvBackwardParams(x, weight, bias, ctx.silu, cu_seqlens, initial, given, d_x, d_parameters, d_window)
            )
            if d_final is not None and d_final.numel():
                _hand_back(d_final.mT, boundaries_of(cu_seqlens, x), d_x, d_window)
            gradients = d_x, _transposed(d_parameters[:-1]), d_parameters[-1].clone()
            d_initial = None if d_window is None else _transposed(d_window)
        inputs = x, weight, bias, initial
        return *first_order("gdn.causal_conv1d", (*gradients, d_initial), inputs, d_out, d_final), *[None] * 4


def _transposed(matrices: Tensor) -> Tensor:
    return matrices.mT.clone(memory_format=torch.contiguous_format)


def _hand_back(d_kept: Tensor, edges: Tensor, d_x: Tensor, d_window: Tensor | None) -> None:
    """Add the gradients `[N, L, D]` of each sequence's last inputs to those of the inputs, wherever these came from."""
    kept = d_kept.shape[1]
    positions = (edges[1:] - edges[:-1])[:, None] + torch.arange(-kept, 0, device=edges.device)
    ends = torch.arange(1, len(edges), device=edges.device) * kept
    for target, firsts, is_there in (d_x, edges[:-1], positions >= 0), (d_window, ends, positions < 0):
        if target is not None and target.numel():
            rows, values = (firsts[:, None] + positions) * is_there, d_kept.where(is_there[..., None], 0)
            target.flatten(0, 1).index_add_(0, rows.flatten(), values.flatten(0, 1).to(target.dtype))


def normed(x: Tensor, gate: Tensor, weight: Tensor | None, shape: tuple[int, ...], eps: float, silu: bool) -> Tensor:
    """`shape` has the three axes that the ops take."""
    out = x.new_empty(x.shape)
    norm_op(NormParams(x.reshape(shape), gate.reshape(shape), weight, eps, silu, out))
    return out


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, weight: Tensor | None, shape: tuple[int, ...], eps: float, silu: bool
    ) -> Tensor:
        keep_for_backward(ctx, x, gate, weight)
        ctx.settings = shape, eps, silu
        return normed(x, gate, weight, shape, eps, silu)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate, weight), (shape, eps, silu) = ctx.saved_tensors, ctx.settings
        with as_forward(ctx):
            d_x, d_gate = x.new_empty(x.shape), gate.new_empty(x.shape)
            d_weight = None if weight is None else weight.new_empty(weight.shape, dtype=torch.float32)
            rows, gates, given = (each.reshape(shape) for each in (x, gate, d_out.contiguous()))
            d_rows, d_gates = d_x.view(shape), d_gate.view(shape)
            norm_backward_op(NormBackwardParams(rows, gates, weight, eps, silu, given, d_rows, d_gates, d_weight))
        return *first_order("gdn.gated_rms_norm", (d_x, d_gate, d_weight), (x, gate, weight), d_out), None, None, None
