"""Between tokens and their experts' rows: copy each token to its rows, or add those up under the router's weights.

A program takes 512 features of one token, and up to eight of its rows in one round. Sums have a fixed order.
"""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.arguments import at, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_BLOCK_N = 512


@triton.jit
def _locate(width: tl.tensor, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    tiles = tl.cdiv(width, BLOCK_N)
    return (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def _combine_kernel(
    results: tl.tensor,
    rows: tl.tensor,
    weights: tl.tuple,
    out: tl.tensor,
    choice_count: tl.tensor,
    width: tl.tensor,
    CHOICE_TILE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token, features = _locate(width, BLOCK_N)
    acc = tl.zeros((BLOCK_N,), tl.float32)
    for start in range(0, choice_count, CHOICE_TILE):
        choices = start + tl.arange(0, CHOICE_TILE)[:, None]
        inside = choices < choice_count
        row = tl.load(rows + token * choice_count + choices, mask=inside, other=-1).to(tl.int64)
        routed = row >= 0
        weight = tl.load(at(weights, (token, choices)), mask=inside)
        values = tl.load(
            results + row * width + features[None, :], mask=routed & (features < width)[None, :], other=0.0
        )
        acc += tl.sum(tl.where(routed, weight.to(tl.float32), 0.0) * values.to(tl.float32), 0)
    tl.store(out + token * width + features, acc, mask=features < width)


def combine(results: Tensor, rows: Tensor, weights: Tensor, out: Tensor) -> None:
    """Fill a dense `out [tokens, H]` from a dense `results [rows, H]`, in which each pair has its place in `rows`."""
    (tokens, choices), width = weights.shape, out.shape[1]
    launch(
        _combine_kernel,
        (tokens * ceil_div(width, _BLOCK_N),),
        *(results, rows, strided(weights), out, choices, width),
        CHOICE_TILE=tile_for(choices, 1, 8),
        BLOCK_N=_BLOCK_N,
        num_warps=2,
    )


@triton.jit
def _scatter_kernel(
    x: tl.tuple,
    rows: tl.tensor,
    out: tl.tensor,
    choice_count: tl.tensor,
    width: tl.tensor,
    CHOICE_TILE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token, features = _locate(width, BLOCK_N)
    values = tl.load(at(x, (token, features)), mask=features < width)[None, :]
    for start in range(0, choice_count, CHOICE_TILE):
        choices = start + tl.arange(0, CHOICE_TILE)[:, None]
        row = tl.load(rows + token * choice_count + choices, mask=choices < choice_count, other=-1).to(tl.int64)
        tl.store(out + row * width + features[None, :], values, mask=(row >= 0) & (features < width)[None, :])


def scatter(x: Tensor, rows: Tensor) -> Tensor:
    """Each token of `x [tokens, H]`, at its pairs' places in `rows`."""
    (tokens, width), choices, out = x.shape, len(rows) // len(x), x.new_empty((len(rows), x.shape[1]))
    grid, tiles = (tokens * ceil_div(width, _BLOCK_N),), (tile_for(choices, 1, 8), _BLOCK_N)
    launch(_scatter_kernel, grid, strided(x), rows, out, choices, width, *tiles, num_warps=2)
    return out
