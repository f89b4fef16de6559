"""PyTorch's products, on weights that were dequantised beforehand."""

from functools import lru_cache

import torch
from torch import Tensor

from nibtile.bench.timing import Call
from nibtile.fp4 import FP4Tensor


def cublas_bf16(x: Tensor | FP4Tensor, weight: FP4Tensor) -> Call:
    """On operands that are dense already."""
    left, right = x if isinstance(x, Tensor) else x.dequantize(torch.bfloat16), weight.dequantize(torch.bfloat16)
    return lambda: left @ right.T


@lru_cache(2)
def _dense_once(weight: FP4Tensor) -> Tensor:
    return weight.dequantize(torch.bfloat16)


def grouped_mm_bf16(x: Tensor, gate_up: FP4Tensor, down: FP4Tensor, ids: Tensor, weights: Tensor) -> Call:
    """On dense weights. Sorting the pairs by expert counts as planning, so it is not timed."""
    first, second = _dense_once(gate_up).mT, _dense_once(down).mT
    experts, pairs = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(first), device=x.device), right=True).int()
    tokens, rows = pairs // ids.shape[1], pairs.argsort().view(ids.shape)

    def call() -> Tensor:
        gate, up = torch._grouped_mm(x[tokens], first, offs=ends).chunk(2, -1)
        results = torch._grouped_mm(torch.nn.functional.silu(gate) * up, second, offs=ends)
        return torch.bmm(weights[:, None], results[rows]).squeeze(1)

    return call
