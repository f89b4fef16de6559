"""The activations of the gate and of beta in PyTorch, and the gradients through them."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from nibtile.gdn.params import Rule


def _rate(rule: Rule) -> Tensor | float:
    if rule.A_log is None:
        return 1.0
    return (rule.A_log[:, None] if rule.has_channel_gates else rule.A_log).float().exp()


def _biased(rule: Rule, given: Tensor) -> Tensor:
    return given if rule.dt_bias is None else given + rule.dt_bias


def log_gate(rule: Rule, given: Tensor) -> Tensor:
    """From some tokens of g, in float32."""
    if rule.lower_bound is not None:
        return rule.lower_bound * (_rate(rule) * _biased(rule, given)).sigmoid()
    return -_rate(rule) * softplus(_biased(rule, given)) if rule.has_raw_gate else given


def through_gate(rule: Rule, d_gate: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of a raw g, and `Gradients.parameters`. Where `d_gate` is zero, g may be unused or infinite."""
    assert rule.g is not None
    raw, rate = _biased(rule, rule.g.float()).where(d_gate != 0, 0), _rate(rule)
    if rule.lower_bound is None:
        d_softplus = d_gate * -rate
        d_raw, d_log_rate = d_softplus * raw.sigmoid(), d_softplus * softplus(raw)
    else:
        d_raw = d_gate * (rule.lower_bound * rate) * (rate * raw).sigmoid() * (-rate * raw).sigmoid()
        d_log_rate = d_raw * raw.where(d_raw != 0, 0)
    return d_raw, torch.stack([d_log_rate.sum((0, 1)), d_raw.sum((0, 1))])


def through_sigmoid(rule: Rule, d_beta: Tensor) -> Tensor:
    if not rule.beta_range or rule.beta is None:
        return d_beta
    raw = rule.beta.float().where(d_beta != 0, 0)
    return d_beta * rule.beta_range * raw.sigmoid() * (-raw).sigmoid()
