"""The gated RMS norm. A program takes whole rows, about 2,048 values in all, so each is read once."""

import triton
import triton.language as tl

from nibtile.gdn.params import NormParams
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.arguments import at, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_VALUES = 2048


@triton.jit(do_not_specialize=["count", "inner"])
def _gated_norm_kernel(
    x: tl.tuple,
    gate: tl.tuple,
    weight: "tl.tensor | None",
    out: tl.tensor,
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
    rows, features = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, TILE)[None, :]
    mask = (rows < count) & (features < WIDTH)
    values = tl.load(at(x, (rows // inner, rows % inner, features)), mask=mask, other=0.0).to(tl.float32)
    gates = tl.load(at(gate, (rows // inner, rows % inner, features)), mask=mask, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    if weight is not None:
        values *= tl.load(weight + features, mask=features < WIDTH, other=0.0).to(tl.float32)
    values *= gates * tl.sigmoid(gates) if SILU else tl.sigmoid(gates)
    tl.store(out + rows.to(tl.int64) * WIDTH + features, values, mask=mask)


def norm(params: NormParams) -> None:
    x, gate, weight, eps, silu, out = params
    if out.numel() == 0:
        return
    count, tile = x.shape[0] * x.shape[1], tile_for(x.shape[2], 16, 2**14)
    rows = max(1, _VALUES // tile)
    launch(
        _gated_norm_kernel,
        (ceil_div(count, rows),),
        *(strided(x), strided(gate), None if weight is None else weight.contiguous(), out, count, x.shape[1], eps),
        WIDTH=x.shape[2],
        TILE=tile,
        ROWS=rows,
        SILU=silu,
        num_warps=4 if tile <= _VALUES else 16,
    )
