"""a @ weight.T on Hopper, for 16-bit or FP8 rows and an FP4 weight. docs/design/fp4-hopper.md argues the design.

One CTA per SM runs three warpgroups. A producer fills a pipeline in shared memory. Two consumers dequantise
weights straight into wgmma's register operand, so they compute the transposed GEMM: 64 features by `width` rows
each, where `width` is 8 to 288. A width between two powers of two goes in two `parts`, which share the dequantising.

With `slices` of 2 or 4, a consumer takes only 32 or 16 features, and its warps take different parts of K. Each
slice of the rows then has its own columns of the result, and the epilogue adds up the blocks in which slices match.
So narrow layers fill the GPU without partial accumulators going through memory. `heuristics.py` has the sizes.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from nibtile.fp4.common.activation import epilogue_options
from nibtile.fp4.common.fixup import Fixup, workspace_bytes
from nibtile.fp4.common.operand import block_size
from nibtile.fp4.common.scheduler import Problem
from nibtile.fp4.experts import Activation
from nibtile.fp4.params import FP4Operand
from nibtile.fp4.tiers.hopper.consumer import consumer
from nibtile.fp4.tiers.hopper.epilogue import EpilogueArgs
from nibtile.fp4.tiers.hopper.heuristics import GROUPS, Schedule
from nibtile.fp4.tiers.hopper.producer import SharedStorage, Sources, producer
from nibtile.runtime.kernels.arguments import kernel_config
from nibtile.runtime.kernels.gluon import element_type, tile_layout, tma_descriptor
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pipeline import new_pipeline
from nibtile.runtime.kernels.semaphores import new_nonce

_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


# Only tensors that are always aligned specialise it, so that new sizes compile nothing.
@gluon.jit(do_not_specialize=range(5, 27))
def _hopper_gemm_kernel(
    a: gl.tensor,
    a_desc: gl.tensor,
    codes: gl.tensor,
    scales: gl.tensor,
    workspace: gl.tensor,
    order: gl.tensor,
    table: gl.tensor,
    out: gl.tensor,
    a_scale: gl.tensor,
    weight_scale: gl.tensor,
    bias: gl.tensor,
    a_stride: gl.int64,
    codes_stride: gl.int64,
    scales_stride: gl.int64,
    out_matrix_stride: gl.int64,
    out_row_stride: gl.int64,
    a_scale_stride: gl.int64,
    weight_scale_matrix_stride: gl.int64,
    weight_scale_stride: gl.int64,
    bias_matrix_stride: gl.int64,
    bias_stride: gl.int64,
    matrices: gl.int32,
    m: gl.int32,
    n: gl.int32,
    k: gl.int32,
    splits: gl.int32,
    nonce: gl.int64,
    CFG: gl.constexpr,
) -> None:
    # A slot is one consumer's share of one unit: four words a thread, and their scales.
    SLOTS: gl.constexpr = CFG.groups * CFG.units
    if CFG.packed:
        smem_scales = gl.allocate_shared_memory(
            gl.int16, [CFG.stages, SLOTS, 2048 // block_size(CFG.format)], _UNSWIZZLED
        )
    else:
        smem_scales = gl.allocate_shared_memory(gl.int32, [CFG.stages, SLOTS, 128], _UNSWIZZLED)
    ROWS_LAYOUT: gl.constexpr = tile_layout(64 * CFG.units, 128 // CFG.a_vector)
    smem_a: gl.tuple = ()
    for part in gl.static_range(len(CFG.parts)):
        smem_a += (gl.allocate_shared_memory(CFG.dtype, [CFG.stages, CFG.parts[part], 64 * CFG.units], ROWS_LAYOUT),)
    smem = SharedStorage(
        smem_a,
        gl.allocate_shared_memory(gl.int32, [CFG.stages, SLOTS, 512], _UNSWIZZLED),
        smem_scales,
        gl.allocate_shared_memory(gl.float32, [CFG.stages, CFG.units, 64], _UNSWIZZLED)
        if CFG.scales_rows
        else smem_scales,
        new_pipeline(CFG.stages, CFG.commits, CFG.groups),
    )
    if CFG.tma:
        fence_async_shared()

    problem = Problem(table, matrices, m, n, k, splits)
    row_scales = weight_scale if CFG.scales_rows else codes, weight_scale_matrix_stride, weight_scale_stride
    sources = Sources(a, a_stride, a_desc, order, codes, scales, codes_stride, scales_stride, row_scales)
    epilogue = EpilogueArgs(
        out,
        out_matrix_stride,
        out_row_stride,
        a_scale,
        a_scale_stride,
        weight_scale,
        weight_scale_matrix_stride,
        weight_scale_stride,
        bias,
        bias_matrix_stride,
        bias_stride,
        scales,
        scales_stride,
    )
    fixup = Fixup(workspace, nonce)
    gl.warp_specialize(
        [
            (producer, (sources, problem, smem, CFG)),
            (consumer, (epilogue, fixup, problem, smem, 0, CFG)),
            (consumer, (epilogue, fixup, problem, smem, 1, CFG)),
        ],
        [4, 4],
        [CFG.registers, CFG.registers],
    )


def gemm(
    a: Tensor,
    a_scale: Tensor | None,
    weight: FP4Operand,
    bias: Tensor | None,
    out: Tensor,
    table: Tensor | None = None,
    order: Tensor | None = None,
    *,
    schedule: Schedule,
    k: int,
    terms: int = 1,
    activation: Activation | None = None,
    transposed: bool = False,
) -> None:
    """Fill `out [M, N]` or `[L, M, N]`, whose last axis is contiguous, from `a [L * M * terms, K]` in aligned rows.

    `weight` leads with an axis of matrices if `out` does, or if a `table` says which rows belong to which matrix. Then
    `order` may say where in `a` those rows are. Rows in E4M3 round the weight to that too. With a gated
    `activation` the weight has 2N rows, and `transposed` it is `[K, N]`. These three need a packed weight.
    """
    (codes, scales, format, layout, weight_scale), (tiling, ctas, splits, polls) = weight, schedule
    (matrices, m, n), row_stride = (1, *out.shape)[-3:], out.stride(-2)
    matrix_stride = out.stride(0) - m * row_stride if matrices > 1 else 0
    tma, gated = tiling.width >= 128 and order is None, activation is not None and activation.gated
    scales_rows = transposed and weight_scale is not None and weight_scale.ndim > 0
    config = kernel_config(
        **tiling._asdict(),
        **{name: getattr(tiling, name) for name in ("width", "parts", "block_n", "block_k")},
        groups=GROUPS,
        **epilogue_options(activation),
        widths=(tiling.width,) if table is None else tiling.routed_widths,
        tma=tma,
        commits=128 + tma,  # every thread's copies, and TMA's
        a_vector=16 // a.itemsize,  # the elements of one copy
        fp8=a.itemsize == 1,
        folds=a.itemsize == 2 and format == "mxfp4" and layout == "fragments" and not transposed,
        transposed=transposed,
        fixes_up=True,
        polls=polls,
        format=format,
        layout=layout,
        packed=layout == "fragments",
        dtype=element_type(a.dtype),
        terms=terms,
        grouped=table is not None,
        gathers=order is not None,
        waits_for_routing=order is not None,  # only an expert layer's first GEMM comes right after it
        tile_floats=64 * tiling.width,
        scales_a=a_scale is not None,
        scales_weight=weight_scale is not None and not scales_rows,
        scales_rows=scales_rows,
        adds_bias=bias is not None,
        vector=8 if (n | matrix_stride | row_stride | out.data_ptr() >> 1) % 8 == 0 else 1,
    )
    # With no split it goes untouched.
    workspace = codes.new_empty(workspace_bytes(ctas * GROUPS, 64 * tiling.width)) if splits > 1 else codes
    launch(
        _hopper_gemm_kernel,
        (ctas,),
        *(a, tma_descriptor(a, tiling.parts[0], tiling.block_k) if tma else None, codes, scales, workspace),
        *(order, table, out, a_scale, weight_scale, bias),
        *(a.stride(0) * a.itemsize // 16, codes.stride(0), scales.stride(0), matrix_stride, row_stride),
        *(_last_strides(a_scale)[1], *_last_strides(weight_scale), *_last_strides(bias)),
        *(matrices, m * terms, n * (1 + gated), k, splits, new_nonce(), config),
        num_warps=4,
        maxnreg=tiling.mean_registers,
    )


def _last_strides(vector: Tensor | None) -> tuple[int, ...]:
    return (0, 0) if vector is None else (0, 0, *vector.stride())[-2:]
