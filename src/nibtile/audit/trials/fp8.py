"""The layers that hold a checkpoint's FP8 weights. They have no public operator."""

import torch
from torch import Tensor

from nibtile.audit.trial import Trial
from nibtile.audit.trials.fp4 import EXPERT_LIMITS, LIMITS
from nibtile.fp4.experts import SILU
from nibtile.fp4.reference import activated
from nibtile.fp8 import api as fp8
from nibtile.fp8.tensor import FP8Tensor

_GROUP, _DTYPE = 64, torch.bfloat16


def _weight(name: str, device: torch.device, *shape: int) -> dict[str, Tensor]:
    codes = (50 * torch.randn(shape, device=device)).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = (1 + torch.rand(*shape[:-1], shape[-1] // _GROUP, device=device)) / (75 * shape[-1] ** 0.5)
    return {name: codes, f"{name}_scales": scales}


def _held(codes: Tensor, scales: Tensor) -> FP8Tensor:
    return FP8Tensor(codes.contiguous(), scales.contiguous(), _GROUP)


def _values(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).double() * scales.double().repeat_interleave(_GROUP, -1)


def linear(device: torch.device, m: int = 5, n: int = 72, k: int = 1024) -> Trial:
    def operator(x: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
        return fp8.linear(x, _held(weight, weight_scales))

    def definition(x: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
        return x.double() @ _values(weight, weight_scales).T

    arguments = {"x": torch.randn(m, k, device=device).to(_DTYPE), **_weight("weight", device, n, k)}
    return Trial(operator, definition, arguments, LIMITS[_DTYPE])


def dequantize(device: torch.device) -> Trial:
    def operator(weight: Tensor, weight_scales: Tensor) -> Tensor:
        return fp8.dequantize(_held(weight, weight_scales))

    def definition(weight: Tensor, weight_scales: Tensor) -> Tensor:
        return _values(weight, weight_scales)

    return Trial(operator, definition, _weight("weight", device, 9, 192), LIMITS[torch.float32])


def moe(device: torch.device) -> Trial:
    def operator(x: Tensor, ids: Tensor, weights: Tensor, **held: Tensor) -> Tensor:
        up, down = (_held(held[name], held[f"{name}_scales"]) for name in ("up", "down"))
        return fp8.moe(x, up, down, ids, weights, SILU)

    def definition(x: Tensor, ids: Tensor, weights: Tensor, **held: Tensor) -> Tensor:
        up, down = (_values(held[name], held[f"{name}_scales"])[ids] for name in ("up", "down"))
        inner = activated(torch.einsum("tk,tcnk->tcn", x.double(), up), "silu")
        return torch.einsum("tck,tcnk,tc->tn", inner, down, weights.double())

    arguments = {"x": torch.randn(5, 128, device=device).to(_DTYPE), "weights": torch.rand(5, 2, device=device)}
    arguments |= {"ids": torch.randint(3, (5, 2), device=device)}
    arguments |= _weight("up", device, 3, 128, 128) | _weight("down", device, 3, 128, 64)
    return Trial(operator, definition, arguments, EXPERT_LIMITS[_DTYPE])
