"""The definitions, in float64, one chunk at a time."""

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
