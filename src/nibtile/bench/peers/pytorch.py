"""The operators as one would write them in PyTorch. Weights are dequantised beforehand."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from nibtile.bench.timing import Call
from nibtile.fp4 import FP4Tensor
from nibtile.runtime.device import gpu_of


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
    has_kernel, splits = gpu_of(x.device).capability in (90, 100), ends[:-1].tolist()

    def multiply(inputs: Tensor, matrices: Tensor) -> Tensor:
        if has_kernel:
            return functional.grouped_mm(inputs, matrices, offs=ends)
        # torch's own loop reads `offs` on the host, which no graph can capture.
        return torch.cat([own @ matrix for own, matrix in zip(inputs.tensor_split(splits), matrices, strict=True)])

    def call() -> Tensor:
        gate, up = multiply(x[tokens], first).chunk(2, -1)
        results = multiply(functional.silu(gate) * up, second)
        return torch.bmm(weights[:, None], results[rows]).squeeze(1)

    return call


def attention(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float) -> Call:
    """For one query a request, and lengths that fill the table. Gathering the pages is not timed."""
    keys = cache[table].flatten(1, 2)
    return lambda: torch.bmm(torch.bmm(scale * q[:, 0], keys.mT).softmax(-1), keys[..., :512])


def prefill(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, weight: Tensor, scale: float) -> Call:
    """For a prompt with no context. The values are padded to the keys' width, which every fused attention takes."""
    (latent, rope), heads = cache[table].flatten(1, 2).split([512, 64], -1), q.shape[2]

    def call() -> Tensor:
        k_nope, values = functional.linear(latent, weight.flatten(0, 1)).unflatten(2, (heads, 256)).split(128, -1)
        keys = torch.cat([k_nope, rope[:, :, None].expand(-1, -1, heads, -1)], -1)
        by_head = [each.transpose(1, 2) for each in (q, keys, functional.pad(values, (0, 64)))]
        out = functional.scaled_dot_product_attention(by_head[0], by_head[1], by_head[2], is_causal=True, scale=scale)
        return out.transpose(1, 2)[..., :128]

    return call


def conv(x: Tensor, weight: Tensor, state: Tensor) -> Call:
    def call() -> Tensor:
        window = torch.cat([state[..., 1:], x.mT], 2)
        return functional.silu(functional.conv1d(window, weight[:, None], groups=len(weight))).mT

    return call


def norm(x: Tensor, gate: Tensor, weight: Tensor) -> Call:
    return lambda: functional.rms_norm(x, weight.shape, weight, 1e-6) * functional.silu(gate)
