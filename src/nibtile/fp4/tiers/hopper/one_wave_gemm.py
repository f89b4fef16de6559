"""Tiled `dense_rows` times a weight that is not packed, where one wave of CTAs covers the result without splitting K.

Such a GEMM is too short to pay for `gemm.py`'s fixup. A CTA has 64 features by 64 or 128 rows. Two consumers take turns
at K, in steps of 128, load the weight straight to registers, and add their sums through shared memory. So many narrow
tiles would ask too much of L2, so a cluster's CTAs share their rows by multicast. `heuristics.one_wave_tiling` has the
sizes.

The kernel in front is `dense_rows`, which lets this one start only after its own wait. So the weight is read at once.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nibtile.fp4.common.dequantize import residual_scale
from nibtile.fp4.common.epilogue import Epilogue, epilogue
from nibtile.fp4.common.operand import as_operand, as_vector, block_size, scale_offsets, word_offsets
from nibtile.fp4.params import FP4Operand
from nibtile.fp4.tiers.hopper.dequantize import THREADS, dequantize_rows, rows_unit, with_folding
from nibtile.fp4.tiers.hopper.epilogue import as_rows
from nibtile.fp4.tiers.hopper.fixup import in_register_order
from nibtile.fp4.tiers.hopper.heuristics import OneWaveTiling
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels import clusters
from nibtile.runtime.kernels.arguments import kernel_config, strided
from nibtile.runtime.kernels.gluon import (
    barrier,
    in_pairs,
    reinterpret,
    run_ptx,
    shared_start,
    special_register,
    tile_layout,
    warp_all,
)
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pipeline import advance

_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_SUMMED = gl.constexpr(2)  # a barrier between the consumers, after one for each's turn
_STAGED_ROWS = 512  # More only delay the consumers' loads of the weight.


@gluon.constexpr_function
def _meeting_ptx(kind: str, number: int) -> str:
    """Triton takes the named barriers with low numbers."""
    return f"bar.{kind} {8 + number}, 256;"


@gluon.jit
def _axis(AXIS: gl.constexpr, SIZE: gl.constexpr) -> gl.tensor:
    """Of `[pair, lane, word]`."""
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, THREADS)))[:, None][:, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(2 - AXIS, gl.SliceLayout(0, THREADS))).expand_dims(2 - AXIS)[
            None, :, :
        ]


@gluon.jit
def _addresses(weight: gl.tuple, n: gl.tensor, k: gl.tensor, ODD: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """Of a thread's 32 codes at the first step, and as a scalar of their one or two scale bytes."""
    BLOCK: gl.constexpr = block_size(CFG.format)
    first, thread = gl.program_id(0) * 64 + ODD, special_register("tid.x") & 127
    codes = weight[0].to(gl.pointer_type(gl.int32))
    codes += word_offsets(gl.minimum(first + 2 * _axis(0, 32), n - 1), 4 * _axis(1, 4), k // 8, CFG.layout)
    feature = gl.minimum(first + thread // 4 * 2, n - 1)
    scales = weight[1] + scale_offsets(feature, thread % 4 * (32 // BLOCK), k // BLOCK, CFG.layout)
    return codes + _axis(2, 4), scales.to(gl.pointer_type(gl.uint8 if BLOCK == 32 else gl.uint16))


@gluon.jit
def _load_step(features: gl.tuple, step: gl.tensor, k: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """Both features' words and scales. Past K the scales are 0, which makes any word finite, and the rows are 0."""
    if CFG.layout == "aiter":
        codes_on, scales_on = step * 256, (step >> 1) * 256 + (step & 1) * 2
    else:
        codes_on, scales_on = step * 16, step * (512 if CFG.layout == "blocked" else 4)
    left = k - 128 * step
    loaded: gl.tuple = ()
    for each in gl.static_range(2):
        codes = gl.max_contiguous(gl.multiple_of(features[each][0] + codes_on, [16, 16, 16]), [1, 1, 4])
        scales = gl.load(features[each][1] + scales_on, 32 * (special_register("tid.x") & 3) < left, 0)
        loaded += (gl.load(codes, 32 * _axis(1, 4) < left, 0), scales.to(gl.int32))
    return loaded


@gluon.jit
def _dequantize(loaded: gl.tuple, ACC: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    scales = [
        gl.full([1, 128], loaded[each], gl.int32, gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0])) for each in (1, 3)
    ]
    units: gl.tuple = ()
    for unit in gl.static_range(2):
        scale_byte = gl.to_tensor(unit if CFG.format == "nvfp4" else 0)
        values = dequantize_rows(*rows_unit((loaded[0], loaded[2]), scales, scale_byte, unit, CFG), CFG)
        units += (in_pairs(gl.convert_layout(values, gl.DotOperandLayout(0, ACC, 2), assert_trivial=True)),)
    return units


@gluon.jit
def _mbarriers(stage: gl.tensor, CFG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The addresses of a stage's full and empty one, which follow the rows."""
    full = shared_start() + CFG.stages * CFG.rows * 256 + 16 * stage
    return full, full + 8


@gluon.jit
def _producer(a: gl.tensor, k: gl.tensor, CFG: gl.constexpr) -> None:
    """It outlasts the other CTAs' last arrivals. Only one warp waits for them: any other could miss a phase."""
    steps, stage, phase = gl.cdiv(k, 128), 0, 0
    a += (gl.program_id(2) * gl.num_programs(1) + gl.program_id(1)) * steps * (CFG.rows * 128)
    clusters.cluster_arrive()
    clusters.cluster_wait()
    gdc_wait()
    gdc_launch_dependents()
    for step in range(gl.where(special_register("tid.x") & 127 < 32, steps + CFG.stages, 0)):
        full, empty = _mbarriers(stage, CFG)
        if step >= CFG.stages:
            clusters.wait_for_phase(empty, phase ^ 1)
        if step < steps:
            target = shared_start() + stage * (CFG.rows * 256)
            clusters.multicast(target, a + step * (CFG.rows * 128), CFG.rows * 256, full, CFG.cluster)
        stage, phase = advance(stage, phase, CFG.stages)


@gluon.jit
def _consumer(problem: gl.tuple, ring: gl.shared_memory_descriptor, LAST: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """Its sums in register order, and the other's stage. The one with the LAST step has its turn after the other's."""
    clusters.cluster_arrive()
    codes, scales, strides, n, k = problem
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CFG.rows, 16])
    matrix, steps = gl.program_id(2).to(gl.int64), gl.cdiv(k, 128)
    weight, first = (codes + matrix * strides[0], scales + matrix * strides[1]), steps + LAST & 1
    features = [_addresses(weight, n, k, each, CFG) for each in (0, 1)]
    loaded = _load_step(features, first, k, CFG)
    if first == 1:
        run_ptx(_meeting_ptx("arrive", 1 - LAST))

    acc, turn, phase = gl.zeros([64, CFG.rows], gl.float32, ACC), 0, 0
    for step in range(first, steps, 2):
        if CFG.format == "mxfp4" and warp_all(gl.maximum(loaded[1], loaded[3]) <= 128):
            units = _dequantize(loaded, ACC, with_folding(CFG, CFG.format == "mxfp4"))
        else:
            units = _dequantize(loaded, ACC, CFG)
        loaded, stage = _load_step(features, step + 2, k, CFG), 2 * turn + first
        full, empty = _mbarriers(stage, CFG)
        clusters.wait_for_phase(full, phase)
        run_ptx(_meeting_ptx("sync", LAST))
        pending = warpgroup_mma_init(acc)
        for unit in gl.static_range(2):
            rows = ring.index(stage).slice(64 * unit, 64, 1).permute((1, 0))
            pending = warpgroup_mma(units[unit], rows, pending, is_async=True)
        run_ptx(_meeting_ptx("arrive", 1 - LAST))
        acc = warpgroup_mma_wait(0, deps=(pending,))
        clusters.arrive_in_every_cta(empty, CFG.cluster)
        turn, phase = advance(turn, phase, CFG.stages // 2)
    return in_register_order(acc), reinterpret(ring.index(steps & 1), gl.float32, [CFG.rows // 8, 512], _UNSWIZZLED)


@gluon.jit
def _helper(problem: gl.tuple, ring: gl.shared_memory_descriptor, CFG: gl.constexpr) -> None:
    acc, sums = _consumer(problem, ring, 0, CFG)
    barrier()
    sums.store(acc)
    run_ptx(_meeting_ptx("arrive", _SUMMED))
    run_ptx(_meeting_ptx("sync", 0))  # the turn that it was given last


@gluon.jit
def _finisher(
    problem: gl.tuple, ring: gl.shared_memory_descriptor, args: gl.tuple, m: gl.tensor, CFG: gl.constexpr
) -> None:
    acc, sums = _consumer(problem, ring, 1, CFG)
    gdc_wait()
    run_ptx(_meeting_ptx("sync", _SUMMED))
    result = as_rows(acc + sums.load(acc.type.layout), CFG) * residual_scale(CFG.format, gl.bfloat16)
    offs_m = gl.program_id(1) * CFG.rows + gl.arange(0, CFG.rows, gl.SliceLayout(1, result.type.layout))[:, None]
    offs_n = gl.program_id(0) * 64 + gl.arange(0, 64, gl.SliceLayout(0, result.type.layout))[None, :]
    epilogue(result, args, gl.program_id(2).to(gl.int64), offs_m, offs_n, m, problem[3] // CFG.vector * CFG.vector)


@gluon.jit(do_not_specialize=["m", "n", "k"])
def _hopper_one_wave_kernel(
    a: gl.tensor,
    weight: gl.tuple,
    args: gl.tuple,
    m: gl.int32,
    n: gl.int32,
    k: gl.int32,
    CFG: gl.constexpr,
    CLUSTER: gl.constexpr,
) -> None:
    ring = gl.allocate_shared_memory(gl.bfloat16, [CFG.stages, CFG.rows, 128], tile_layout(128))
    room = gl.allocate_shared_memory(gl.int8, [8, 128], _UNSWIZZLED)  # for the mbarriers
    for stage in gl.static_range(CFG.stages):
        full, empty = _mbarriers(stage, CFG)
        clusters.init_mbarrier(full, 1)
        clusters.init_mbarrier(empty, 4 * CLUSTER)
    problem = weight.codes, weight.scales, [gl.to_tensor(each) for each in weight.strides], n, k
    gl.warp_specialize(
        [(_finisher, (problem, ring, args, m, CFG)), (_helper, (problem, ring, CFG)), (_producer, (a, k, CFG))],
        [4, 4],
        [160, 24],
    )
    room._keep_alive()


def one_wave_gemm(
    a: Tensor,
    a_scale: Tensor | None,
    weight: FP4Operand,
    bias: Tensor | None,
    out: Tensor,
    tiling: OneWaveTiling,
    k: int,
) -> None:
    """Fill `out [L, M, N]`, from `a` in tiles of the tiling's rows, and a dense and aligned weight of L matrices."""
    (matrices, m, n), (rows, cluster), format, layout = out.shape, tiling, weight.format, weight.layout
    config = kernel_config(
        format=format,
        layout=layout,
        packed=False,
        folds=False,
        dtype=gl.bfloat16,
        rows=rows,
        stages=_STAGED_ROWS // rows,
        cluster=cluster,
        terms=1,
        slices=1,
        vector=2 - n % 2,
    )
    launch(
        _hopper_one_wave_kernel,
        (ceil_div(n, 64 * cluster), ceil_div(m, rows), matrices),
        *(a, as_operand(weight, k)),
        Epilogue(strided(out), as_vector(a_scale), as_vector(weight.global_scale), as_vector(bias)),
        *(m, n, k, config),
        CLUSTER=cluster,
        num_warps=4,
        maxnreg=120,
    )
