"""The public MLA operators: check, allocate, call the op."""

from typing import Literal, overload

import torch
from torch import Tensor

from nibtile.runtime.checks import FLOATS, INDICES, check_boundaries, check_count, check_output, check_tensor
from nibtile.runtime.library import define_op, without_backward

# Beyond `attention`'s contract, the op serves the adapters:
# - every feature axis may be two axes, `[..., width / lanes, lanes]`;
# - with `slab_page_size` above 0, the caches are `[B, T, ...]` and the table names pages of a request's own slab;
# - with `right_padded`, a request shorter than S has its queries in its first rows.
# Packed queries come with a batch axis of 1, and `lse` is contiguous.
attention_op = define_op(
    "mla",
    "attention",
    "Tensor q_latent, Tensor q_rope, Tensor latent_cache, Tensor rope_cache, Tensor lengths, Tensor? block_table, "
    "Tensor? cu_seqlens_q, float scale, bool causal, bool right_padded, int slab_page_size, "
    "Tensor(a!) out, Tensor(b!)? lse",
)


@overload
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
    return_lse: Literal[False] = False,
    out: Tensor | None = None,
) -> Tensor: ...


@overload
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
    return_lse: Literal[True],
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...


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
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Absorbed MLA attention: `softmax(scale * (q_latent . latent + q_rope . rope)) @ latent`.

    Args:
        q_latent: `[B, S, H, L]`, or `[tokens, H, L]` with `cu_seqlens_q`.
        q_rope: the same with R features. R may be 0.
        latent_cache: `[pages, page_size, L]` with `block_table`, and `[B, T, L]` without.
        rope_cache: the same with R features. The two caches may be views of one tensor.
        lengths: `[B]`, each request's keys, the new tokens included. Clamped to what the cache can hold.
        scale: the model's softmax scale.
        block_table: `[B, max_pages]`. Keys on a page that is not in the pool are left out.
        cu_seqlens_q: the B + 1 boundaries of packed queries.
        causal: query i of S sees keys 0 to length - S + i.
        return_lse: also return the float32 natural log-sum-exp of the scaled scores, `q_latent.shape[:-1]`.
        out: where to write the result.

    Returns:
        The output, shaped like `q_latent`, or `(output, lse)`. A row with no keys gives 0 and -inf.
    """
    check_tensor("q_latent", q_latent, ("B", "S", "H", "L") if cu_seqlens_q is None else ("tokens", "H", "L"), FLOATS)
    device, dtypes, rows, latent_width = q_latent.device, (q_latent.dtype,), q_latent.shape[:-1], q_latent.shape[-1]
    check_tensor("q_rope", q_rope, (*rows, "R"), dtypes, device)
    if latent_width == 0:
        raise ValueError(f"q_latent has shape {list(q_latent.shape)}, but must have at least one feature")
    if cu_seqlens_q is None:
        batch = rows[0]
    else:
        check_boundaries("cu_seqlens_q", cu_seqlens_q, device)
        batch = cu_seqlens_q.shape[0] - 1
    check_tensor("lengths", lengths, (batch,), INDICES, device)
    if block_table is None:
        check_tensor("latent_cache", latent_cache, (batch, "T", latent_width), dtypes, device)
        check_count("the cache's length", latent_cache.shape[1])
    else:
        check_tensor("latent_cache", latent_cache, ("pages", "page_size", latent_width), dtypes, device)
        check_tensor("block_table", block_table, (batch, "max_pages"), INDICES, device)
        if latent_cache.shape[1] == 0:
            raise ValueError(f"latent_cache has shape {list(latent_cache.shape)}, but a page must hold a token")
        check_count("max_pages * page_size", block_table.shape[1] * latent_cache.shape[1])
    check_tensor("rope_cache", rope_cache, (*latent_cache.shape[:2], q_rope.shape[-1]), dtypes, device)
    check_count("the number of queries times heads", q_latent.numel() // latent_width)
    if not isinstance(scale, (float, int)):
        raise TypeError(f"scale is a {type(scale).__name__}, but must be a number")
    if out is None:
        out = q_latent.new_empty(q_latent.shape)
    else:
        check_output("out", out, q_latent.shape, dtypes, q_latent)

    lse = q_latent.new_empty(rows, dtype=torch.float32) if return_lse else None
    if cu_seqlens_q is None:
        queries, results = (q_latent, q_rope), (out, lse)
    else:
        queries, results = (q_latent[None], q_rope[None]), (out[None], None if lse is None else lse[None])
    attention_op(
        *queries, latent_cache, rope_cache, lengths, block_table, cu_seqlens_q, scale, causal, False, 0, *results
    )

    inputs = q_latent, q_rope, latent_cache, rope_cache
    out = without_backward("mla.attention", out, *inputs)
    return out if lse is None else (out, without_backward("mla.attention", lse, *inputs))
