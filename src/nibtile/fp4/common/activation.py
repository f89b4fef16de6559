"""From an MLP's or an expert's gate and up rows to the input of its down GEMM, in float32.

A program takes 1,024 features of one row. `CFG` has the fields of an `Activation`.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4 import experts
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import kernel_config
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_BLOCK_N = 1024
SWIGLU_SLOPE = tl.constexpr(experts.SWIGLU_SLOPE)
GELU_SLOPE, GELU_CUBE = tl.constexpr(experts.GELU_SLOPE), tl.constexpr(experts.GELU_CUBE)


@triton.jit
def _sigmoid(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    """Of `SLOPE * x`, in five instructions. `exp` and a division take 13, by their care for subnormals."""
    root = tl.rsqrt(1.0 + tl.exp2(x * (-SLOPE * 1.4426950408889634)))
    return root * root


@triton.jit
def function_of(x: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """NaN passes through, as in torch."""
    if CFG.function == "silu":
        return x * _sigmoid(x, 1.0)
    elif CFG.function == "clamped_swiglu":
        return x * _sigmoid(x, SWIGLU_SLOPE)
    elif CFG.function == "gelu_tanh":
        return x * _sigmoid(x + GELU_CUBE * x * x * x, GELU_SLOPE)
    elif CFG.function == "gelu":
        return 0.5 * x * (1.0 + tl.erf(x * 0.5**0.5))
    elif CFG.function == "relu":
        return tl.where(x < 0, 0.0, x)
    else:
        return tl.where(x < 0, 0.0, x * x)


@triton.jit
def clamped(gate: tl.tensor, up: tl.tensor, CFG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The function's argument, and what multiplies its result."""
    if CFG.gate_limit is not None:
        gate = tl.where(gate > CFG.gate_limit, CFG.gate_limit, gate)
        up = tl.where(up > CFG.up_limit, CFG.up_limit, tl.where(up < -CFG.up_limit, -CFG.up_limit, up))
    if CFG.function == "clamped_swiglu":
        up += 1.0
    return gate, up


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    gate, up = clamped(gate, up, CFG)
    return function_of(gate, CFG) * up


@triton.jit
def _activation_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    width: tl.tensor,
    CFG: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    tiles = tl.cdiv(width, BLOCK_N)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    features = tl.program_id(0) % tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    gates = tl.load(gate + row * gate_stride + features, mask=features < width).to(tl.float32)
    ups = tl.load(up + row * up_stride + features, mask=features < width).to(tl.float32) if CFG.gated else 1.0
    tl.store(out + row * width + features, activate(gates, ups, CFG), mask=features < width)


def epilogue_options(activation: experts.Activation | None) -> dict[str, Any]:
    """For the `CFG` of a GEMM that may activate its results."""
    return activation._asdict() if activation else {"function": None, "gated": False}


def activate_rows(gate: Tensor, up: Tensor, activation: experts.Activation, out: Tensor) -> None:
    """Fill a dense `out [rows, I]`. The others' last axes are contiguous. With no gate, `up` is not read."""
    (rows, width), config = out.shape, kernel_config(**activation._asdict())
    grid = (rows * ceil_div(width, _BLOCK_N),)
    launch(_activation_kernel, grid, gate, up, out, gate.stride(0), up.stride(0), width, config, _BLOCK_N)
