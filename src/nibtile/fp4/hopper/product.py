"""left @ weight.T on Hopper, for 16-bit rows and an FP4 weight. docs/fp4-hopper.md argues the design.

One program a processor runs three warpgroups. A loader fills a ring of stages in shared memory. Two multipliers decode
weights straight into wgmma's register operand, so they compute the transposed product: 64 features by `width` rows
each, where `width` is 8 to 256.

With `slices` of 2 or 4, a multiplier takes only 32 or 16 features, and its warps take different parts of K. Each
slice of the rows then has its own columns of the result, and the ending adds up the blocks in which slices match.
So narrow layers fill the GPU without partial sums going through memory. `tuning_hopper.py` has the sizes.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from nibtile.fp4.hopper.ending import Ending
from nibtile.fp4.hopper.loader import Ring, Sources, load
from nibtile.fp4.hopper.multiplier import multiply
from nibtile.fp4.hopper.partials import TOKEN, slot_floats
from nibtile.fp4.hopper.schedule import Problem
from nibtile.fp4.kernels.operand import block_size
from nibtile.fp4.packed import Stored
from nibtile.fp4.tuning_hopper import GROUPS, Plan, Tiling
from nibtile.runtime.kernels.gluon import Constants
from nibtile.runtime.kernels.launch import Launcher

_ROWS_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
_IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


# `Launcher` needs one compilation to serve every call, so only tensors that are always aligned may specialise it.
@gluon.jit(do_not_specialize=range(4, 26))
def _hopper_product_kernel(
    left: gl.tensor,
    codes: gl.tensor,
    scales: gl.tensor,
    scratch: gl.tensor,
    order: gl.tensor,
    table: gl.tensor,
    out: gl.tensor,
    left_scale: gl.tensor,
    weight_scale: gl.tensor,
    bias: gl.tensor,
    left_stride: gl.int64,
    codes_stride: gl.int64,
    scales_stride: gl.int64,
    out_matrix_stride: gl.int64,
    out_row_stride: gl.int64,
    left_scale_stride: gl.int64,
    weight_scale_matrix_stride: gl.int64,
    weight_scale_stride: gl.int64,
    bias_matrix_stride: gl.int64,
    bias_stride: gl.int64,
    token: gl.int64,
    matrices: gl.int32,
    rows: gl.int32,
    features: gl.int32,
    depth: gl.int32,
    splits: gl.int32,
    KIND: gl.constexpr,
) -> None:
    # A slot is one multiplier's share of one unit: four words a thread, and their scales.
    SLOTS: gl.constexpr = KIND.groups * KIND.units
    if KIND.packed:
        ring_scales = gl.allocate_shared_memory(
            gl.int16, [KIND.stages, SLOTS, 2048 // block_size(KIND.format)], _IN_ORDER
        )
    else:
        ring_scales = gl.allocate_shared_memory(gl.int32, [KIND.stages, SLOTS, 128], _IN_ORDER)
    ring = Ring(
        gl.allocate_shared_memory(KIND.dtype, [KIND.stages, KIND.width, 64 * KIND.units], _ROWS_LAYOUT),
        gl.allocate_shared_memory(gl.int32, [KIND.stages, SLOTS, 512], _IN_ORDER),
        ring_scales,
        gl.allocate_shared_memory(gl.int64, [KIND.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [KIND.stages, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(KIND.stages):
        mbarrier.init(ring.filled.index(stage), count=128 + KIND.tma)  # every thread's copies, and TMA's
        mbarrier.init(ring.emptied.index(stage), count=KIND.groups)
    if KIND.tma:
        fence_async_shared()

    problem = Problem(table, matrices, rows, features, depth, splits)
    sources = Sources(left, left_stride, order, codes, scales, codes_stride, scales_stride)
    ending = Ending(
        out,
        out_matrix_stride,
        out_row_stride,
        left_scale,
        left_scale_stride,
        weight_scale,
        weight_scale_matrix_stride,
        weight_scale_stride,
        bias,
        bias_matrix_stride,
        bias_stride,
        scratch,
        token,
    )
    gl.warp_specialize(
        [
            (load, (sources, problem, ring, KIND)),
            (multiply, (ending, problem, ring, 0, KIND)),
            (multiply, (ending, problem, ring, 1, KIND)),
        ],
        [4, 4],
        [KIND.registers, KIND.registers],
    )


class Variant(NamedTuple):
    """What a compilation is for, besides its tiling."""

    format: str
    layout: str
    left_dtype: torch.dtype
    out_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    scales_left: bool
    scales_weight: bool
    terms: int
    grouped: bool
    gathers: bool
    aligned: bool  # the result's rows are whole groups of eight values


@functools.cache
def _launcher(index: int, tiling: Tiling, variant: tuple[Any, ...]) -> tuple[Launcher, bool, int]:
    """Also whether the rows come by TMA, and the bytes of scratch that a program needs."""
    named = Variant(*variant)
    tma = tiling.width >= 128 and not named.gathers
    kind = Constants(
        **tiling._asdict(),
        groups=GROUPS,
        width=tiling.width,
        feature_tile=tiling.feature_tile,
        depth_tile=tiling.depth_tile,
        tma=tma,
        format=named.format,
        layout=named.layout,
        packed=named.layout == "fragments",
        dtype=gl.float16 if named.left_dtype == torch.float16 else gl.bfloat16,
        terms=named.terms,
        grouped=named.grouped,
        gathers=named.gathers,
        scales_left=named.scales_left,
        scales_weight=named.scales_weight,
        adds_bias=named.bias_dtype is not None,
        vector=8 if named.aligned else 1,
    )
    launcher = Launcher(_hopper_product_kernel, index, kind, num_warps=4, maxnreg=tiling.mean_registers)
    return launcher, tma, GROUPS * slot_floats(tiling.width) * 4


def product(
    left: Tensor,
    terms: int,
    left_scale: Tensor | None,
    weight: Stored,
    depth: int,
    bias: Tensor | None,
    out: Tensor,
    plan: Plan,
    table: Tensor | None = None,
    order: Tensor | None = None,
) -> None:
    """Fill `out [M, N]` or `[L, M, N]`, whose features are adjacent, from `left [L * M * terms, K]` in aligned rows.

    `weight` leads with an axis of matrices if `out` does, or if `table` says which rows belong to which matrix. Then
    `order` may say where in `left` those rows are. Every eager decode call comes through here, so it is kept flat.
    """
    (codes, scales, format, layout, weight_scale), (tiling, programs, splits) = weight, plan
    (*batch, rows, features), out_strides = out.shape, out.stride()
    matrices, out_row_stride = batch[0] if batch else 1, out_strides[-2]
    out_matrix_stride = out_strides[0] - rows * out_row_stride if matrices > 1 else 0
    variant = (
        format,
        layout,
        left.dtype,
        out.dtype,
        None if bias is None else bias.dtype,
        left_scale is not None,
        weight_scale is not None,
        terms,
        table is not None,
        order is not None,
        (features | out_matrix_stride | out_row_stride | out.data_ptr() >> 1) % 8 == 0,
    )
    launcher, tma, slot_bytes = _launcher(out.get_device(), tiling, variant)
    if tma:
        left_argument = TensorDescriptor.from_tensor(left, [tiling.row_tile, tiling.depth_tile], _ROWS_LAYOUT.value)
    # Without splits the scratch is never touched.
    scratch = codes.new_empty((programs * slot_bytes,)) if splits > 1 else codes
    launcher(
        programs,
        (left_argument if tma else left, codes, scales, scratch, order, table, out, left_scale, weight_scale, bias),
        left.stride(0) // 8,
        codes.stride(0),
        scales.stride(0),
        out_matrix_stride,
        out_row_stride,
        0 if left_scale is None else (0, *left_scale.stride())[-1],
        *((0, 0) if weight_scale is None else (0, 0, *weight_scale.stride())[-2:]),
        *((0, 0) if bias is None else (0, *bias.stride())[-2:]),
        TOKEN,
        matrices,
        rows * terms,
        features,
        depth,
        splits,
    )
