"""Dequantise some rows of the weight, and multiply by them in float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nibtile.fp4.experts import Activation
from nibtile.fp4.tiers.torch.activation import activate
from nibtile.fp4.tiers.torch.experts import exact_groups
from nibtile.fp8.tensor import FP8Tensor
from nibtile.runtime.integers import row_passes

if TYPE_CHECKING:
    from nibtile.fp8.params import DequantizeParams, LinearParams, MoeParams

__all__ = ["dequantize", "linear", "moe"]


def _values(weight: FP8Tensor) -> Tensor:
    """By way of float16, since a CPU converts E4M3 one element at a time."""
    halves = (weight.codes.view(torch.int8).to(torch.int16) << 7 & ~0x4000).view(torch.float16)
    return (halves * 256).float() * weight.scales.repeat_interleave(weight.group, 1)[:, : weight.shape[1]]


def dequantize(params: DequantizeParams) -> None:
    for rows in row_passes(*params.out.shape):
        params.out[rows] = _values(params.weight.at(rows))


def _multiply(x: Tensor, weight: FP8Tensor) -> Tensor:
    return torch.cat([x.float() @ _values(weight.at(rows)).T for rows in row_passes(*weight.shape)], 1)


def linear(params: LinearParams) -> None:
    for x, weight, bias, _, out in params.by_block():
        out.copy_(_multiply(x, weight) + (0 if bias is None else bias))


def by_expert(
    multiply: Callable[[Tensor, FP8Tensor], Tensor],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    activation: Activation,
    up: FP8Tensor,
    down: FP8Tensor,
) -> Tensor:
    """Differentiable, if `multiply` is. The host waits for the ids."""
    experts, out = up.shape[0], torch.zeros_like(x, dtype=torch.float32)
    for expert, pairs in exact_groups(ids.long().where((ids >= 0) & (ids < experts), experts).flatten(), experts):
        assert isinstance(expert, slice)
        tokens = pairs // ids.shape[1]
        results = multiply(activate(multiply(x[tokens], up.at(expert.start)), activation), down.at(expert.start))
        out.index_add_(0, tokens, results.float() * weights.flatten()[pairs, None])
    return out.to(x.dtype)


def moe(params: MoeParams) -> None:
    params.out.copy_(by_expert(_multiply, *params[:6]))
