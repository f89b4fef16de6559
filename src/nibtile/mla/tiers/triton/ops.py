"""Which form of prefill a call takes."""

from typing import Any

from torch import Tensor

from nibtile.mla.common.forms import absorbed, expanded, should_expand
from nibtile.mla.params import Call
from nibtile.mla.tiers.triton.expand_cache import expand_cache
from nibtile.mla.tiers.triton.expanded_attention import expanded_attention
from nibtile.mla.tiers.triton.split_attention import attention


def prefill(weight: Tensor, most_queries: int, longest: int, *arguments: Any) -> None:
    call = Call(*arguments).with_contiguous_vectors()
    if call.out.numel() == 0:
        return
    if should_expand("triton", call, weight, most_queries, longest):
        expanded(call, weight, longest, expand_cache, expanded_attention)
    else:
        absorbed(weight, call, attention)
