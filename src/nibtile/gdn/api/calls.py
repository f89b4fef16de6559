"""What the rule's four public functions share: checking their arguments, and running the op."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nibtile.gdn.api.batch import new_batch, results_of, state_shape
from nibtile.gdn.api.solve import CHUNK_SIZES
from nibtile.gdn.autograd.rule import with_backward
from nibtile.gdn.params import Rule, RuleParams, chunked_op, recurrent_op
from nibtile.runtime.autograd import wants_gradient
from nibtile.runtime.checks import FLOATS, check_choice, check_count, check_tensor


class Gating(NamedTuple):
    """In which form g and beta are given."""

    by_channel: bool
    raw_gate: bool
    A_log: Tensor | None
    dt_bias: Tensor | None
    lower_bound: float | None
    raw_beta: bool
    doubled_beta: bool


def refuse_unsupported(cp_context: None, return_intermediate_states: bool, chunk_size: int) -> None:
    if cp_context is not None:
        raise NotImplementedError("cp_context is not supported: use nibtile.parallel.gated_delta_rule")
    if return_intermediate_states:
        raise NotImplementedError("return_intermediate_states is not supported: no chunk's state goes to memory")
    check_choice("chunk_size", chunk_size, CHUNK_SIZES)


def checked_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    l2norm: bool,
    gating: Gating,
) -> Rule:
    check_tensor("q", q, ("B", "T", "H", "K"), FLOATS)
    batch, tokens, key_heads, key_width = q.shape
    check_tensor("k", k, q.shape, FLOATS, q.device)
    check_tensor("v", v, (batch, tokens, "HV", "V"), FLOATS, q.device)
    heads = v.shape[2]
    if heads != key_heads and (key_heads == 0 or heads % key_heads):
        raise ValueError(f"v has {heads} heads, but must have a multiple of k's {key_heads}")
    if key_width == 0:
        raise ValueError("q and k have no features, but must have at least one")
    check_count("K, the last axis of q and k,", key_width, 256)
    check_count("V, the last axis of v,", v.shape[3], 1024)
    gates = (heads, key_width) if gating.by_channel else (heads,)
    if g is not None or gating.raw_gate or gating.by_channel:
        check_tensor("g", g, (batch, tokens, *gates), FLOATS, q.device)
    if beta is not None or gating.raw_beta:
        check_tensor("beta", beta, (batch, tokens, heads), FLOATS, q.device)
    A_log, dt_bias, bound = _checked_parameters(gating, gates, q.device) if gating.raw_gate else (None, None, None)
    if gating.doubled_beta and not gating.raw_beta:
        raise ValueError("allow_neg_eigval is set, but needs use_beta_sigmoid_in_kernel")
    if not q.dtype == k.dtype == v.dtype:
        q, k, v = q.float(), k.float(), v.float()
    scale = 1 / math.sqrt(key_width) if scale is None else scale
    beta_range = 2 if gating.doubled_beta else 1 if gating.raw_beta else 0
    return Rule(q, k, v, g, beta, A_log, dt_bias, scale, bool(l2norm), beta_range, bound)


def _checked_parameters(
    gating: Gating, gates: tuple[int, ...], device: torch.device
) -> tuple[Tensor | None, Tensor | None, float | None]:
    A_log, dt_bias, bound = gating.A_log, gating.dt_bias, gating.lower_bound
    if bound is not None and not -math.inf < bound <= 0:
        raise ValueError(f"lower_bound is {bound}, but must be finite and at most 0")
    if gating.by_channel and isinstance(A_log, Tensor) and A_log.shape == (1, 1, gates[0], 1):  # as Kimi stores it
        A_log = A_log[0, 0, :, 0]
    if A_log is not None or bound is None:
        check_tensor("A_log", A_log, gates[:1], FLOATS, device)
    if dt_bias is not None and getattr(dt_bias, "shape", None) != gates:
        check_tensor("dt_bias", dt_bias, (math.prod(gates),), FLOATS, device)
        dt_bias = dt_bias.unflatten(0, gates)
    if dt_bias is not None:
        check_tensor("dt_bias", dt_bias, gates, FLOATS, device)
    return A_log, dt_bias, None if bound is None else float(bound)


def run_chunked(
    rule: Rule, dtype: torch.dtype, v_first: bool, cu_seqlens: Tensor | None, initial: Tensor | None, wants_final: bool
) -> tuple[Tensor, Tensor | None]:
    if wants_gradient(*rule[:7], initial):
        return _in(dtype, *with_backward(rule, v_first, cu_seqlens, initial, wants_final, False))
    batch = new_batch("v", rule.v, state_shape(rule, v_first), torch.float32, cu_seqlens, initial, wants_final)
    chunked_op(RuleParams(rule, v_first, batch))
    return _in(dtype, batch.out, batch.final)


def run_recurrent(
    rule: Rule,
    dtype: torch.dtype,
    v_first: bool,
    cu_seqlens: Tensor | None,
    initial: Tensor | None,
    wants_final: bool,
    slots: Tensor | None,
    accepted: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    if slots is None and accepted is None and wants_gradient(*rule[:7], initial):
        return _in(dtype, *with_backward(rule, v_first, cu_seqlens, initial, wants_final, True))
    states = initial, wants_final, slots, accepted
    batch = new_batch("v", rule.v, state_shape(rule, v_first), torch.float32, cu_seqlens, *states)
    recurrent_op(RuleParams(rule, v_first, batch))
    name = "gdn.fused_recurrent_kda" if rule.has_channel_gates else "gdn.fused_recurrent_gated_delta_rule"
    return _in(dtype, *results_of(name, batch, wants_final, *rule[:7]))


def _in(dtype: torch.dtype, out: Tensor, final: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return out if out.dtype == dtype else out.to(dtype), final
