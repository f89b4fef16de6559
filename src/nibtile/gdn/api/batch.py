"""The arguments that say which tokens form a sequence, and where its state is."""

import torch
from torch import Tensor

from nibtile.gdn.params import Batch, Rule
from nibtile.runtime.autograd import without_backward
from nibtile.runtime.checks import FLOATS, INDICES, check_boundaries, check_count, check_output, check_tensor


def check_tokens(name: str, value: Tensor, cu_seqlens: Tensor | None) -> int:
    """Returns the number of sequences."""
    check_count("the number of tokens", value.shape[0] * value.shape[1])
    if cu_seqlens is None:
        return value.shape[0]
    check_boundaries("cu_seqlens", cu_seqlens, value.device)
    if value.shape[0] != 1:
        raise ValueError(f"{name} has a batch of {value.shape[0]}, but must have 1 with cu_seqlens")
    return cu_seqlens.shape[0] - 1


def new_batch(
    name: str,
    like: Tensor,
    state_shape: tuple[int, ...],
    state_dtype: torch.dtype,
    cu_seqlens: Tensor | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
) -> Batch:
    """Check the arguments, and allocate a result of `like`'s shape and any new states."""
    sequences = check_tokens(name, like, cu_seqlens)
    check_count("the number of sequences", sequences, 2**20)
    if num_accepted_tokens is not None:
        check_tensor("num_accepted_tokens", num_accepted_tokens, (sequences,), INDICES, like.device)
        if getattr(state_indices, "ndim", 0) != 2:
            raise ValueError("num_accepted_tokens is given, so state_indices must have shape [N, drafts]")
    if state_indices is None:
        if initial_state is not None:
            check_tensor("initial_state", initial_state, (sequences, *state_shape), FLOATS, like.device)
        final = like.new_empty((sequences, *state_shape), dtype=state_dtype) if output_final_state else None
        return Batch(cu_seqlens, initial_state, None, None, like.new_empty(like.shape), final)

    if initial_state is None:
        raise ValueError("state_indices is given, so initial_state must be the pool of states, but it is None")
    check_output("initial_state", initial_state, ("slots", *state_shape), FLOATS, like)
    has_drafts = getattr(state_indices, "ndim", 0) == 2
    shape: tuple[int | str, ...] = (sequences, "drafts") if has_drafts else (sequences,)
    check_tensor("state_indices", state_indices, shape, INDICES, like.device)
    if has_drafts and state_indices.shape[1] < (least := max(like.shape[1], 1) if cu_seqlens is None else 1):
        raise ValueError(f"state_indices has {state_indices.shape[1]} columns, but must have at least {least}")
    return Batch(cu_seqlens, None, state_indices, num_accepted_tokens, like.new_empty(like.shape), initial_state)


def results_of(
    operator: str, batch: Batch, output_final_state: bool, *inputs: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    out = without_backward(operator, batch.out, *inputs, batch.source)
    final = None if batch.final is None else without_backward(operator, batch.final, *inputs, batch.initial)
    return out, final if output_final_state else None


def state_shape(rule: Rule, v_first: bool) -> tuple[int, ...]:
    (heads, value_width), key_width = rule.v.shape[2:], rule.k.shape[3]
    return (heads, value_width, key_width) if v_first else (heads, key_width, value_width)
