"""Loading tiles of queries and of cached rows, FP8 ones included."""

import triton
import triton.language as tl

from nibtile.mla.common.features import feature_pointers
from nibtile.mla.params import SCALE_GROUP
from nibtile.runtime.kernels.arguments import offset_of
from nibtile.runtime.kernels.minifloats import e4m3_values

GROUP = tl.constexpr(SCALE_GROUP)


@triton.jit
def rows_at(x: tl.tuple, index: tl.tuple, present: tl.tensor) -> tl.tuple:
    """A source for `load_rows`."""
    return x, offset_of(x, index), present


@triton.jit
def load_rows(
    source: tl.tuple,
    first_feature: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    LANES: tl.constexpr = 0,
    ALIGN: tl.constexpr = 1,
) -> tl.tensor:
    """A tile `[rows, TILE]` of `source = (a Strided, row offsets, which rows exist)`, with zeros elsewhere."""
    x, rows, present = source
    features = first_feature + tl.arange(0, TILE)
    mask = present[:, None]
    if WIDTH % TILE:
        mask &= (features < WIDTH)[None, :]
    return tl.load(feature_pointers(x, rows, features, LANES, ALIGN), mask=mask, other=0)


@triton.jit
def dequantized(
    codes: tl.tensor, scales: tl.tuple, first_feature: tl.tensor, WIDTH: tl.constexpr, CAPABILITY: tl.constexpr
) -> tl.tensor:
    """A tile of FP8 bytes in float32. `scales` is a source, as for `load_rows`."""
    x, rows, present = scales
    ROWS: tl.constexpr = codes.shape[0]
    TILE: tl.constexpr = codes.shape[1]
    GROUPS: tl.constexpr = max(TILE // GROUP, 1)
    groups = first_feature // GROUP + tl.arange(0, GROUPS)
    mask = present[:, None] & (groups < WIDTH // GROUP)[None, :]
    factors = tl.load((x.ptr + rows)[:, None] + groups.to(tl.int64)[None, :] * x.strides[2], mask=mask, other=0.0)
    factors = factors[:, :, None].broadcast_to(ROWS, GROUPS, TILE // GROUPS).reshape(ROWS, TILE)
    return e4m3_values(codes, CAPABILITY).to(tl.float32) * factors
