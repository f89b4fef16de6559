"""Which calls the Hopper kernel takes."""

import math
from typing import Any

from torch import Tensor

from nibtile.mla.common import forms
from nibtile.mla.common.features import lanes_of
from nibtile.mla.params import Call
from nibtile.mla.tiers.hopper.expanded.attention import expanded_attention
from nibtile.mla.tiers.hopper.expanded.expansion import expand_cache
from nibtile.mla.tiers.hopper.heuristics import hopper_tiles
from nibtile.mla.tiers.hopper.launch import Attention
from nibtile.mla.tiers.hopper.scheduler import FIXED_COST, KEYS, LONGEST_LINE
from nibtile.runtime.integers import ceil_div


def _is_vectorizable(tensor: Tensor) -> bool:
    """Whether the features lie in aligned runs of 16 bytes."""
    *outer, inner = (stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return inner == 1 and math.gcd(16, tensor.data_ptr(), *(each * tensor.element_size() for each in outer)) == 16


def _suits(cache: Tensor) -> bool:
    """The tokens' stride is compiled in. Where pages lie inside tokens, it would follow their number."""
    return _is_vectorizable(cache) and (cache.stride(1) <= cache.stride(0) or cache.shape[0] == 1)


def _longest_line(call: Call) -> int:
    """A bound on the schedule's length."""
    groups = math.prod(call.out.shape[:3]) // hopper_tiles(call)[0] + call.requests + 2
    return groups * (ceil_div(call.paging.capacity, KEYS.value) + 1 + FIXED_COST.value)


def _suits_either_form(call: Call) -> bool:
    (latent, rope), out = call.widths, call.out
    return (
        latent in ((128, 256, 512) if call.latent_scales is None else (256, 512))
        and rope in (0, 32, 64)
        and out.element_size() == 2
        and 1e-30 < call.scale < 1e30  # the maximum is taken before the scale multiplies
        and out.numel() > 0
        and _suits(call.latent_cache)
        and (rope == 0 or (_suits(call.rope_cache) and _is_vectorizable(call.q_rope)))
    )


def _takes_absorbed(call: Call) -> bool:
    """Whether it takes the call with `q_latent` and `out` in new tensors."""
    return _suits_either_form(call) and lanes_of(call.out, 3) in (0, 8) and _longest_line(call) <= LONGEST_LINE.value


def _takes_expanded(call: Call, weight: Tensor) -> bool:
    return (
        _suits_either_form(call)
        and {call.q_latent.shape[3], call.out.shape[3]} <= {32, 64, 128}
        and all(map(_is_vectorizable, (call.q_latent, call.out, weight)))
        and weight.stride(1) >= weight.shape[2]
    )


def takes(call: Call) -> bool:
    return _takes_absorbed(call) and _is_vectorizable(call.q_latent) and _is_vectorizable(call.out)


def _attend(*arguments: Any) -> None:
    call = Call(*arguments).with_contiguous_vectors()
    Attention(call)(call)


def attention(*arguments: Any) -> Any:
    return _attend(*arguments) if takes(Call(*arguments)) else NotImplemented


def prefill(weight: Tensor, most_queries: int, longest: int, *arguments: Any) -> Any:
    call = Call(*arguments)
    if _takes_expanded(call, weight):
        if forms.should_expand("hopper", call, weight, most_queries, longest):
            return forms.expanded(call.with_contiguous_vectors(), weight, longest, expand_cache, expanded_attention)
    elif forms.should_expand("triton over hopper", call, weight, most_queries, longest):
        return NotImplemented
    return forms.absorbed(weight, call, _attend) if _takes_absorbed(call) else NotImplemented
