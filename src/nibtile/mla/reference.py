"""The definition, in float64, one request at a time."""

import torch
from torch import Tensor


def attention(
    q_latent: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    lengths: Tensor,
    *,
    scale: float,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, for lengths and pages that are in range."""
    out = q_latent.new_zeros(q_latent.shape, dtype=torch.float64)
    lse = out.new_full(out.shape[:-1], -torch.inf)
    for request, length in enumerate(lengths.tolist()):
        rows = request if cu_seqlens_q is None else slice(*cu_seqlens_q[request : request + 2].tolist())
        keys, page_size = torch.arange(length, device=out.device), latent_cache.shape[1]
        at = (request, keys) if block_table is None else (block_table[request, keys // page_size], keys % page_size)
        latent, rope = latent_cache[at].double(), rope_cache[at].double()
        scores = scale * (q_latent[rows].double() @ latent.T + q_rope[rows].double() @ rope.T)
        if causal:
            positions = torch.arange(length - len(scores), length, device=out.device)
            scores = scores.masked_fill(keys > positions[:, None, None], -torch.inf)
        lse[rows] = scores.logsumexp(-1)
        out[rows] = scores.softmax(-1).masked_fill(lse[rows][..., None] == -torch.inf, 0) @ latent
    return out, lse
