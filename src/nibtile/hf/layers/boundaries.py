"""Where packed sequences start, from `position_ids` or from `cu_seq_lens_q`, and positions that say the same."""

from collections.abc import Callable

import torch
from torch import Tensor

# An argument for MLA layers beside recurrent ones, where a mask or a jump in the positions cuts attention alone.
LATENT_BOUNDARIES = "cu_seq_lens_latent"


def breaks(positions: Tensor) -> Tensor:
    """Where transformers' masks start a sequence, in `positions [B, T]`: wherever they do not count on by one."""
    return positions.diff(prepend=positions[:, :1]) != 1


def restarts(positions: Tensor) -> Tensor:
    """Where `positions [B, T]` start again, and do not merely jump forward or stand still.

    A multimodal model's `[3, B, T]` do all that inside an image, so they must return to their least.
    """
    is_least = positions == positions.amin(-1, keepdim=True)
    is_first = torch.arange(positions.shape[-1], device=positions.device) == 0
    if positions.ndim == 3:
        return is_least.all(0) | is_first
    steps = positions.diff(prepend=positions[:, :1])
    return (steps < 0) | ((steps == 0) & is_least) | is_first


def boundaries_at(starts: Tensor) -> Tensor:
    """Counted over all the rows, laid end to end."""
    boundaries = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0].int()
    torch._check(boundaries.shape[0] >= 2)
    torch._check(boundaries.shape[0] <= 2**20)
    return boundaries


def counts_within(boundaries: Tensor, shape: torch.Size) -> Tensor:
    """`[B, T]`: each token's place in its sequence, and 0 past the last."""
    tokens = torch.arange(shape[0] * shape[1], device=boundaries.device)
    counts = tokens - boundaries[torch.searchsorted(boundaries, tokens, right=True) - 1]
    return counts.where(tokens < boundaries[-1], 0).view(shape)


def refuse_if_any(found: Tensor, message: Callable[[], str]) -> None:
    """torch 2.11 compiles the check only if `message` has no closure."""
    if torch.compiler.is_compiling():  # a graph can only assert
        torch._check(found.flatten().nonzero().shape[0] == 0, message)
    elif found.any():
        raise ValueError(message())
