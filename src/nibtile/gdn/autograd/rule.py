"""Autograd's view of the rule."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nibtile.gdn.api.batch import new_batch, state_shape
from nibtile.gdn.gating import through_gate, through_sigmoid
from nibtile.gdn.params import (
    Gradients,
    Rule,
    RuleBackwardParams,
    RuleParams,
    chunked_op,
    recurrent_op,
    rule_backward_op,
)
from nibtile.runtime.autograd import as_forward, distinct, first_order, keep_for_backward, spare_zeros


def with_backward(
    rule: Rule, v_first: bool, cu_seqlens: Tensor | None, initial: Tensor | None, wants_final: bool, recurrent: bool
) -> tuple[Tensor, Tensor | None]:
    settings = (*rule[7:], v_first)
    out, *final = _Rule.apply(settings, wants_final, recurrent, cu_seqlens, *distinct(initial, *rule[:7]))
    return out, final[0] if final else None


class _Rule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        settings: tuple[float, bool, int, float | None, bool],
        wants_final: bool,
        recurrent: bool,
        cu_seqlens: Tensor | None,
        initial: Tensor | None,
        *tensors: Tensor | None,
    ) -> tuple[Tensor, ...]:
        rule, v_first = Rule._make((*tensors, *settings[:-1])), settings[-1]
        batch = new_batch("v", rule.v, state_shape(rule, v_first), torch.float32, cu_seqlens, initial, wants_final)
        (recurrent_op if recurrent else chunked_op)(RuleParams(rule, v_first, batch))
        ctx.settings = settings
        keep_for_backward(ctx, *tensors, initial, cu_seqlens)
        spare_zeros(ctx)
        return (batch.out,) if batch.final is None else (batch.out, batch.final)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_final: Tensor | None = None) -> tuple[Tensor | None, ...]:
        *tensors, initial, cu_seqlens = ctx.saved_tensors
        rule = Rule(*tensors, *ctx.settings[:-1])
        with as_forward(ctx):
            d_initial = None if initial is None else initial.new_empty(initial.shape, dtype=torch.float32)
            is_empty = 0 in (rule.v.numel(), 1 if cu_seqlens is None else cu_seqlens.shape[0] - 1)
            d_vectors = [(each.new_zeros if is_empty else each.new_empty)(each.shape) for each in rule[:3]]
            allocate = rule.v.new_zeros if is_empty or cu_seqlens is not None else rule.v.new_empty
            d_gate, d_beta, d_parameters = _empty_gate_gradients(rule, allocate)
            if is_empty:
                d_initial = None if d_final is None else d_final.clone()
            else:
                given = rule.v.new_zeros(rule.v.shape) if d_out is None else d_out.contiguous()
                grads = Gradients._make((given, d_final, *d_vectors, d_gate, d_beta, d_initial, d_parameters))
                rule_backward_op(RuleBackwardParams(rule, ctx.settings[-1], cu_seqlens, initial, grads))
            if rule.has_raw_gate and not rule.has_channel_gates:
                d_gate, d_parameters = through_gate(rule, d_gate)
            of_gate = (None, None) if d_parameters is None else _of_parameters(rule, d_parameters)
            gradients = d_initial, *d_vectors, d_gate, through_sigmoid(rule, d_beta), *of_gate
        name = "gdn.chunk_kda" if rule.has_channel_gates else "gdn.chunk_gated_delta_rule"
        return *[None] * 4, *first_order(name, gradients, (initial, *tensors), d_out, d_final)


def _empty_gate_gradients(rule: Rule, allocate: Callable[..., Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
    """`Gradients`' gate, beta and parameters."""
    d_beta = allocate(rule.v.shape[:3], dtype=torch.float32)
    if rule.g is None or not rule.has_channel_gates:
        return allocate(d_beta.shape, dtype=torch.float32), d_beta, None
    d_parameters = d_beta.new_zeros(2, *rule.g.shape[2:]) if rule.has_raw_gate else None
    return allocate(rule.g.shape, dtype=rule.g.dtype), d_beta, d_parameters


def _of_parameters(rule: Rule, d_parameters: Tensor) -> tuple[Tensor, Tensor]:
    return d_parameters[0].sum(1) if rule.has_channel_gates else d_parameters[0], d_parameters[1]
