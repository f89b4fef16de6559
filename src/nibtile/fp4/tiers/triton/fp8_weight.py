"""A weight beside FP8 activations: its rows' scales, as `formats.py` defines them, and its rounding under those."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4 import formats
from nibtile.fp4.common.fp8_rows import round_to_e4m3
from nibtile.fp4.common.operand import as_operand, load_scales
from nibtile.fp4.common.routing import Routes
from nibtile.fp4.params import FP4Operand
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.minifloats import INFINITY_BITS, e4m3_values
from nibtile.runtime.kernels.pdl import pdl_wait

_MXFP4_TOP, _NVFP4_TOP = tl.constexpr(formats.FP8_TOP["mxfp4"]), tl.constexpr(formats.FP8_TOP["nvfp4"])
_LEAST_BYTE, _TIES_AWAY = tl.constexpr(formats.FP8_LEAST_MXFP4_BYTE), tl.constexpr(formats.FP8_TIES_AWAY)


@triton.jit
def round_weights(values: tl.tensor, multipliers: tl.tensor) -> tl.tensor:
    """`multipliers` are one over the FP8 scales."""
    return round_to_e4m3(values.to(tl.float32) * (multipliers * _TIES_AWAY)).to(values.dtype)


@triton.jit
def _fp8_scales_kernel(
    weight: tl.tuple, counts: "tl.tensor | None", out: tl.tensor, n: tl.tensor, k: tl.tensor, PDL: tl.constexpr
) -> None:
    pdl_wait(PDL)
    matrix, panel = (tl.program_id(0) // tl.cdiv(n, 64)).to(tl.int64), tl.program_id(0) % tl.cdiv(n, 64)
    if counts is not None:
        if tl.load(counts + matrix) == 0:
            return
    rows, largest = panel * 64 + tl.arange(0, 64), tl.zeros((64,), tl.int32)
    for step in range(tl.cdiv(k, 1024)):
        found = load_scales(weight, matrix, rows, n, step, k, 1024).to(tl.int32)
        largest = tl.maximum(largest, tl.max(found & 127 if weight.format == "nvfp4" else found, 1))
    if weight.format == "mxfp4":
        scale = ((tl.maximum(largest, _LEAST_BYTE) - _MXFP4_TOP) << 23).to(tl.float32, bitcast=True)
    else:
        bits = e4m3_values(tl.maximum(largest, 1), 0).to(tl.float32).to(tl.int32, bitcast=True)
        scale = 6.0 * ((bits & INFINITY_BITS) - (_NVFP4_TOP << 23)).to(tl.float32, bitcast=True)
    scale = tl.where(largest == (255 if weight.format == "mxfp4" else 127), float("nan"), scale)
    tl.store(out + matrix * n + rows, scale, mask=rows < n)


def fp8_scales(weight: FP4Operand, n: int, k: int, routes: Routes | None = None) -> Tensor:
    """`[L, N]`, of a weight that leads with L matrices. With `routes`, only for the experts that have rows."""
    out = weight.codes.new_empty((len(weight.codes), n), dtype=torch.float32)
    grid, counts = (len(out) * ceil_div(n, 64),), None if routes is None else routes.counts
    launch(_fp8_scales_kernel, grid, as_operand(weight, k), counts, out, n, k)
    return out
