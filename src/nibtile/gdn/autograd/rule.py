"""Autograd's view of the rule."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from nibtile.gdn.api.batch import new_batch, state_shape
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
        settings: tuple[float, bool, int, bool],
        wants_final: bool,
        recurrent: bool,
        cu_seqlens: Tensor | None,
        initial: Tensor | None,
        *tensors: Tensor | None,
    ) -> tuple[Tensor, ...]:
        rule, v_first = Rule._make((*tensors, *settings[:3])), settings[3]
        batch = new_batch("v", rule.v, state_shape(rule, v_first), torch.float32, cu_seqlens, initial, wants_final)
        (recurrent_op if recurrent else chunked_op)(RuleParams(rule, v_first, batch))
        ctx.settings = settings
        keep_for_backward(ctx, *tensors, initial, cu_seqlens)
        spare_zeros(ctx)
        return (batch.out,) if batch.final is None else (batch.out, batch.final)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_final: Tensor | None = None) -> tuple[Tensor | None, ...]:
        *tensors, initial, cu_seqlens = ctx.saved_tensors
        rule = Rule(*tensors, *ctx.settings[:3])
        with as_forward(ctx):
            d_initial = None if initial is None else initial.new_empty(initial.shape, dtype=torch.float32)
            is_empty = 0 in (rule.v.numel(), 1 if cu_seqlens is None else cu_seqlens.shape[0] - 1)
            d_vectors = [(each.new_zeros if is_empty else each.new_empty)(each.shape) for each in rule[:3]]
            allocate = rule.v.new_zeros if is_empty or cu_seqlens is not None else rule.v.new_empty
            d_gate, d_beta = (allocate(rule.v.shape[:3], dtype=torch.float32) for _ in range(2))
            if is_empty:
                d_initial = None if d_final is None else d_final.clone()
            else:
                given = rule.v.new_zeros(rule.v.shape) if d_out is None else d_out.contiguous()
                grads = Gradients._make((given, d_final, *d_vectors, d_gate, d_beta, d_initial))
                rule_backward_op(RuleBackwardParams(rule, ctx.settings[3], cu_seqlens, initial, grads))
            d_g, d_A_log, d_dt_bias = _through_gate(rule, d_gate)
            gradients = d_initial, *d_vectors, d_g, _through_sigmoid(rule, d_beta), d_A_log, d_dt_bias
        return *[None] * 4, *first_order("gdn.chunk_gated_delta_rule", gradients, (initial, *tensors), d_out, d_final)


def _through_gate(rule: Rule, d_gate: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Where the gate's gradient is zero, its input may be unused memory or infinite."""
    if rule.A_log is None or rule.g is None:
        return d_gate, None, None
    raw = (rule.g.float() if rule.dt_bias is None else rule.g.float() + rule.dt_bias).where(d_gate != 0, 0)
    d_softplus = d_gate * -rule.A_log.float().exp()
    d_raw = d_softplus * raw.sigmoid()
    return d_raw, (d_softplus * softplus(raw)).sum((0, 1)), d_raw.sum((0, 1))


def _through_sigmoid(rule: Rule, d_beta: Tensor) -> Tensor:
    if not rule.beta_range or rule.beta is None:
        return d_beta
    raw = rule.beta.float().where(d_beta != 0, 0)
    return d_beta * rule.beta_range * raw.sigmoid() * (-raw).sigmoid()
