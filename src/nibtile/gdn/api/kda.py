"""Kimi Delta Attention (KDA), the rule with a gate for each key channel. The signatures are `fla.ops.kda` 0.6's."""

from torch import Tensor

from nibtile.gdn.api.calls import Gating, checked_rule, refuse_unsupported, run_chunked, run_recurrent
from nibtile.runtime.plans import planned


@planned
def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule` with a gate for each key channel: `S = diag(exp(g)) S`.

    The other arguments and the results are the same. It is exact for any gate, so `safe_gate` is only a hint.

    Args:
        g: `[B, T, HV, K]`, in natural log. -inf clears a channel.
        use_gate_in_kernel: with x = `g + dt_bias`, take `-exp(A_log) * softplus(x)` for g.
        lower_bound: with the last, take `lower_bound * sigmoid(exp(A_log) * x)` instead. `A_log` is then optional.
        A_log: `[HV]` or `[1, 1, HV, 1]`.
        dt_bias: `[HV * K]` or `[HV, K]`. None is zeros.
    """
    refuse_unsupported(cp_context, return_intermediate_states, chunk_size)
    gating = Gating(True, use_gate_in_kernel, A_log, dt_bias, lower_bound, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    rule = checked_rule(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel, gating)
    v_first = bool(state_v_first or transpose_state_layout)
    return run_chunked(rule, q.dtype, v_first, cu_seqlens, initial_state, output_final_state)


@planned
def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
    state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_gated_delta_rule` with the gate of `chunk_kda`, for decode and short drafts."""
    gating = Gating(True, use_gate_in_kernel, A_log, dt_bias, lower_bound, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    rule = checked_rule(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel, gating)
    states = initial_state, output_final_state, state_indices, num_accepted_tokens
    return run_recurrent(rule, v.dtype, bool(state_v_first or transpose_state_layout), cu_seqlens, *states)
