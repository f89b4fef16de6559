"""The chunk solve: many chunks and all heads at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nibtile.gdn.params import CumsumParams, KktParams, SolveTrilParams
from nibtile.gdn.tiers.torch.sequences import boundaries_of, gather
from nibtile.runtime.varlen import Tiles, cut_tiles

_PASS_ELEMENTS = 2**22  # in the widest temporary of one pass


def kkt(params: KktParams) -> None:
    k, g, beta, cu_seqlens, solve, out = params
    heads, chunk_size = out.shape[2:]
    for chunks in _passes(out, cu_seqlens, chunk_size, heads * max(k.shape[3], chunk_size)):
        keys = gather(k, chunks.rows, chunks.live).transpose(1, 2).contiguous()
        lower = (keys @ keys.mT).repeat_interleave(heads // k.shape[2], 1)
        if g is not None:
            gate = gather(g, chunks.rows, chunks.live).mT
            lower *= (gate[..., :, None] - gate[..., None, :]).clamp_(-50, 50).exp_()
        if beta is not None:
            lower *= gather(beta, chunks.rows, chunks.live).mT[..., None]
        _store(_invert(lower) if solve else lower.tril_(-1), chunks, out)


def solve_tril(params: SolveTrilParams) -> None:
    A, cu_seqlens, out = params
    heads, chunk_size = out.shape[2:]
    for chunks in _passes(out, cu_seqlens, chunk_size, heads * chunk_size):
        _store(_invert(gather(A, chunks.rows, chunks.live).transpose(1, 2)), chunks, out)


def cumsum(params: CumsumParams) -> None:
    g, cu_seqlens, chunk_size, reverse, scale, out = params
    for chunks in _passes(out, cu_seqlens, chunk_size, g.shape[2]):
        gate = gather(g, chunks.rows, chunks.live)
        sums = gate.flip(1).cumsum(1).flip(1) if reverse else gate.cumsum(1)
        chunks.add_into(out.flatten(0, 1), sums * scale)


def _passes(out: Tensor, cu_seqlens: Tensor | None, chunk_size: int, token_elements: int) -> Iterator[Tiles]:
    """Zero `out`, and yield its chunks in groups."""
    if out.zero_().numel() == 0:
        return
    chunks = cut_tiles(boundaries_of(cu_seqlens, out), out.shape[0] * out.shape[1], chunk_size)
    step = max(1, _PASS_ELEMENTS // (chunk_size * token_elements))
    for start in range(0, len(chunks.rows), step):
        part = chunks.part(start, step)
        yield part._replace(owned=part.live)  # rows in no sequence stay zero


def _invert(lower: Tensor) -> Tensor:
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower.tril(-1), identity, upper=False, unitriangular=True).tril_()


def _store(blocks: Tensor, chunks: Tiles, out: Tensor) -> None:
    chunks.add_into(out.flatten(0, 1), blocks.transpose(1, 2))
