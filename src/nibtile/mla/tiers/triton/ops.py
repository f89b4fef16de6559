"""The tier's function for each op, and which form of prefill a call takes."""

from nibtile.mla.common.forms import absorbed, expanded, should_expand
from nibtile.mla.common.index_passes import in_passes
from nibtile.mla.params import IndexParams, PrefillParams
from nibtile.mla.tiers.triton import index_scores, index_select
from nibtile.mla.tiers.triton.append_rows import append
from nibtile.mla.tiers.triton.expand_cache import expand_cache
from nibtile.mla.tiers.triton.expanded_attention import expanded_attention
from nibtile.mla.tiers.triton.gather_rows import gather_rows
from nibtile.mla.tiers.triton.merge_parts import merge
from nibtile.mla.tiers.triton.split_attention import attention

__all__ = ["append", "attention", "gather_rows", "index_topk", "merge", "prefill"]


def prefill(prefill_params: PrefillParams) -> None:
    weight, most_queries, longest, params = prefill_params
    params = params.with_contiguous_vectors()
    if params.out.numel() == 0:
        return
    if should_expand("triton", params, weight, most_queries, longest):
        expanded(params, weight, longest, expand_cache, expanded_attention)
    else:
        absorbed(weight, params, attention)


def index_topk(params: IndexParams) -> None:
    in_passes(params, index_scores.tile_queries(params), index_scores.score, index_select.select)
