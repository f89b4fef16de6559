"""The ops, each with the Params that every tier takes."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from nibtile.fp4.experts import Activation
from nibtile.fp8.tensor import FP8Tensor
from nibtile.fp8.tiers import load
from nibtile.runtime.dispatch import Op, Out


class DequantizeParams(NamedTuple):
    weight: FP8Tensor  # a matrix
    out: Out


class LinearParams(NamedTuple):
    """With several `blocks`, the weight is block diagonal: each share of its rows has its own share of x's columns."""

    x: Tensor  # contiguous, as are the routing's tensors below
    weight: FP8Tensor
    bias: Tensor | None
    blocks: int
    out: Out

    def by_block(self) -> Iterator["LinearParams"]:
        size = self.weight.shape[0] // self.blocks
        for block, x in enumerate(self.x.chunk(self.blocks, 1)):
            rows = slice(block * size, (block + 1) * size)
            bias = None if self.bias is None else self.bias[rows]
            yield LinearParams(x.contiguous(), self.weight.at(rows), bias, 1, self.out[:, rows])


class MoeParams(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    activation: Activation
    up: FP8Tensor
    down: FP8Tensor
    out: Out


dequantize_op = Op("fp8", "dequantize", DequantizeParams, load)
linear_op = Op("fp8", "linear", LinearParams, load)
moe_op = Op("fp8", "moe", MoeParams, load)
