"""The tier's function for each op, and which form of prefill a call takes."""

from nibtile.mla.common.forms import absorbed, expanded, should_expand
from nibtile.mla.params import PrefillParams
from nibtile.mla.tiers.triton.append_rows import append
from nibtile.mla.tiers.triton.expand_cache import expand_cache
from nibtile.mla.tiers.triton.expanded_attention import expanded_attention
from nibtile.mla.tiers.triton.merge_parts import merge
from nibtile.mla.tiers.triton.split_attention import attention

__all__ = ["append", "attention", "merge", "prefill"]


def prefill(prefill_params: PrefillParams) -> None:
    weight, most_queries, longest, params = prefill_params
    params = params.with_contiguous_vectors()
    if params.out.numel() == 0:
        return
    if should_expand("triton", params, weight, most_queries, longest):
        expanded(params, weight, longest, expand_cache, expanded_attention)
    else:
        absorbed(weight, params, attention)
