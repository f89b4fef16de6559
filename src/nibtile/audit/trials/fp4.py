"""The FP4 operators, their modules and their adapters."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nibtile import compat, fp4, nn
from nibtile.audit.inputs.weights import random_experts, random_weight
from nibtile.audit.trial import Arguments, Trial
from nibtile.fp4 import FP4Tensor, layouts, reference
from nibtile.fp4.params import GptqBlockParams, gptq_block_op
from nibtile.fp4.tiers.ampere.heuristics import cublas_rows
from nibtile.runtime.device import gpu_of

LIMITS = {torch.bfloat16: 3e-3, torch.float16: 5e-4, torch.float32: 1e-5}
# An expert's rows are rounded between its steps.
EXPERT_LIMITS = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-5}
FP8_SUM_LIMIT = 2e-3  # Hopper's FP8 tensor cores keep about 14 bits of a sum
# An error that small still moves a few activated values to the next code of E4M3, which is 9% away. Leaving out a
# rounding errs by 2.6e-2 or more.
FP8_EXPERT_LIMIT = 1.5e-2


def _packed(arguments: Arguments) -> Arguments:
    return arguments | {
        name: fp4.pack(arguments[name]) for name in ("weight", "b", "gate_up", "down") if name in arguments
    }


def _normal(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, device=device).to(dtype)


def quantize(
    device: torch.device,
    m: int = 9,
    k: int = 256,
    format: str = "nvfp4",
    dtype: torch.dtype = torch.bfloat16,
    rule: str | None = None,
) -> Trial:
    arguments = {"x": _normal(device, dtype, m, k), "format": format, "rule": rule}
    return Trial(fp4.quantize, reference.quantize, arguments, 0, {"x": 0})


def gptq_block(device: torch.device, n: int = 19) -> Trial:
    def operator(values: Tensor, upper: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        results = (
            values.new_empty(16, n, dtype=torch.uint8),
            values.new_empty(n, dtype=torch.uint8),
            values.new_empty(16, n),
        )
        gptq_block_op(GptqBlockParams(values, upper, "nvfp4", *results))
        return results

    # Drawn on the CPU, so that every device gets the same values, of which none is near a tie.
    values, upper = 50 * torch.randn(16, n), (0.2 * torch.randn(16, 16)).triu(1) + (1 + torch.rand(16)).diag()
    return Trial(operator, reference.gptq_block, {"values": values.to(device), "upper": upper.to(device)}, 1e-4)


def dequantize(
    device: torch.device, m: int = 9, k: int = 256, format: str = "nvfp4", dtype: torch.dtype = torch.float32
) -> Trial:
    arguments = {"x": random_weight(m, k, format, device)}
    return Trial(lambda x: x.dequantize(dtype), reference.dequantize, arguments, LIMITS[dtype], {"x": 0})


def linear(
    device: torch.device,
    m: int = 9,
    n: int = 64,
    k: int = 1024,
    format: str = "nvfp4",
    dtype: torch.dtype = torch.bfloat16,
    packed: bool = True,
    bias: bool = False,
    activations: str | None = None,
    backward: bool = False,
) -> Trial:
    weight = random_weight(n, k, format, device)
    arguments = {"x": _normal(device, dtype, m, k), "weight": weight, "activations": activations}
    if bias:
        arguments["bias"] = 100 * _normal(device, dtype, n)
    limit = max(LIMITS[dtype], FP8_SUM_LIMIT) if activations == "fp8" else LIMITS[dtype]
    trial = Trial(fp4.linear, reference.linear, arguments, limit, {"x": 0}, prepare=_packed if packed else dict)
    return trial.backward(["x"], trial.limit, d_out=_normal(device, dtype, m, n)) if backward else trial


def linear_by_cublas(
    device: torch.device, n: int = 72, k: int = 288, format: str = "nvfp4", bias: bool = True
) -> Trial:
    """With as many rows as the ampere tier leaves to it."""
    return linear(device, math.ceil(cublas_rows(gpu_of(device))) + 3, n, k, format, bias=bias)


def matmul(
    device: torch.device,
    m: int = 9,
    n: int = 64,
    k: int = 1024,
    format: str = "nvfp4",
    dtype: torch.dtype = torch.bfloat16,
    packed: bool = False,
) -> Trial:
    a, b = (random_weight(count, k, format, device) for count in (m, n))
    arguments = {"a": a, "b": b, "out": torch.zeros(m, n, dtype=dtype, device=device)}
    batched, prepare = {"a": 0, "out": 0}, _packed if packed else dict
    return Trial(
        fp4.matmul, lambda a, b, out: reference.matmul(a, b), arguments, LIMITS[dtype], batched, ("out",), prepare
    )


def moe(
    device: torch.device,
    tokens: int = 5,
    experts: int = 3,
    choices: int = 2,
    hidden: int = 256,
    width: int = 32,
    format: str = "nvfp4",
    dtype: torch.dtype = torch.bfloat16,
    activation: str = "silu",
    gated: bool = True,
    bias: bool = False,
    activations: str | None = None,
    backward: bool = False,
) -> Trial:
    gate_up, down = random_experts(experts, hidden, width, format, device, gated)
    ids = torch.randint(-1, experts, (tokens, choices), dtype=torch.int32, device=device)
    ids[-1, 0] = experts - 1
    routed = {"x": _normal(device, dtype, tokens, hidden), "expert_ids": ids}
    routed["expert_weights"] = torch.rand(tokens, choices, device=device)
    arguments = {**routed, "gate_up": gate_up, "down": down, "activation": activation, "gated": gated}
    if bias:
        arguments["gate_up_bias"] = _normal(device, dtype, experts, (1 + gated) * width)
        arguments["down_bias"] = _normal(device, dtype, experts, hidden)
    arguments["activations"], limit = activations, EXPERT_LIMITS[dtype] if activations is None else FP8_EXPERT_LIMIT
    trial = Trial(fp4.moe, reference.moe, arguments, limit, dict.fromkeys(routed, 0), prepare=_packed)
    names = "x", "expert_weights", "gate_up_bias", "down_bias"
    return trial.backward(names, trial.limit, d_out=_normal(device, dtype, tokens, hidden)) if backward else trial


def _as_module(trial: Trial, make: Any, *weights: str) -> Trial:
    def prepare(arguments: Arguments) -> Arguments:
        inputs = {name: arguments[name] for name in trial.batched}
        return {"layer": make(*(arguments[name] for name in weights)), **inputs}

    return replace(trial, operator=lambda layer, **inputs: layer(*inputs.values()), prepare=prepare)


def linear_module(device: torch.device) -> Trial:
    return _as_module(linear(device), nn.FP4Linear.from_weight, "weight")


def experts_module(device: torch.device) -> Trial:
    return _as_module(moe(device), nn.FP4Experts.from_weights, "gate_up", "down")


def nvfp4_gemm(device: torch.device, m: int = 9, n: int = 64, k: int = 1024, batch: int = 3) -> Trial:
    def operand(count: int) -> list[Tensor]:
        made = random_weight(batch * count, k, "nvfp4", device)
        return [each.view(batch, count, -1).permute(1, 2, 0) for each in (made.codes, made.scales)]

    def operator(a: Tensor, b: Tensor, sfa: Tensor, sfb_perm: Tensor, c: Tensor) -> Tensor:
        return compat.nvfp4_gemm.custom_kernel((a, b, sfa, None, None, sfb_perm, c))

    def definition(a: Tensor, b: Tensor, sfa: Tensor, sfb_perm: Tensor, c: Tensor) -> Tensor:
        pairs = (a, sfa), (b, layouts.from_permuted(sfb_perm, n, k // 16))
        left, right = (reference.dequantize(FP4Tensor(x.movedim(2, 0), s.movedim(2, 0), "nvfp4")) for x, s in pairs)
        return (left @ right.mT).movedim(0, 2)

    (a, sfa), (b, sfb) = operand(m), operand(n)
    c = torch.zeros(batch, m, n, dtype=torch.bfloat16, device=device).movedim(0, 2)
    arguments = {"a": a, "b": b, "sfa": sfa, "sfb_perm": layouts.to_permuted(sfb), "c": c}
    return Trial(operator, definition, arguments, LIMITS[c.dtype], dict.fromkeys(("a", "sfa", "c"), 0), ("c",))


def mxfp4_mm(device: torch.device, m: int = 9, n: int = 64, k: int = 512) -> Trial:
    def operator(A: Tensor, B_shuffle: Tensor, B_scale_sh: Tensor) -> Tensor:
        return compat.mxfp4_mm.custom_kernel((A, None, None, B_shuffle, B_scale_sh))

    def definition(A: Tensor, B_shuffle: Tensor, B_scale_sh: Tensor) -> Tensor:
        plain = layouts.from_aiter_codes(B_shuffle), layouts.from_aiter_scales(B_scale_sh, n, k // 32)
        return reference.linear(A, FP4Tensor(*plain, "mxfp4"), activations="mxfp4")

    weight, A = random_weight(n, k, "mxfp4", device), _normal(device, torch.bfloat16, m, k)
    shuffled = {"B_shuffle": layouts.to_aiter_codes(weight.codes), "B_scale_sh": layouts.to_aiter_scales(weight.scales)}
    return Trial(operator, definition, {"A": A, **shuffled}, LIMITS[A.dtype], {"A": 0})
