"""The chunk solve, fused and in steps."""

import torch
from torch import Tensor

from nibtile.gdn.api.batch import check_tokens
from nibtile.gdn.params import CumsumParams, KktParams, SolveTrilParams, cumsum_op, kkt_op, solve_tril_op
from nibtile.runtime.autograd import without_backward
from nibtile.runtime.checks import FLOATS, check_choice, check_tensor
from nibtile.runtime.plans import planned

CHUNK_SIZES = (16, 32, 64)


@planned
def chunk_gated_delta_rule_fwd_kkt_solve(
    k: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """`solve_tril(chunk_scaled_dot_kkt_fwd(...))` in one launch: each chunk's (I + A)^-1.

    Args:
        k: keys `[B, T, H, K]`.
        g: the gate `[B, T, HV]`, in natural log and already summed within each chunk. None is no gate.
        beta: write strengths `[B, T, HV]`, with HV a multiple of H. None is ones.
        cu_seqlens: the N + 1 boundaries of packed sequences, with B = 1. Chunks restart at each one.
        chunk_size: 16, 32 or 64.
        output_dtype: k's by default.

    Returns:
        `[B, T, HV, chunk_size]`, where row t holds its row of its chunk's inverse. Rows in no sequence are zeros.
    """
    out = _kkt(k, g, beta, cu_seqlens, chunk_size, output_dtype, solve=True)
    return without_backward("gdn.chunk_gated_delta_rule_fwd_kkt_solve", out, k, g, beta)


@planned
def chunk_scaled_dot_kkt_fwd(
    k: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    output_dtype: torch.dtype | None = torch.float32,
) -> Tensor:
    """Each chunk's A: `beta_i * exp(clamp(g_i - g_j, -50, 50)) * <k_i, k_j>` for i > j, and 0 elsewhere.

    The arguments and the result's layout are those of `chunk_gated_delta_rule_fwd_kkt_solve`.
    """
    out = _kkt(k, g, beta, cu_seqlens, chunk_size, output_dtype, solve=False)
    return without_backward("gdn.chunk_scaled_dot_kkt_fwd", out, k, g, beta)


@planned
def solve_tril(A: Tensor, cu_seqlens: Tensor | None = None, output_dtype: torch.dtype | None = torch.float32) -> Tensor:
    """Each chunk's (I + A)^-1, from `A [B, T, HV, chunk_size]`. Only entries below the diagonal are read."""
    check_tensor("A", A, ("B", "T", "HV", "chunk_size"), FLOATS)
    check_choice("chunk_size, the last axis of A,", A.shape[3], CHUNK_SIZES)
    check_tokens("A", A, cu_seqlens)
    out = A.new_empty(A.shape, dtype=_output_dtype(output_dtype, A))
    solve_tril_op(SolveTrilParams(A, cu_seqlens, out))
    return without_backward("gdn.solve_tril", out, A)


@planned
def chunk_local_cumsum(
    g: Tensor,
    chunk_size: int,
    reverse: bool = False,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
) -> Tensor:
    """The running sum of `g [B, T, HV]` within each chunk, from its end if `reverse`, times `scale`."""
    check_tensor("g", g, ("B", "T", "HV"), FLOATS)
    check_choice("chunk_size", chunk_size, CHUNK_SIZES)
    check_tokens("g", g, cu_seqlens)
    out = g.new_empty(g.shape, dtype=_output_dtype(output_dtype, g))
    cumsum_op(CumsumParams(g, cu_seqlens, chunk_size, reverse, 1.0 if scale is None else scale, out))
    return without_backward("gdn.chunk_local_cumsum", out, g)


def _kkt(
    k: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    cu_seqlens: Tensor | None,
    chunk_size: int,
    output_dtype: torch.dtype | None,
    solve: bool,
) -> Tensor:
    check_tensor("k", k, ("B", "T", "H", "K"), FLOATS)
    check_choice("chunk_size", chunk_size, CHUNK_SIZES)
    batch, tokens, key_heads, _ = k.shape
    heads = None
    for name, gate in (("g", g), ("beta", beta)):
        if gate is not None:
            check_tensor(name, gate, (batch, tokens, "HV" if heads is None else heads), FLOATS, k.device)
            heads = gate.shape[2]
            if heads != key_heads and (key_heads == 0 or heads % key_heads):
                raise ValueError(f"{name} has {heads} heads, but must have a multiple of k's {key_heads}")
    check_tokens("k", k, cu_seqlens)
    shape = batch, tokens, key_heads if heads is None else heads, chunk_size
    out = k.new_empty(shape, dtype=_output_dtype(output_dtype, k))
    kkt_op(KktParams(k, g, beta, cu_seqlens, solve, out))
    return out


def _output_dtype(output_dtype: torch.dtype | None, default: Tensor) -> torch.dtype:
    if output_dtype is None:
        return default.dtype
    check_choice("output_dtype", output_dtype, FLOATS)
    return output_dtype
