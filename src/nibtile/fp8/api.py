"""The operators. For a gradient they dequantise, and do so again in the backward, so that no dense weight is kept."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nibtile.fp4.experts import Activation
from nibtile.fp4.tensor import as_rows
from nibtile.fp8.params import DequantizeParams, LinearParams, MoeParams, dequantize_op, linear_op, moe_op
from nibtile.fp8.tensor import FP8Tensor
from nibtile.fp8.tiers.torch import by_expert
from nibtile.runtime.autograd import follow_autocast, wants_gradient
from nibtile.runtime.checks import FLOATS, INDICES, check_tensor
from nibtile.runtime.plans import planned


def dequantize(weight: FP8Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    out = weight.codes.new_empty(weight.shape, dtype=dtype)
    dequantize_op(
        DequantizeParams(FP8Tensor(as_rows(weight.codes), as_rows(weight.scales), weight.group), as_rows(out))
    )
    return out


def _dense_linear(x: Tensor, weight: FP8Tensor, bias: Tensor | None, blocks: int) -> Tensor:
    dense = dequantize(weight, x.dtype).unflatten(0, (blocks, -1))
    out = torch.einsum("...bk,bnk->...bn", x.unflatten(-1, (blocks, -1)), dense).flatten(-2)
    return out if bias is None else out + bias.to(x.dtype)


@planned
def linear(x: Tensor, weight: FP8Tensor, bias: Tensor | None = None, blocks: int = 1) -> Tensor:
    """As `fp4.linear`. See `LinearParams` for `blocks`."""
    check_tensor("x", x, (*x.shape[:-1], blocks * weight.shape[1]), FLOATS, weight.device)
    x = follow_autocast(x)
    if wants_gradient(x, bias):
        return checkpoint(_dense_linear, x, weight, bias, blocks, use_reentrant=False, preserve_rng_state=False)
    out = x.new_empty((*x.shape[:-1], weight.shape[0]))
    linear_op(LinearParams(as_rows(x).contiguous(), weight, bias, blocks, as_rows(out)))
    return out


@planned
def moe(x: Tensor, up: FP8Tensor, down: FP8Tensor, ids: Tensor, weights: Tensor, activation: Activation) -> Tensor:
    """As `fp4.moe`, for `x [tokens, H]`."""
    check_tensor("x", x, ("tokens", up.shape[2]), FLOATS, up.device)
    check_tensor("expert_ids", ids, (len(x), "top_k"), INDICES, x.device)
    check_tensor("expert_weights", weights, ids.shape, FLOATS, x.device)
    x = follow_autocast(x)
    if wants_gradient(x, weights):
        return by_expert(linear, x, ids, weights, activation, up, down)
    out = x.new_empty(x.shape)
    moe_op(MoeParams(x.contiguous(), ids.contiguous(), weights.contiguous(), activation, up, down, out))
    return out
