"""The workspace of prefill's expanded form, which each tier's `expand_cache` fills."""

from typing import NamedTuple

import torch
from torch import Tensor

from nibtile.mla.heuristics import EXPANDED_KEYS
from nibtile.mla.params import AttentionParams
from nibtile.runtime.integers import round_up, tile_for


class Expanded(NamedTuple):
    """Some requests' keys, from `first_request` on. Their number is `longest`, rounded up to a tile."""

    keys_and_values: Tensor  # [requests, keys, heads * (nope + v)]
    rope: Tensor  # [requests, keys, R rounded up to a tile]
    marks: Tensor  # [requests, keys]: 1 if the key is present, or 0
    first_request: int
    longest: int


def empty_expanded(params: AttentionParams, weight: Tensor, requests: slice, longest: int) -> Expanded:
    shape = requests.stop - requests.start, round_up(longest, EXPANDED_KEYS)
    made = weight.new_empty((*shape, len(weight))), weight.new_empty((*shape, tile_for(params.widths[1], 16, 128)))
    return Expanded(*made, weight.new_empty(shape, dtype=torch.int32), requests.start, longest)
