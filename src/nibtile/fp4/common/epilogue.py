"""The epilogue of the GEMMs that have no warp specialisation."""

import triton
import triton.language as tl

from nibtile.fp4.common.operand import load_vector


@triton.jit
def epilogue(
    acc: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    a_scale: "tl.tuple | None",
    weight_scale: "tl.tuple | None",
    bias: "tl.tuple | None",
    batch: tl.tensor,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
) -> None:
    """Store float32 `acc`, along whose axes `offs_m` and `offs_n` broadcast."""
    if a_scale is not None:
        acc *= load_vector(a_scale, offs_m, m)
    if weight_scale is not None:
        acc *= load_vector(weight_scale, offs_n, n, batch)
    if bias is not None:
        acc += load_vector(bias, offs_n, n, batch)
    out += batch * out_strides[0] + offs_m.to(tl.int64) * out_strides[1] + offs_n.to(tl.int64) * out_strides[2]
    tl.store(out, acc, mask=(offs_m < m) & (offs_n < n))
