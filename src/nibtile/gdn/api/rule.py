"""The whole rule, with flash-linear-attention 0.6's signatures."""

from torch import Tensor

from nibtile.gdn.api.calls import Gating, checked_rule, refuse_unsupported, run_chunked, run_recurrent
from nibtile.runtime.plans import planned


@planned
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule over long sequences, a chunk of tokens at a time.

    For each value head and token: `S *= exp(g); S += k (beta * (v - S^T k))^T; o = scale * S^T q`.

    Args:
        q: queries `[B, T, H, K]`, with K up to 256.
        k: keys of the same shape.
        v: values `[B, T, HV, V]`, with HV a multiple of H and V up to 1,024.
        g: each token's gate `[B, T, HV]`, in natural log. None is no gate.
        beta: write strengths `[B, T, HV]`. None is ones.
        scale: `K ** -0.5` by default.
        initial_state: `[N, HV, K, V]` for the N sequences. None is zeros.
        output_final_state: whether to return the states after the last token, new and in float32.
        use_qk_l2norm_in_kernel: take `x / sqrt(sum(x ** 2) + 1e-6)` for q and for k.
        use_beta_sigmoid_in_kernel: take `sigmoid(beta)` for beta.
        allow_neg_eigval: with the last, take `2 * sigmoid(beta)`.
        state_v_first: states are `[N, HV, V, K]`. Its older name is `transpose_state_layout`.
        cu_seqlens: the N + 1 boundaries of packed sequences, with B = 1.
        use_gate_in_kernel: take `-exp(A_log) * softplus(g + dt_bias)` for g. Both are `[HV]`; the bias is optional.

    If q, k and v differ in dtype, the rule runs in float32, and the result has q's dtype.
    `cp_context` and `return_intermediate_states` are refused. The other arguments are hints, which change nothing.

    Returns:
        The result `[B, T, HV, V]`, with zeros in rows of no sequence, and the final states or None. Both pass gradients
        to every floating-point tensor.
    """
    refuse_unsupported(cp_context, return_intermediate_states, chunk_size)
    gating = Gating(False, use_gate_in_kernel, A_log, dt_bias, None, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    rule = checked_rule(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel, gating)
    v_first = bool(state_v_first or transpose_state_layout)
    return run_chunked(rule, q.dtype, v_first, cu_seqlens, initial_state, output_final_state)


@planned
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
    state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule a token at a time, for decode and short drafts.

    The arguments and results are those of `chunk_gated_delta_rule`. `gk` and `gv` are refused, and the result
    has v's dtype. For serving:

    Args:
        state_indices: slots in `initial_state`, which is then a pool that is updated in place, and is the state that
            comes back. With `[N]`, a sequence reads its slot and leaves its last state there. With `[N, drafts]`, the
            state after its token t goes to the slot in column t. A sequence that would read slot -1 is skipped, and
            gives zeros. Two sequences must not name one slot. A call with a pool has no backward.
        num_accepted_tokens: `[N]`, with drafts. A sequence reads the slot in this column less one. None is ones.
    """
    if gk is not None or gv is not None:
        name, advice = ("gv", "") if gk is None else ("gk", "fused_recurrent_kda takes one for each key channel; ")
        raise NotImplementedError(f"{name}, a gate for each feature, is not supported; {advice}pass beta by its name")
    gating = Gating(False, use_gate_in_kernel, A_log, dt_bias, None, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    rule = checked_rule(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel, gating)
    states = initial_state, output_final_state, state_indices, num_accepted_tokens
    return run_recurrent(rule, v.dtype, bool(state_v_first or transpose_state_layout), cu_seqlens, *states)
