"""Prefill on a GPU, in its absorbed and its expanded form. Both go in passes of bounded workspace."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from nibtile.mla.common.expanded_cache import Expanded
from nibtile.mla.heuristics import EXPANDED_KEYS, expanding_is_cheaper
from nibtile.mla.params import AttentionParams, has_flat_queries
from nibtile.runtime.integers import round_up, row_passes

_WORKSPACE_BYTES, _SPLIT_BYTES = 3 * 2**28, 2**26  # of a pass, and the most that split keys add
_SHARED_BYTES = 128 * 2 + 4  # the most for an expanded key's rope features and mark


def _head_passes(params: AttentionParams, weight: Tensor, most: int) -> Iterator[tuple[AttentionParams, Tensor]]:
    """Kernels are compiled for a number of heads, so a pass takes them all or a power of two."""
    heads = len(weight)
    if most >= heads:
        yield params, weight
        return
    for some in row_passes(heads, 1, 1 << max(most, 1).bit_length() - 1):
        part = params.with_heads(some)
        lse = None if part.lse is None else part.lse.new_empty(part.lse.shape)
        yield part._replace(lse=lse), weight[some]
        if part.lse is not None and lse is not None:
            part.lse.copy_(lse)


def _by_head(rows: Tensor) -> Tensor:
    return rows.flatten(0, 1).transpose(0, 1)


def _is_far(tensor: Tensor) -> bool:
    """Whether its elements lie 2^31 or more apart. cuBLAS's batched product fails on some such views."""
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) >= 2**31


def _absorbed_pass(params: AttentionParams, weight: Tensor, attend: Callable[[AttentionParams], None]) -> None:
    (batch, queries, heads, nope), out = params.q_latent.shape, params.out
    q_nope, weight = (each.contiguous() if _is_far(each) else each for each in (params.q_latent, weight))
    absorbed = _by_head(q_nope).bmm(weight[:, :nope])
    acc = absorbed.new_empty(absorbed.shape)
    q_latent, latent_out = (each.view(heads, batch, queries, -1).permute(1, 2, 0, 3) for each in (absorbed, acc))
    attend(params._replace(q_latent=q_latent, out=latent_out))
    if has_flat_queries(out) and not _is_far(out):
        torch.bmm(acc, weight[:, nope:].mT, out=_by_head(out))
    else:
        out.copy_(acc.bmm(weight[:, nope:].mT).view(heads, batch, queries, -1).permute(1, 2, 0, 3))


def absorbed(weight: Tensor, params: AttentionParams, attend: Callable[[AttentionParams], None]) -> None:
    """`attend` is a tier's `attention`."""
    row_bytes, (requests, queries, heads) = (
        (2 * weight.shape[2] + weight.shape[1]) * weight.element_size(),
        params.out.shape[:3],
    )
    if params.addressing == "slots":  # a query's keys are gathered once for all its heads
        for some in row_passes(requests, heads * row_bytes, _WORKSPACE_BYTES):
            _absorbed_pass(params.with_requests(some), weight, attend)
        return
    for part, part_weight in _head_passes(params, weight, _WORKSPACE_BYTES // (requests * queries * row_bytes)):
        _absorbed_pass(part, part_weight, attend)


def _expanded_bytes(weight: Tensor, longest: int) -> tuple[int, int]:
    """What a request's keys take for each head, and at most for their rope features and marks."""
    keys = round_up(longest, EXPANDED_KEYS)
    return keys * weight.shape[1] * 2, keys * _SHARED_BYTES


def should_expand(tier: str, params: AttentionParams, weight: Tensor, most_queries: int, longest: int) -> bool:
    nope, value = params.q_latent.shape[3], params.out.shape[3]
    return (
        weight.element_size() == 2
        and max(nope, value, 2 * params.widths[1]) <= 256
        and sum(_expanded_bytes(weight, min(longest, params.paging.capacity))) <= _WORKSPACE_BYTES
        and expanding_is_cheaper(tier, params, most_queries, longest)
    )


def expanded(
    params: AttentionParams, weight: Tensor, longest: int, expand: Callable[..., Expanded], attend: Callable[..., None]
) -> None:
    """`expand` and `attend` are a tier's `expand_cache` and `expanded_attention`."""
    longest = min(longest, params.paging.capacity)
    head_bytes, shared_bytes = _expanded_bytes(weight, longest)
    most_heads = (_WORKSPACE_BYTES // params.requests - shared_bytes) // head_bytes
    for part, part_weight in _head_passes(params, weight, most_heads):
        for requests in row_passes(params.requests, len(part_weight) * head_bytes + shared_bytes, _WORKSPACE_BYTES):
            attend(part, expand(part, part_weight.flatten(0, 1), requests, longest))


def workspace_bound(heads: int, projected: int, latent: int, requests: int, tokens: int, longest: int) -> int:
    """In bytes, for either form in 16 bits. `projected` is nope + v."""
    by_keys = requests * round_up(longest, EXPANDED_KEYS) * (heads * projected * 2 + _SHARED_BYTES)
    return min(_WORKSPACE_BYTES, max(by_keys, tokens * heads * (2 * latent + projected) * 2)) + _SPLIT_BYTES
