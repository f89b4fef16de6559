"""What stands around the rule in a layer: a short convolution before it, and a gated norm after it."""

import math

from torch import Tensor

from nibtile.gdn.api.batch import new_batch, results_of
from nibtile.gdn.autograd.layer import Conv, Norm, normed
from nibtile.gdn.params import ConvParams, conv_op
from nibtile.runtime.autograd import distinct, wants_gradient
from nibtile.runtime.checks import FLOATS, check_choice, check_count, check_tensor
from nibtile.runtime.plans import planned

_LONGEST_WINDOW = 16


@planned
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    *,
    state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Convolve each channel with its last W inputs, never across a sequence's start.

    Args:
        x: `[B, T, D]`.
        weight: `[D, W]`, with W up to 16. The last column multiplies the present token, as in `torch.nn.Conv1d`.
        bias: `[D]`.
        residual: `[B, T, D]`, which is added last.
        initial_state: `[N, D, L]`, each sequence's L inputs before these, oldest first. L is from W - 1 to 16.
            None is zeros, with L = W.
        output_final_state: whether to return each sequence's last L inputs, in x's dtype.
        activation: None, or "silu", which is also called "swish".
        cu_seqlens: the N + 1 boundaries of packed sequences, with B = 1.
        state_indices: as in `fused_recurrent_gated_delta_rule`.
        num_accepted_tokens: the same.

    `cp_context` is refused. `backend`, `cu_seqlens_cpu` and `chunk_indices` are hints, which change nothing.

    Returns:
        The result `[B, T, D]`, with zeros in rows of no sequence, and the final states or None.
    """
    check_tensor("x", x, ("B", "T", "D"), FLOATS)
    if cp_context is not None:
        raise NotImplementedError("cp_context is not supported")
    check_choice("backend", backend, ("triton", "cuda", "mix", None))
    if residual is not None:
        check_tensor("residual", residual, x.shape, FLOATS, x.device)
        pool = {"cu_seqlens": cu_seqlens, "state_indices": state_indices, "num_accepted_tokens": num_accepted_tokens}
        out, state = causal_conv1d(x, weight, bias, None, initial_state, output_final_state, activation, **pool)  # type: ignore[arg-type]
        return (out + residual).to(x.dtype), state
    channels = x.shape[2]
    check_tensor("weight", weight, (channels, "W"), FLOATS, x.device)
    if bias is not None:
        check_tensor("bias", bias, (channels,), FLOATS, x.device)
    check_choice("activation", activation, (None, "silu", "swish"))
    kept = taps = weight.shape[1]
    if not 1 <= taps <= _LONGEST_WINDOW:
        raise ValueError(f"weight has {taps} columns, but must have from 1 to {_LONGEST_WINDOW}")
    if initial_state is not None:
        check_tensor("initial_state", initial_state, ("N", channels, "L"), FLOATS)
        kept = initial_state.shape[2]
        if not taps - 1 <= kept <= _LONGEST_WINDOW:
            raise ValueError(f"initial_state holds {kept} inputs, but must hold from {taps - 1} to {_LONGEST_WINDOW}")
    if state_indices is None and num_accepted_tokens is None and wants_gradient(x, weight, bias, initial_state):
        tensors = distinct(x, weight, bias, initial_state)
        out, *final = Conv.apply(*tensors, cu_seqlens, activation is not None, kept, output_final_state)
        return out, final[0] if final else None
    states = initial_state, output_final_state, state_indices, num_accepted_tokens
    batch = new_batch("x", x, (channels, kept), x.dtype, cu_seqlens, *states)
    conv_op(ConvParams(x, weight, bias, activation is not None, batch))
    return results_of("gdn.causal_conv1d", batch, output_final_state, x, weight, bias)


@planned
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6, activation: str = "silu"
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight * activation(gate)` over the last axis, rounded once to x's dtype.

    Args:
        x: `[..., D]`, with D up to 16,384.
        gate: of the same shape.
        weight: `[D]`. None is ones.
        activation: "silu", which is also called "swish", or "sigmoid".
    """
    check_tensor("x", x, None, FLOATS)
    if x.ndim == 0:
        raise ValueError("x has shape [], but must have [..., D]")
    check_tensor("gate", gate, x.shape, FLOATS, x.device)
    if weight is not None:
        check_tensor("weight", weight, x.shape[-1:], FLOATS, x.device)
    check_choice("activation", activation, ("silu", "swish", "sigmoid"))
    check_count("D, the last axis of x,", x.shape[-1], 2**14)
    # A gate is often a slice of a wider projection, whose tokens and heads make no single axis.
    shape = (x.shape[0], 1, x.shape[1]) if x.ndim == 2 else (math.prod(x.shape[:-2]), *(1, *x.shape)[-2:])
    check_count("the number of rows", shape[0] * shape[1])
    arguments = shape, eps, activation != "sigmoid"
    if wants_gradient(x, gate, weight):
        return Norm.apply(*distinct(x, gate, weight), *arguments)
    return normed(x, gate, weight, *arguments)
