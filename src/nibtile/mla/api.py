"""The public MLA operators: check, allocate, call the op."""

from collections.abc import Callable
from typing import Any, Literal, overload

import torch
from torch import Tensor

from nibtile.mla.checks import (
    check_bound,
    check_cache,
    check_keys,
    check_queries,
    check_scale,
    check_sinks,
    check_writable,
    typed_cache,
)
from nibtile.mla.params import (
    AppendParams,
    AttentionParams,
    MergeParams,
    PrefillParams,
    append_op,
    attention_op,
    has_flat_queries,
    merge_op,
    prefill_op,
)
from nibtile.runtime.autograd import without_backward
from nibtile.runtime.checks import FLOATS, INDICES, MAX_COUNT, check_count, check_output, check_tensor
from nibtile.runtime.plans import planned


def _run(
    operator: str,
    op: Callable[[AttentionParams], None],
    inputs: tuple[Any, ...],
    indices: Tensor | None,
    topk_length: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    causal: bool,
    out: Tensor,
    return_lse: bool,
    *tracked: Tensor,
) -> Tensor | tuple[Tensor, Tensor]:
    """Call `op` on checked `inputs`, the first nine of an `AttentionParams`. Returns the operator's result."""
    lse = out.new_empty(out.shape[:-1], dtype=torch.float32) if return_lse else None
    params = AttentionParams._make((*inputs, scale, causal, False, "pages", out, lse, sinks, None))
    if indices is not None:  # each query is a request of its own, with a table of slots
        params = params.with_rows(lambda rows: rows.flatten(0, indices.ndim - 2)[:, None])
        params = params._replace(
            lengths=None if topk_length is None else topk_length.flatten(),
            table=indices.flatten(0, -2),
            cu_seqlens_q=None,
            causal=False,
            addressing="slots",
        )
    elif params.cu_seqlens_q is not None:
        params = params.with_rows(lambda rows: rows[None])
    if params.latent_scales is not None:  # Triton has no such type on some GPUs
        params = params._replace(latent_cache=params.latent_cache.view(torch.uint8))
    op(params)
    if indices is not None and out.ndim == 4 and not has_flat_queries(out):
        out.copy_(params.out.view(out.shape))

    out = without_backward(operator, out, *inputs[:5], sinks, *tracked)
    return out if lse is None else (out, without_backward(operator, lse, *inputs[:5], *tracked))


def _output(out: Tensor | None, shape: tuple[int, ...], like: Tensor) -> Tensor:
    if out is None:
        return like.new_empty(shape)
    check_output("out", out, shape, (like.dtype,), like)
    return out


@overload
def attention(
    q_latent: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    lengths: Tensor | None,
    *,
    scale: float,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    return_lse: Literal[False] = False,
    out: Tensor | None = None,
    first_key: Tensor | None = None,
    indices: Tensor | None = None,
    latent_scales: Tensor | None = None,
    sinks: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> Tensor: ...


@overload
def attention(
    q_latent: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    lengths: Tensor | None,
    *,
    scale: float,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    return_lse: Literal[True],
    out: Tensor | None = None,
    first_key: Tensor | None = None,
    indices: Tensor | None = None,
    latent_scales: Tensor | None = None,
    sinks: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...


@planned
def attention(
    q_latent: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    lengths: Tensor | None,
    *,
    scale: float,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    return_lse: bool = False,
    out: Tensor | None = None,
    first_key: Tensor | None = None,
    indices: Tensor | None = None,
    latent_scales: Tensor | None = None,
    sinks: Tensor | None = None,
    topk_length: Tensor | None = None,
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
        first_key: `[B]`. The keys before it are hidden, as left padding is. `lengths` counts them.
        indices: `[B, S, topk]` or `[tokens, topk]`, for sparse attention: the slots that each query sees, as
            `page * page_size + offset` or -1. Then `lengths`, which may be None, `block_table` and `causal` are unused.
        latent_scales: float32 `[pages, page_size, L / 128]`, which makes `latent_cache` an e4m3 one. The three
            tensors may also be the uint8 views of their bytes.
        sinks: `[H]`, a score for each head that takes its share of the softmax and has no value. So the output is
            multiplied by `sigmoid(lse - sinks)`. The log-sum-exp leaves them out.
        topk_length: `indices.shape[:-1]`, how many of each query's indices count.

    Returns:
        The output, shaped like `q_latent`, or `(output, lse)`. A row with no keys gives 0 and -inf.
    """
    check_queries("q_latent", q_latent, q_rope, "L", cu_seqlens_q is not None)
    caches = typed_cache(latent_cache, rope_cache, latent_scales, q_rope.dtype)
    inputs = q_latent, q_rope, *caches, lengths, block_table, first_key, cu_seqlens_q
    check_keys(q_rope, q_latent.shape[-1], *inputs[2:], indices, topk_length)
    check_sinks(sinks, q_rope)
    check_scale("scale", scale)
    out = _output(out, q_latent.shape, q_latent)
    sinks = None if sinks is None else sinks.contiguous()
    return _run("mla.attention", attention_op, inputs, indices, topk_length, sinks, scale, causal, out, return_lse)


@planned
def prefill(
    q_nope: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    lengths: Tensor | None,
    kv_b_weight: Tensor,
    *,
    scale: float,
    max_seqlen_q: int | None = None,
    max_length: int | None = None,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    return_lse: bool = False,
    out: Tensor | None = None,
    first_key: Tensor | None = None,
    indices: Tensor | None = None,
    latent_scales: Tensor | None = None,
    sinks: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> Any:
    """MLA attention from unabsorbed queries to per-head values, in whichever form costs less.

    The new tokens must be in the cache already. The arguments not named here are `attention`'s.

    Args:
        q_nope: `[B, S, H, nope]`, or `[tokens, H, nope]` with `cu_seqlens_q`.
        kv_b_weight: `kv_b_proj.weight`, `[H * (nope + v), L]` or `[H, nope + v, L]`.
        max_seqlen_q: the most queries of a packed request. It only guides the choice of form.
        max_length: a bound on `lengths`, by default what the table or the cache can hold. It guides the choice and
            sizes the workspace, so the result for a longer request is undefined.

    Returns:
        `[B, S, H, v]` or `[tokens, H, v]`, or `(output, lse)`.
    """
    check_queries("q_nope", q_nope, q_rope, "nope", cu_seqlens_q is not None)
    heads, nope = q_nope.shape[-2:]
    check_tensor("kv_b_weight", kv_b_weight, None, (q_nope.dtype,), q_nope.device)
    weight = kv_b_weight
    if weight.ndim == 2 and heads > 0 and weight.shape[0] % heads == 0:
        weight = weight.unflatten(0, (heads, weight.shape[0] // heads))
    if weight.ndim != 3 or weight.shape[0] != heads or weight.shape[1] <= nope or weight.shape[2] == 0:
        needed = f"[{heads} * ({nope} + v), L] or [{heads}, {nope} + v, L]"
        raise ValueError(f"kv_b_weight has shape {list(kv_b_weight.shape)}, but must have {needed}")
    caches = typed_cache(latent_cache, rope_cache, latent_scales, q_rope.dtype)
    inputs = q_nope, q_rope, *caches, lengths, block_table, first_key, cu_seqlens_q
    check_keys(q_rope, weight.shape[2], *inputs[2:], indices, topk_length)
    check_sinks(sinks, q_rope)
    check_scale("scale", scale)
    check_bound("max_seqlen_q", max_seqlen_q)
    check_bound("max_length", max_length)
    out = _output(out, (*q_nope.shape[:-1], weight.shape[1] - nope), q_nope)

    most_queries = q_nope.shape[-3] if max_seqlen_q is None or cu_seqlens_q is None else max_seqlen_q
    longest = MAX_COUNT if max_length is None else min(max_length, MAX_COUNT)

    def op(params: AttentionParams) -> None:
        if sinks is None:
            return prefill_op(PrefillParams(weight, most_queries, longest, params))
        # Here the result is narrow, so a pass over it costs little and serves both forms.
        lse = params.out.new_empty(params.out.shape[:-1], dtype=torch.float32) if params.lse is None else params.lse
        prefill_op(PrefillParams(weight, most_queries, longest, params._replace(lse=lse, sinks=None)))
        with torch.no_grad():
            params.out.mul_((lse - sinks).sigmoid_().masked_fill_(lse == -torch.inf, 0)[..., None])

    return _run("mla.prefill", op, inputs, indices, topk_length, sinks, scale, causal, out, return_lse, kv_b_weight)


@planned
def append(
    latent: Tensor,
    rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    slots: Tensor,
    *,
    latent_scales: Tensor | None = None,
) -> None:
    """Write new tokens into the cache, in place.

    Args:
        latent: `[..., L]`.
        rope: `[..., R]`.
        latent_cache: `[pages, page_size, L]`. A contiguous `[B, T, L]` cache has B pages of T tokens.
        rope_cache: the same with R features.
        slots: `[...]`, each token's `page * page_size + offset`. One of -1, or outside the pool, is skipped. Two tokens
            must not name one slot.
        latent_scales: float32 `[pages, page_size, L / 128]`, for an e4m3 `latent_cache`. The tokens are quantised.
            The three may also be uint8, and under `torch.compile` views of one buffer must be.
    """
    check_tensor("slots", slots, None, INDICES)
    check_tensor("latent", latent, (*slots.shape, "L"), FLOATS, slots.device)
    check_tensor("rope", rope, (*slots.shape, "R"), (latent.dtype,), slots.device)
    typed = typed_cache(latent_cache, rope_cache, latent_scales, rope.dtype)
    check_cache(*typed, ("pages", "page_size", latent.shape[-1]), rope.shape[-1], rope)
    check_writable(latent_cache, rope_cache, latent_scales)
    tokens = slots.numel()
    check_count("the number of tokens", tokens)
    rows = latent.reshape(tokens, latent.shape[-1]), rope.reshape(tokens, rope.shape[-1]), slots.reshape(tokens)
    append_op(AppendParams(*rows, latent_cache, rope_cache, latent_scales))
    without_backward("mla.append", latent_cache, latent)
    without_backward("mla.append", rope_cache, rope)


@planned
def merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Join the results of attention over separate sets of keys into that over them all.

    Args:
        outs: `[parts, ..., width]`.
        lses: float32 `[parts, ...]`, in natural log. Where one is infinite, its part has no keys and is not read.

    Returns:
        `(out, lse)`, without the first axis. A row with no keys in any part gives 0 and -inf.
    """
    check_tensor("lses", lses, None, (torch.float32,))
    if lses.ndim == 0:
        raise ValueError("lses has shape [], but must have [parts, ...]")
    check_tensor("outs", outs, (*lses.shape, "width"), FLOATS, lses.device)
    out, lse = outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])
    parts, rows, width = outs.shape[0], lse.numel(), outs.shape[-1]
    check_count("the number of rows", rows)
    check_count("the width", width, 2**26)
    given = outs.reshape(parts, rows, width), lses.reshape(parts, rows)
    merge_op(MergeParams(*given, out.view(rows, width), lse.view(rows)))
    return without_backward("mla.merge", out, outs, lses), without_backward("mla.merge", lse, outs, lses)
