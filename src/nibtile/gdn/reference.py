"""The definitions, in float64, one chunk or one token at a time."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor


def _chunks(tokens: int, chunk_size: int, cu_seqlens: Tensor | None) -> Iterator[slice]:
    for start, end in itertools.pairwise([0, tokens] if cu_seqlens is None else cu_seqlens.tolist()):
        for first in range(start, end, chunk_size):
            yield slice(first, min(first + chunk_size, end))


def kkt(
    k: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
) -> Tensor:
    shape = next(each.shape[:3] for each in (g, beta, k) if each is not None)
    k = k.double().repeat_interleave(shape[2] // k.shape[2], 2)
    g = k.new_zeros(shape) if g is None else g.double()
    beta = k.new_ones(shape) if beta is None else beta.double()
    out = k.new_zeros(*shape, chunk_size)
    for rows in _chunks(shape[1], chunk_size, cu_seqlens):
        keys, gate, strength = (each[:, rows].transpose(1, 2) for each in (k, g[..., None], beta[..., None]))
        block = (strength * (gate - gate.mT).clamp(-50, 50).exp() * (keys @ keys.mT)).tril(-1)
        out[:, rows, :, : block.shape[-1]] = block.transpose(1, 2)
    return out


def solve_tril(A: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
    out = torch.zeros_like(A, dtype=torch.float64)
    for rows in _chunks(A.shape[1], A.shape[3], cu_seqlens):
        size = rows.stop - rows.start
        block = A[:, rows, :, :size].double().transpose(1, 2).tril(-1)
        identity = torch.eye(size, dtype=torch.float64, device=A.device)
        out[:, rows, :, :size] = torch.linalg.solve_triangular(identity + block, identity, upper=False).transpose(1, 2)
    return out


def kkt_solve(
    k: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
) -> Tensor:
    return solve_tril(kkt(k, g, beta, cu_seqlens, chunk_size), cu_seqlens)


def cumsum(g: Tensor, chunk_size: int, reverse: bool = False, cu_seqlens: Tensor | None = None) -> Tensor:
    out = torch.zeros_like(g, dtype=torch.float64)
    for rows in _chunks(g.shape[1], chunk_size, cu_seqlens):
        chunk = g[:, rows].double()
        out[:, rows] = chunk.flip(1).cumsum(1).flip(1) if reverse else chunk.cumsum(1)
    return out


def _sequences(x: Tensor, cu_seqlens: Tensor | None) -> list[tuple[int, range]]:
    if cu_seqlens is None:
        return [(entry, range(x.shape[1])) for entry in range(len(x))]
    return [(0, range(*ends)) for ends in itertools.pairwise(cu_seqlens.tolist())]


def rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    q, k = (each.double().repeat_interleave(v.shape[2] // max(k.shape[2], 1), 2) for each in (q, k))
    if use_qk_l2norm_in_kernel:
        q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    v, decay, beta = v.double(), (g if g.ndim == 4 else g[..., None]).double().exp(), beta.double()
    sequences = _sequences(v, cu_seqlens)
    states = v.new_zeros(len(sequences), v.shape[2], k.shape[3], v.shape[3])
    states = states if initial_state is None else states + initial_state
    out, finals = torch.zeros_like(v), states.clone()
    for number, (b, tokens) in enumerate(sequences):
        state = states[number]
        for t in tokens:
            state = state * decay[b, t, :, :, None]
            update = beta[b, t, :, None, None] * (v[b, t, :, None] - k[b, t, :, None] @ state)
            state = state + k[b, t, :, :, None] * update
            out[b, t] = (q[b, t, :, None] @ state)[:, 0]
        finals[number] = state
    return out * (k.shape[3] ** -0.5 if scale is None else scale), finals


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    x, sequences = x.double(), _sequences(x, cu_seqlens)
    out = torch.zeros_like(x)
    states = x.new_zeros(len(sequences), *weight.shape) if initial_state is None else initial_state.double().clone()
    for number, (b, tokens) in enumerate(sequences):
        for t in tokens:
            window = torch.cat([states[number], x[b, t, :, None]], 1)
            out[b, t] = (window[:, -weight.shape[1] :] * weight).sum(1) + (0 if bias is None else bias)
            states[number] = window[:, 1:]
    return out if activation is None else out * out.sigmoid(), states


def norm(x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6, activation: str = "silu") -> Tensor:
    x, gate = x.double(), gate.double()
    normed = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (1 if weight is None else weight)
    return normed * gate.sigmoid() * (1 if activation == "sigmoid" else gate)
