"""Add up each token's expert results, times the router's weights, in a fixed order.

A program takes 512 features of one token, and up to eight of its experts in one round of loads.
"""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.routing import Routes, load_experts
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.arguments import at, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_BLOCK_N = 512


@triton.jit
def _combine_kernel(
    results: tl.tensor,
    rows: tl.tensor,
    ids: tl.tuple,
    weights: tl.tuple,
    out: tl.tensor,
    choice_count: tl.tensor,
    expert_count: tl.tensor,
    width: tl.tensor,
    CHOICE_TILE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    tiles = tl.cdiv(width, BLOCK_N)
    token = (tl.program_id(0) // tiles).to(tl.int64)
    features = tl.program_id(0) % tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros((CHOICE_TILE, BLOCK_N), tl.float32)
    for start in range(0, choice_count, CHOICE_TILE):
        choices = start + tl.arange(0, CHOICE_TILE)[:, None]
        inside = choices < choice_count
        routed = load_experts(ids, token, choices, inside, expert_count) >= 0
        row = tl.load(rows + token * choice_count + choices, mask=inside).to(tl.int64)
        weight = tl.load(at(weights, (token, choices)), mask=inside)
        values = tl.load(results + row * width + features[None, :], mask=routed & (features < width)[None, :])
        acc += tl.where(routed, weight.to(tl.float32) * values.to(tl.float32), 0.0)
    tl.store(out + token * width + features, tl.sum(acc, 0), mask=features < width)


def combine(results: Tensor, routes: Routes, ids: Tensor, weights: Tensor, expert_count: int, out: Tensor) -> None:
    """Fill a dense `out [tokens, H]` from a dense `results [rows, H]`."""
    (tokens, choices), width = ids.shape, out.shape[1]
    launch(
        _combine_kernel,
        (tokens * ceil_div(width, _BLOCK_N),),
        *(results, routes.rows, strided(ids), strided(weights), out, choices, expert_count, width),
        CHOICE_TILE=tile_for(choices, 1, 8),
        BLOCK_N=_BLOCK_N,
        num_warps=2,
    )
