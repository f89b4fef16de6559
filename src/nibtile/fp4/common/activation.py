"""An expert's activation: from its gate and up halves to the input of its down product, in float32.

A program takes 1,024 features of one row.
"""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4 import experts
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import await_inputs, launch

_FEATURE_TILE = 1024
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
def _gating_kernel(
    both: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    FEATURE_TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    tiles = tl.cdiv(width, FEATURE_TILE)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    features = tl.program_id(0) % tiles * FEATURE_TILE + tl.arange(0, FEATURE_TILE)
    gates, inside = both + 2 * row * width + features, features < width
    gate, up = tl.load(gates, mask=inside).to(tl.float32), tl.load(gates + width, mask=inside).to(tl.float32)
    tl.store(out + row * width + features, activate(gate, up, ACTIVATION), mask=inside)


def gating(both: Tensor, activation: str, out: Tensor) -> None:
    """Fill a dense `out [rows, I]` from a dense `both [rows, 2 * I]`."""
    rows, width = out.shape
    grid = (rows * ceil_div(width, _FEATURE_TILE),)
    launch(_gating_kernel, grid, gpu_of(out.device), both, out, width, activation, _FEATURE_TILE)
