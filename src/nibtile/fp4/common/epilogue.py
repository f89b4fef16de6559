"""The epilogue of the GEMMs that have no warp specialisation."""

import triton
import triton.language as tl

from nibtile.fp4.common.operand import load_vector


@triton.jit
def finish(
    sums: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    left_scale: "tl.tuple | None",
    weight_scale: "tl.tuple | None",
    bias: "tl.tuple | None",
    batch: tl.tensor,
    rows: tl.tensor,
    features: tl.tensor,
    row_count: tl.tensor,
    feature_count: tl.tensor,
) -> None:
    """Store float32 `sums`, along whose axes `rows` and `features` broadcast."""
    if left_scale is not None:
        sums *= load_vector(left_scale, rows, row_count)
    if weight_scale is not None:
        sums *= load_vector(weight_scale, features, feature_count, batch)
    if bias is not None:
        sums += load_vector(bias, features, feature_count, batch)
    out += batch * out_strides[0] + rows.to(tl.int64) * out_strides[1] + features.to(tl.int64) * out_strides[2]
    tl.store(out, sums, mask=(rows < row_count) & (features < feature_count))
