"""SwiGLU: from an MLP's or an expert's gate and up rows to the input of its down GEMM, in float32.

A program takes 1,024 features of one row.
"""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4 import experts
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_BLOCK_N = 1024
_LIMIT, _SLOPE = tl.constexpr(experts.SWIGLU_LIMIT), tl.constexpr(experts.SWIGLU_SLOPE)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """NaN passes through the clamps, as in torch."""
    if ACTIVATION == "silu":
        return gate / (1.0 + tl.exp(-gate)) * up
    else:
        gate = tl.where(gate > _LIMIT, _LIMIT, gate)
        up = tl.where(up > _LIMIT, _LIMIT, tl.where(up < -_LIMIT, -_LIMIT, up))
        return gate / (1.0 + tl.exp(-_SLOPE * gate)) * (up + 1.0)


@triton.jit
def _swiglu_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    tiles = tl.cdiv(width, BLOCK_N)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    features = tl.program_id(0) % tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    gates = tl.load(gate + row * gate_stride + features, mask=features < width).to(tl.float32)
    ups = tl.load(up + row * up_stride + features, mask=features < width).to(tl.float32)
    tl.store(out + row * width + features, activate(gates, ups, ACTIVATION), mask=features < width)


def swiglu(gate: Tensor, up: Tensor, activation: str, out: Tensor) -> None:
    """Fill a dense `out [rows, I]`. The others' last axes are contiguous."""
    rows, width = out.shape
    grid = (rows * ceil_div(width, _BLOCK_N),)
    launch(_swiglu_kernel, grid, gate, up, out, gate.stride(0), up.stride(0), width, activation, _BLOCK_N)
