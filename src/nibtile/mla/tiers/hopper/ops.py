"""Which calls the Hopper kernels take."""

import math

from torch import Tensor

from nibtile.mla.common import forms, radix_select
from nibtile.mla.common.features import is_vectorizable, lanes_of
from nibtile.mla.common.index_passes import in_passes
from nibtile.mla.params import AttentionParams, IndexParams, PrefillParams
from nibtile.mla.tiers.hopper import index_scores
from nibtile.mla.tiers.hopper.expanded.attention import expanded_attention
from nibtile.mla.tiers.hopper.expanded.expansion import expand_cache
from nibtile.mla.tiers.hopper.heuristics import hopper_tiles
from nibtile.mla.tiers.hopper.launch import attend
from nibtile.mla.tiers.hopper.scheduler import FIXED_COST, KEYS, LONGEST_LINE
from nibtile.mla.tiers.triton import index_scores as any_index_scores
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.tiers import Declined

__all__ = ["attention", "index_topk", "prefill"]

_UNALIGNED = Declined("it needs queries and a result whose features lie in aligned vectors of 16 bytes")


def _suits(cache: Tensor) -> bool:
    """The tokens' stride is compiled in. Where pages lie inside tokens, it would follow their number."""
    return is_vectorizable(cache) and (cache.stride(1) <= cache.stride(0) or cache.shape[0] == 1)


def _longest_line(params: AttentionParams) -> int:
    """A bound on the schedule's length."""
    groups = math.prod(params.out.shape[:3]) // hopper_tiles(params)[0] + params.requests + 2
    return groups * (ceil_div(params.paging.capacity, KEYS.value) + 1 + FIXED_COST.value)


def _declines_either_form(params: AttentionParams) -> Declined | None:
    (latent, rope), out = params.widths, params.out
    if latent not in ((128, 256, 512) if params.latent_scales is None else (256, 512)) or rope not in (0, 32, 64):
        return Declined("it needs L of 128 (not FP8), 256 or 512, and R of 0, 32 or 64")
    if out.element_size() != 2:
        return Declined("the queries are float32")
    if not 1e-30 < params.scale < 1e30:  # the maximum is taken before the scale multiplies
        return Declined("it needs a scale between 1e-30 and 1e30")
    if out.numel() == 0:
        return Declined("there are no queries")
    if not _suits(params.latent_cache) or (rope and not _suits(params.rope_cache)):
        return Declined("it needs a cache whose features lie in aligned vectors of 16 bytes, and tokens inside pages")
    return _UNALIGNED if rope and not is_vectorizable(params.q_rope) else None


def _declines_absorbed(params: AttentionParams) -> Declined | None:
    """With `q_latent` and `out` in new tensors."""
    if declined := _declines_either_form(params):
        return declined
    if lanes_of(params.out, 3) not in (0, 8):
        return Declined("it needs lanes of 8")
    return Declined("the batch is too large to schedule") if _longest_line(params) > LONGEST_LINE.value else None


def _takes_expanded(params: AttentionParams, weight: Tensor) -> bool:
    return (
        _declines_either_form(params) is None
        and {params.q_latent.shape[3], params.out.shape[3]} <= {32, 64, 128}
        and all(map(is_vectorizable, (params.q_latent, params.out, weight)))
        and weight.stride(1) >= weight.shape[2]
    )


def attention(params: AttentionParams) -> Declined | None:
    if declined := _declines_absorbed(params):
        return declined
    if not (is_vectorizable(params.q_latent) and is_vectorizable(params.out)):
        return _UNALIGNED
    attend(params)
    return None


def prefill(prefill_params: PrefillParams) -> Declined | None:
    weight, most_queries, longest, params = prefill_params
    if _takes_expanded(params, weight):
        if forms.should_expand("hopper", params, weight, most_queries, longest):
            forms.expanded(params.with_contiguous_vectors(), weight, longest, expand_cache, expanded_attention)
            return None
    elif forms.should_expand("triton over hopper", params, weight, most_queries, longest):
        return _declines_either_form(params) or Declined(
            "the expanded form is cheaper, and here it needs nope and v of 32, 64 or 128 in aligned vectors of 16 bytes"
        )
    if declined := _declines_absorbed(params):
        return declined
    forms.absorbed(weight, params, attend)
    return None


def index_topk(params: IndexParams) -> None:
    """The selection is this tier's in any case."""
    q, keys = params.q, params.key_cache
    suits_wgmma = q.dtype == keys.dtype and q.element_size() < 4 and q.shape[3] == 128
    scorer = index_scores if suits_wgmma and is_vectorizable(q) and is_vectorizable(keys) else any_index_scores
    in_passes(params, scorer.tile_queries(params), scorer.score, radix_select.select)
