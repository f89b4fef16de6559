"""Add up each token's expert results, times the router's weights, in a fixed order.

A program takes 512 features of one token, and up to eight of its experts in one round of loads.
"""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.routing import Routes, load_experts
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.launch import await_inputs, launch

_FEATURE_TILE = 512


@triton.jit
def _combine_kernel(
    results: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    id_strides: tl.tuple,
    weights: tl.tensor,
    weight_strides: tl.tuple,
    out: tl.tensor,
    choice_count: tl.tensor,
    expert_count: tl.tensor,
    width: tl.tensor,
    CHOICE_TILE: tl.constexpr,
    FEATURE_TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    tiles = tl.cdiv(width, FEATURE_TILE)
    token = (tl.program_id(0) // tiles).to(tl.int64)
    features = tl.program_id(0) % tiles * FEATURE_TILE + tl.arange(0, FEATURE_TILE)
    sums = tl.zeros((CHOICE_TILE, FEATURE_TILE), tl.float32)
    for start in range(0, choice_count, CHOICE_TILE):
        choices = start + tl.arange(0, CHOICE_TILE)[:, None]
        inside = choices < choice_count
        routed = load_experts(ids, id_strides, token, choices, inside, expert_count) >= 0
        row = tl.load(rows + token * choice_count + choices, mask=inside).to(tl.int64)
        weight = tl.load(weights + token * weight_strides[0] + choices.to(tl.int64) * weight_strides[1], mask=inside)
        values = tl.load(results + row * width + features[None, :], mask=routed & (features < width)[None, :])
        sums += tl.where(routed, weight.to(tl.float32) * values.to(tl.float32), 0.0)
    tl.store(out + token * width + features, tl.sum(sums, 0), mask=features < width)


def combine(results: Tensor, routes: Routes, ids: Tensor, weights: Tensor, expert_count: int, out: Tensor) -> None:
    """Fill a dense `out [tokens, H]` from a dense `results [rows, H]`."""
    (tokens, choices), width = ids.shape, out.shape[1]
    launch(
        _combine_kernel,
        (tokens * ceil_div(width, _FEATURE_TILE),),
        gpu_of(out.device),
        *(results, routes.rows, ids, ids.stride(), weights, weights.stride(), out, choices, expert_count, width),
        CHOICE_TILE=tile_for(choices, 1, 8),
        FEATURE_TILE=_FEATURE_TILE,
        num_warps=2,
    )
