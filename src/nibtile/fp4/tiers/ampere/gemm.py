"""a @ weight.T on `mma.sync`, for 16-bit rows and a packed FP4 weight. docs/design/ampere.md argues the design.

The weight is the instruction's first operand, so a word of `fp4.fragments` is dequantised in registers into one
fragment, and the rows take the side that goes down to 8. A warp has all of a tile's rows, so that nothing is
dequantised twice. A CTA's warps share out the features and, in `slices`, K. CTAs share out tiles by Hopper's stream-K
scheduler. `heuristics.py` has the sizes.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.activation import epilogue_options
from nibtile.fp4.common.epilogue import Epilogue
from nibtile.fp4.common.fixup import Fixup, fixup_tile, workspace_bytes
from nibtile.fp4.common.operand import as_vector
from nibtile.fp4.common.scheduler import Problem, assign_work, receive_segment, request_segment
from nibtile.fp4.experts import Activation
from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.fp4.fragments import UNIT
from nibtile.fp4.params import FP4Operand
from nibtile.fp4.tiers.ampere.epilogue import as_parts, load_features, store
from nibtile.fp4.tiers.ampere.heuristics import Schedule
from nibtile.fp4.tiers.ampere.mainloop import Sources, mainloop
from nibtile.runtime.kernels.arguments import kernel_config, strided
from nibtile.runtime.kernels.gluon import element_type
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.semaphores import new_nonce


@gluon.jit(do_not_specialize=["a_stride", "panels", "m", "n", "k", "splits", "nonce"])
def _ampere_gemm_kernel(
    a: gl.tensor,
    codes: gl.tensor,
    scales: gl.tensor,
    workspace: gl.tensor,
    table: gl.tensor,
    order: "gl.tensor | None",
    args: gl.tuple,
    a_stride: gl.int64,
    panels: gl.int32,
    m: gl.int32,
    n: gl.int32,
    k: gl.int32,
    splits: gl.int32,
    nonce: gl.int64,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    pdl_wait(PDL)
    problem, sources = Problem(table, 1, m, n, k, splits), Sources(a, a_stride, codes, scales, panels)
    work = assign_work(problem, CFG)
    for number in tl.range(work.segments, disable_licm=True):  # what it hoisted would spill
        segment = receive_segment(request_segment(problem, work, number, CFG), CFG)
        if CFG.block_m <= 32:  # now, so that the end need not wait for them
            features = load_features(args, problem, segment, CFG)
        acc = mainloop(problem, sources, order, segment, CFG)
        parts, finishes = as_parts(acc, CFG), segment.is_whole
        if not finishes:
            fixup, owns = Fixup(workspace, nonce), segment.end == work.steps
            parts, finishes = fixup_tile(parts, fixup, gl.program_id(0), segment.first_cta, owns, 0, CFG)
        if finishes:
            if CFG.block_m > 32:
                features = load_features(args, problem, segment, CFG)
            for part in gl.static_range(len(parts)):
                store(parts[part], features, args, problem, segment, part, CFG)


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
    terms: int = 1,
    activation: Activation | None = None,
) -> None:
    """Fill `out [M, N]` from `a [M * terms, K]` in aligned rows.

    With a `table` that says which rows belong to which matrix, `weight` leads with an axis of them. Then `order` may
    say where in `a` those rows are. With a gated `activation` the weight has 2N rows.
    """
    (codes, scales, format, _, weight_scale), (tiling, ctas, splits, polls), (m, n) = weight, schedule, out.shape
    tile_floats = tiling.block_m // terms * tiling.block_n
    config = kernel_config(
        **tiling._asdict(),
        **{name: getattr(tiling, name) for name in ("block_n", "block_k", "stage_bytes", "part_rows")},
        **epilogue_options(activation),
        format=format,
        blocks=UNIT // BLOCK_SIZES[format],
        dtype=element_type(a.dtype),
        terms=terms,
        grouped=table is not None,
        waits_for_routing=False,
        groups=1,
        tile_floats=tile_floats,
        polls=polls,
        vector=1 if n % 4 else 4,
    )
    workspace = codes.new_empty(workspace_bytes(ctas, tile_floats)) if splits > 1 else codes  # or it goes untouched
    launch(
        _ampere_gemm_kernel,
        (ctas,),
        *(a, codes, scales, workspace, codes if table is None else table, order),
        Epilogue(strided(out), as_vector(a_scale), as_vector(weight_scale), as_vector(bias)),
        *(a.stride(0) // 8, codes.shape[-3], m * terms, n * (activation.parts if activation else 1), a.shape[1]),
        *(splits, new_nonce(), config),
        num_warps=tiling.warps,
        maxnreg=tiling.registers,
    )
