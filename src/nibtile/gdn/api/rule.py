"""The whole rule, with flash-linear-attention 0.6's signatures."""

import math

import torch
from torch import Tensor

from nibtile.gdn.api.batch import new_batch, results_of, state_shape
from nibtile.gdn.api.solve import CHUNK_SIZES
from nibtile.gdn.autograd.rule import with_backward
from nibtile.gdn.params import Rule, RuleParams, chunked_op, recurrent_op
from nibtile.runtime.autograd import wants_gradient
from nibtile.runtime.checks import FLOATS, check_choice, check_count, check_tensor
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
    if cp_context is not None:
        raise NotImplementedError("cp_context is not supported")
    if return_intermediate_states:
        raise NotImplementedError("return_intermediate_states is not supported: no chunk's state goes to memory")
    check_choice("chunk_size", chunk_size, CHUNK_SIZES)
    gate_options = use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval
    rule = _checked(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel, *gate_options)
    v_first = bool(state_v_first or transpose_state_layout)
    if wants_gradient(*rule[:7], initial_state):
        return _in(q.dtype, *with_backward(rule, v_first, cu_seqlens, initial_state, output_final_state, False))
    batch = new_batch(
        "v", rule.v, state_shape(rule, v_first), torch.float32, cu_seqlens, initial_state, output_final_state
    )
    chunked_op(RuleParams(rule, v_first, batch))
    return _in(q.dtype, batch.out, batch.final)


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
        name = "gv" if gk is None else "gk"
        raise NotImplementedError(f"{name}, a gate for each feature, is not supported; pass beta by its name")
    v_first = bool(state_v_first or transpose_state_layout)

    gate_options = use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval
    rule = _checked(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel, *gate_options)
    if state_indices is None and num_accepted_tokens is None and wants_gradient(*rule[:7], initial_state):
        return _in(v.dtype, *with_backward(rule, v_first, cu_seqlens, initial_state, output_final_state, True))
    states = initial_state, output_final_state, state_indices, num_accepted_tokens
    batch = new_batch("v", rule.v, state_shape(rule, v_first), torch.float32, cu_seqlens, *states)
    recurrent_op(RuleParams(rule, v_first, batch))
    return _in(v.dtype, *results_of("gdn.fused_recurrent_gated_delta_rule", batch, output_final_state, *rule[:7]))


def _in(dtype: torch.dtype, out: Tensor, final: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return out if out.dtype == dtype else out.to(dtype), final


def _checked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    l2norm: bool,
    raw_gate: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    raw_beta: bool,
    doubled_beta: bool,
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
    for name, gate, is_raw in (("g", g, raw_gate), ("beta", beta, raw_beta)):
        if gate is not None or is_raw:
            check_tensor(name, gate, (batch, tokens, heads), FLOATS, q.device)
    if raw_gate:
        check_tensor("A_log", A_log, (heads,), FLOATS, q.device)
        if dt_bias is not None:
            check_tensor("dt_bias", dt_bias, (heads,), FLOATS, q.device)
    else:
        A_log = dt_bias = None
    if doubled_beta and not raw_beta:
        raise ValueError("allow_neg_eigval is set, but needs use_beta_sigmoid_in_kernel")
    if not q.dtype == k.dtype == v.dtype:
        q, k, v = q.float(), k.float(), v.float()
    scale = 1 / math.sqrt(key_width) if scale is None else scale
    return Rule(q, k, v, g, beta, A_log, dt_bias, scale, bool(l2norm), 2 if doubled_beta else 1 if raw_beta else 0)
