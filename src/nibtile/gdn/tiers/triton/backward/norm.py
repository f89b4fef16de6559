"""The gated norm's backward. A program takes blocks of rows in turn, and keeps its share of the weight's gradient."""

import torch
import triton
import triton.language as tl

from nibtile.gdn.params import NormBackwardParams
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.arguments import at, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_VALUES = 1024  # in a block


@triton.jit(do_not_specialize=["count", "inner"])
def _norm_backward_kernel(
    x: tl.tuple,
    gate: tl.tuple,
    weight: "tl.tensor | None",
    d_out: tl.tensor,
    d_x: tl.tensor,
    d_gate: tl.tensor,
    partials: "tl.tensor | None",
    count: tl.tensor,
    inner: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    SILU: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    features, partial = tl.arange(0, TILE)[None, :], tl.zeros((ROWS, TILE), tl.float32)
    weights = 1.0 if weight is None else tl.load(weight + features, mask=features < WIDTH, other=0.0).to(tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        rows = block * ROWS + tl.arange(0, ROWS)[:, None]
        mask, offsets = (rows < count) & (features < WIDTH), rows.to(tl.int64) * WIDTH + features
        values = tl.load(at(x, (rows // inner, rows % inner, features)), mask=mask, other=0.0).to(tl.float32)
        gates = tl.load(at(gate, (rows // inner, rows % inner, features)), mask=mask, other=0.0).to(tl.float32)
        given = tl.load(d_out + offsets, mask=mask, other=0.0).to(tl.float32)
        scales = tl.where(rows < count, tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps), 0.0)
        normed, opening = values * scales, tl.sigmoid(gates)
        slope = opening * (1 + gates * (1 - opening)) if SILU else opening * (1 - opening)
        tl.store(d_gate + offsets, given * normed * weights * slope, mask=mask)
        given *= gates * opening if SILU else opening
        partial += given * normed
        given *= weights
        along = tl.sum(given * normed, 1, keep_dims=True) / WIDTH
        tl.store(d_x + offsets, (given - normed * along) * scales, mask=mask)
    if partials is not None:
        own = partials + tl.program_id(0) * WIDTH + features
        tl.store(own, tl.sum(partial, 0, keep_dims=True), mask=features < WIDTH)


def norm_backward(params: NormBackwardParams) -> None:
    x, gate, weight, eps, silu, d_out, d_x, d_gate, d_weight = params
    gpu, count, tile = gpu_of(x.device), x.shape[0] * x.shape[1], tile_for(x.shape[2], 16, 2**14)
    rows, is_narrow = max(1, _VALUES // tile), tile <= _VALUES
    programs = min(ceil_div(count, rows), gpu.num_sms * (8 if is_narrow else 2)) if x.shape[2] else 0
    partials = None if d_weight is None else d_weight.new_empty(programs, x.shape[2])
    launch(
        _norm_backward_kernel,
        (programs,),
        *(strided(x), strided(gate), None if weight is None else weight.contiguous(), d_out, d_x, d_gate, partials),
        *(count, x.shape[1], eps),
        WIDTH=x.shape[2],
        TILE=tile,
        ROWS=rows,
        SILU=silu,
        num_warps=4 if is_narrow else 16,
        num_stages=1,
    )
    if partials is not None:
        torch.sum(partials, 0, out=d_weight)
