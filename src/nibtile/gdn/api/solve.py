"""The chunk solve, fused and in steps."""

import torch
from torch import Tensor

from nibtile.gdn.api.batch import check_tokens
from nibtile.gdn.params import CumsumParams, KktParams, SolveTrilParams, cumsum_op, kkt_op, solve_tril_op
from nibtile.runtime.autograd import without_backward
from nibtile.runtime.checks import FLOATS, check_choice, check_tensor
from nibtile.runtime.plans import planned

CHUNK_SIZES = (16, 32, 64)
_CUMSUM_CHUNK_SIZES = tuple(2**power for power in range(11))
# flash-linear-attention's names, and whether each asks for float32's accuracy.
_PRECISIONS = {None: False, "tf32": False, "ieee": True, "tf32x3": True, "bf16x3": True}
_METHODS = {None: False, "recursive_doubling": False, "forward_substitution": True}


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
    chunk_indices: Tensor | None = None,
    use_graph: bool = False,
) -> Tensor:
    """Each chunk's A: `beta_i * exp(clamp(g_i - g_j, -50, 50)) * <k_i, k_j>` for i > j, and 0 elsewhere.

    The arguments and the result's layout are those of `chunk_gated_delta_rule_fwd_kkt_solve`. The last two are hints,
    which change nothing: chunks follow from `cu_seqlens`, on the device.
    """
    out = _kkt(k, g, beta, cu_seqlens, chunk_size, output_dtype, solve=False)
    return without_backward("gdn.chunk_scaled_dot_kkt_fwd", out, k, g, beta)


@planned
def solve_tril(
    A: Tensor,
    cu_seqlens: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    *,
    chunk_indices: Tensor | None = None,
    dot_precision: str | None = None,
    method: str | None = None,
    use_graph: bool = False,
) -> Tensor:
    """Each chunk's (I + A)^-1, from `A [B, T, HV, chunk_size]`. Only entries below the diagonal are read.

    A `dot_precision` or `method` that is exact in flash-linear-attention has a 16-bit result solved in float32.
    """
    if isinstance(output_dtype, Tensor):
        raise TypeError("output_dtype, the third argument, is a tensor: pass chunk_indices by its name")
    check_choice("dot_precision", dot_precision, tuple(_PRECISIONS))
    check_choice("method", method, tuple(_METHODS))
    check_tensor("A", A, ("B", "T", "HV", "chunk_size"), FLOATS)
    check_choice("chunk_size, the last axis of A,", A.shape[3], CHUNK_SIZES)
    check_tokens("A", A, cu_seqlens)
    dtype = _output_dtype(output_dtype, A)
    out = A.new_empty(A.shape, dtype=torch.float32 if _PRECISIONS[dot_precision] or _METHODS[method] else dtype)
    solve_tril_op(SolveTrilParams(A, cu_seqlens, out))
    return without_backward("gdn.solve_tril", out if out.dtype == dtype else out.to(dtype), A)


@planned
def chunk_local_cumsum(
    g: Tensor,
    chunk_size: int,
    reverse: bool = False,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    chunk_indices: Tensor | None = None,
    use_graph: bool = False,
) -> Tensor:
    """The running sum of `g [B, T, HV]` or `[B, T, HV, D]` within each chunk, from its end if `reverse`, times `scale`.

    `chunk_size` is a power of two up to 1,024. The last two arguments are hints, which change nothing.
    """
    check_tensor("g", g, ("B", "T", "HV", "D")[: 4 if getattr(g, "ndim", 0) > 3 else 3], FLOATS)
    check_choice("chunk_size", chunk_size, _CUMSUM_CHUNK_SIZES)
    check_tokens("g", g, cu_seqlens)
    out = g.new_empty(g.shape, dtype=_output_dtype(output_dtype, g))
    gates, sums = (g, out) if g.ndim == 3 else (g.flatten(2), out.flatten(2))
    cumsum_op(CumsumParams(gates, cu_seqlens, chunk_size, reverse, 1.0 if scale is None else scale, sums))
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
