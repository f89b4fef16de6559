"""Join the splits of an attention kernel, weighting each by its share of the softmax's denominator.

A program takes one row, all its splits and as many features as keep the tile at 8,192 values, so that it makes one
round of loads and sums them in a fixed order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.mla.common.features import feature_offsets, lanes_of
from nibtile.mla.common.softmax import LN_2, with_sinks
from nibtile.mla.heuristics import merge_tiles
from nibtile.runtime.device import Gpu
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit(do_not_specialize=["splits", "queries"])
def _merge_kernel(
    parts: tl.tensor,
    part_lses: tl.tensor,
    out: tl.tensor,
    lse: "tl.tensor | None",
    sinks: "tl.tensor | None",
    out_strides: tl.tuple,
    splits: tl.tensor,
    queries: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
    FEATURE_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row, split = tl.program_id(0), tl.arange(0, SPLIT_TILE)
    features = tl.program_id(1) * FEATURE_TILE + tl.arange(0, FEATURE_TILE)
    at = row.to(tl.int64) * splits + split

    logs = tl.load(part_lses + at, mask=split < splits, other=-float("inf"))
    written = (logs != -float("inf"))[:, None] & (features < WIDTH)[None, :]  # a split with no keys stores no part
    values = tl.load(parts + at[:, None] * WIDTH + features[None, :], mask=written, other=0.0)
    row_max = tl.max(logs)
    weights = tl.exp(logs - tl.where(row_max == -float("inf"), 0.0, row_max))
    row_sum = tl.sum(weights)
    total = with_sinks(row_sum, sinks, row % HEADS, row_max * (1 / LN_2))
    merged = tl.sum(values * weights[:, None], 0) / tl.where(total == 0, 1.0, total)

    token, head = row // HEADS, (row % HEADS).to(tl.int64)
    out += (token // queries).to(tl.int64) * out_strides[0] + (token % queries).to(tl.int64) * out_strides[1]
    out += head * out_strides[2] + feature_offsets(features, out_strides, LANES)
    tl.store(out, merged, mask=features < WIDTH)
    if lse is not None:
        tl.store(lse + row, row_max + tl.log(row_sum), mask=tl.program_id(1) == 0)


def split_results(out: Tensor, lse: Tensor | None, splits: int) -> tuple[Tensor, Tensor | None]:
    """Where an attention kernel writes: a workspace for `merge_splits`, or with one split the results themselves."""
    if splits == 1:
        return out, lse
    parts = out.new_empty((math.prod(out.shape[:3]), splits, math.prod(out.shape[3:])), dtype=torch.float32)
    return parts, parts.new_empty(parts.shape[:2])


def merge_splits(
    gpu: Gpu, parts: Tensor, part_lses: Tensor | None, out: Tensor, lse: Tensor | None, sinks: Tensor | None = None
) -> None:
    """`parts [rows, splits, L]` and `part_lses [rows, splits]` into `out [B, S, H, ...]` and `lse`."""
    rows, splits, width = parts.shape
    split_tile, feature_tile = merge_tiles(splits, width)
    launch(
        _merge_kernel,
        (rows, ceil_div(width, feature_tile)),
        *(parts, part_lses, out, lse, sinks, out.stride(), splits, out.shape[1]),
        HEADS=out.shape[2],
        WIDTH=width,
        LANES=lanes_of(out, 3),
        SPLIT_TILE=split_tile,
        FEATURE_TILE=feature_tile,
        num_warps=4,
    )
