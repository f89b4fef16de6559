"""left @ weight.T on Hopper, for 16-bit rows and an FP4 weight. docs/fp4-hopper.md argues the design.

One program a processor runs three warpgroups. A loader fills a ring of stages in shared memory. Two multipliers decode
weights straight into wgmma's register operand, so they compute the transposed product: 64 features by `width` rows
each, where `width` is 8 to 256. A width between two powers of two goes in two `parts`, which share the decoding.

With `slices` of 2 or 4, a multiplier takes only 32 or 16 features, and its warps take different parts of K. Each
slice of the rows then has its own columns of the result, and the ending adds up the blocks in which slices match.
So narrow layers fill the GPU without partial sums going through memory. `tuning_hopper.py` has the sizes.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from nibtile.fp4.common.operand import block_size
from nibtile.fp4.params import Stored
from nibtile.fp4.tiers.hopper.consumer import multiply
from nibtile.fp4.tiers.hopper.epilogue import Ending
from nibtile.fp4.tiers.hopper.fixup import Fixup, scratch_bytes
from nibtile.fp4.tiers.hopper.heuristics import GROUPS, Plan, Tiling
from nibtile.fp4.tiers.hopper.producer import Ring, Sources, load
from nibtile.fp4.tiers.hopper.scheduler import Problem
from nibtile.runtime.kernels.flags import new_nonce
from nibtile.runtime.kernels.gluon import Constants, describer
from nibtile.runtime.kernels.launcher import Launcher
from nibtile.runtime.memory import quick_empty

_ROWS_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
_IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


# `Launcher` needs one compilation to serve every call, so only tensors that are always aligned may specialise it.
@gluon.jit(do_not_specialize=range(5, 27))
def _hopper_product_kernel(
    left: gl.tensor,
    described: gl.tensor,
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
    matrices: gl.int32,
    rows: gl.int32,
    features: gl.int32,
    depth: gl.int32,
    splits: gl.int32,
    nonce: gl.int64,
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
    ring_left: gl.tuple = ()
    for part in gl.static_range(len(KIND.parts)):
        ring_left += (
            gl.allocate_shared_memory(KIND.dtype, [KIND.stages, KIND.parts[part], 64 * KIND.units], _ROWS_LAYOUT),
        )
    ring = Ring(
        ring_left,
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
    sources = Sources(left, left_stride, described, order, codes, scales, codes_stride, scales_stride)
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
    )
    fixup = Fixup(scratch, nonce)
    gl.warp_specialize(
        [
            (load, (sources, problem, ring, KIND)),
            (multiply, (ending, fixup, problem, ring, 0, KIND)),
            (multiply, (ending, fixup, problem, ring, 1, KIND)),
        ],
        [4, 4],
        [KIND.registers, KIND.registers],
    )


@functools.cache
def _launcher(index: int, tiling: Tiling, types: tuple[torch.dtype | None, ...], **kind: object) -> Launcher:
    """`types` are those that `kind` does not imply."""
    sizes = {name: getattr(tiling, name) for name in ("width", "parts", "feature_tile", "depth_tile")}
    constants = Constants(**tiling._asdict(), **sizes, groups=GROUPS, **kind)
    return Launcher(_hopper_product_kernel, index, constants, num_warps=4, maxnreg=tiling.mean_registers)


class Product:
    """Fills `out [M, N]` or `[L, M, N]`, whose features are adjacent, from `left [L * M * terms, K]` in aligned rows.

    `weight` leads with an axis of matrices if `out` does, or if a `table` says which rows belong to which matrix. Then
    `order` may say where in `left` those rows are. It is made for some tensors, keeps none of them, and can be called
    with any others that have the same types, shapes, strides and alignment.
    """

    def __init__(
        self,
        left: Tensor,
        left_scale: Tensor | None,
        weight: Stored,
        bias: Tensor | None,
        out: Tensor,
        table: Tensor | None = None,
        order: Tensor | None = None,
        *,
        plan: Plan,
        depth: int,
        terms: int = 1,
    ) -> None:
        (codes, scales, format, layout, weight_scale), (tiling, self._programs, splits, looks) = weight, plan
        (matrices, rows, features), row_stride = (1, *out.shape)[-3:], out.stride(-2)
        matrix_stride = out.stride(0) - rows * row_stride if matrices > 1 else 0
        tma = tiling.width >= 128 and order is None
        self._launch = _launcher(
            out.get_device(),
            tiling,
            (out.dtype, None if bias is None else bias.dtype),
            tma=tma,
            looks=looks,
            format=format,
            layout=layout,
            packed=layout == "fragments",
            dtype=gl.float16 if left.dtype == torch.float16 else gl.bfloat16,
            terms=terms,
            grouped=table is not None,
            gathers=order is not None,
            scales_left=left_scale is not None,
            scales_weight=weight_scale is not None,
            adds_bias=bias is not None,
            vector=8 if (features | matrix_stride | row_stride | out.data_ptr() >> 1) % 8 == 0 else 1,
        )
        self._numbers = (
            *(left.stride(0) // 8, codes.stride(0), scales.stride(0), matrix_stride, row_stride),
            *(_last_strides(left_scale)[1], *_last_strides(weight_scale), *_last_strides(bias)),
            *(matrices, rows * terms, features, depth, splits, new_nonce()),
        )
        self._scratch_bytes = scratch_bytes(self._programs * GROUPS, tiling.width) if splits > 1 else 0
        self._describe = describer(left, [tiling.parts[0], tiling.depth_tile], _ROWS_LAYOUT.value) if tma else None

    def __call__(
        self,
        left: Tensor,
        left_scale: Tensor | None,
        weight: Stored,
        bias: Tensor | None,
        out: Tensor,
        table: Tensor | None = None,
        order: Tensor | None = None,
    ) -> None:
        codes, scales, _, _, weight_scale = weight
        scratch = quick_empty(codes, (self._scratch_bytes,), (1,)) if self._scratch_bytes else codes  # then untouched
        described = None if self._describe is None else self._describe(left)
        tensors = left, described, codes, scales, scratch, order, table, out, left_scale, weight_scale, bias
        self._launch(self._programs, tensors, self._numbers)


def product(*tensors: Any, plan: Plan, depth: int, terms: int = 1) -> None:
    """One use of a `Product`."""
    Product(*tensors, plan=plan, depth=depth, terms=terms)(*tensors)


def _last_strides(vector: Tensor | None) -> tuple[int, ...]:
    return (0, 0) if vector is None else (0, 0, *vector.stride())[-2:]
