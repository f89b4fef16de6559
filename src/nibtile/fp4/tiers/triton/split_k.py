"""A product's last steps: add up its splits of K in a fixed order, apply the tensor scales and the bias, and store.

A program takes 256 features of one row, and all their splits in one round of loads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.epilogue import finish
from nibtile.fp4.common.operand import as_vector
from nibtile.fp4.tiers.triton.heuristics import MAX_SPLITS
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import await_inputs, launch

_FEATURE_TILE = 256


@triton.jit
def keep(
    sums: tl.tensor,
    parts: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    features: tl.tensor,
    row_count: tl.tensor,
    feature_count: tl.tensor,
) -> None:
    """In place of `finish`, for one of the splits along the grid's second axis."""
    parts += ((batch * row_count + rows) * tl.num_programs(1) + tl.program_id(1)) * feature_count + features
    tl.store(parts, sums, mask=(rows < row_count) & (features < feature_count))


@triton.jit(do_not_specialize=["splits", "row_count"])
def _sum_splits_kernel(
    parts: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    left_scale: "tl.tuple | None",
    weight_scale: "tl.tuple | None",
    bias: "tl.tuple | None",
    splits: tl.tensor,
    row_count: tl.tensor,
    feature_count: tl.tensor,
    SPLIT_TILE: tl.constexpr,
    FEATURE_TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    feature_tiles = tl.cdiv(feature_count, FEATURE_TILE)
    row = (tl.program_id(0) // feature_tiles).to(tl.int64)
    features = tl.program_id(0) % feature_tiles * FEATURE_TILE + tl.arange(0, FEATURE_TILE)
    split = tl.arange(0, SPLIT_TILE)[:, None]
    parts += (row * splits + split) * feature_count + features[None, :]
    sums = tl.sum(tl.load(parts, mask=(split < splits) & (features < feature_count)[None, :], other=0.0), 0)
    batch, row = row // row_count, row % row_count
    finish(sums, out, out_strides, left_scale, weight_scale, bias, batch, row, features, row_count, feature_count)


def batch_strides(batched: Tensor) -> tuple[int, ...]:
    """With one batch, its stride follows M for no purpose, and would only add compilations."""
    strides = batched.stride()
    return strides if batched.shape[0] > 1 else (0, *strides[1:])


class Ending:
    """Where a product's kernel puts its sums: `parts [L, M, splits, N]`, or without splits `out [L, M, N]`."""

    def __init__(
        self, out: Tensor, left_scale: Tensor | None, weight_scale: Tensor | None, bias: Tensor | None, splits: int
    ) -> None:
        batch, rows, features = out.shape
        self.parts = out.new_empty((batch, rows, splits, features), dtype=torch.float32) if splits > 1 else None
        # Those of `finish`, from `out` to `bias`.
        self.arguments = out, batch_strides(out), as_vector(left_scale), as_vector(weight_scale), as_vector(bias)

    def sum_splits(self) -> None:
        if self.parts is None:
            return
        batch, rows, splits, features = self.parts.shape
        launch(
            _sum_splits_kernel,
            (batch * rows * ceil_div(features, _FEATURE_TILE),),
            gpu_of(self.parts.device),
            *(self.parts, *self.arguments, splits, rows, features),
            SPLIT_TILE=MAX_SPLITS,
            FEATURE_TILE=_FEATURE_TILE,
            num_warps=2,
        )
