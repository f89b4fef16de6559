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
from nibtile.fp4.common.epilogue import Epilogue, scaled_and_biased
from nibtile.fp4.common.operand import as_operand, as_vector
from nibtile.fp4.params import FP4Operand
from nibtile.fp4.tiers.hopper.epilogue import as_rows, in_register_order
from nibtile.fp4.tiers.hopper.heuristics import OneWaveTiling
from nibtile.fp4.tiers.hopper.one_wave_weight import dequantize_step, feature_addresses, load_step
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels import clusters
from nibtile.runtime.kernels.arguments import at, kernel_config, strided
from nibtile.runtime.kernels.gluon import (
    barrier,
    first_rows,
    reinterpret,
    run_ptx,
    shared_start,
    special_register,
    tile_layout,
)
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pipeline import advance

_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_SUMMED = gl.constexpr(2)  # a named barrier, after one for each consumer's turn
_STAGED_ROWS = 512  # More only delay the consumers' loads of the weight.


@gluon.constexpr_function
def _named_barrier_ptx(kind: str, number: int) -> str:
    """Between the consumers. Triton takes the low numbers."""
    return f"bar.{kind} {8 + number}, 256;"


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
    """Its sums in register order, and a stage for the helper's. The finisher is the one with the LAST step."""
    clusters.cluster_arrive()
    codes, scales, strides, n, k = problem
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CFG.rows, 16])
    matrix, steps = gl.program_id(2).to(gl.int64), gl.cdiv(k, 128)
    weight, first = (codes + matrix * strides[0], scales + matrix * strides[1]), steps + LAST & 1
    features = [feature_addresses(weight, n, k, each, CFG) for each in (0, 1)]
    loaded = load_step(features, first, k, CFG)
    if first == 1:
        run_ptx(_named_barrier_ptx("arrive", 1 - LAST))

    clusters.cluster_wait()
    acc, turn, phase = gl.zeros([64, CFG.rows], gl.float32, ACC), 0, 0
    for step in range(first, steps, 2):
        units = dequantize_step(loaded, ACC, CFG)
        loaded, stage = load_step(features, step + 2, k, CFG), 2 * turn + first
        full, empty = _mbarriers(stage, CFG)
        clusters.wait_for_phase(full, phase)
        run_ptx(_named_barrier_ptx("sync", LAST))
        pending = warpgroup_mma_init(acc)
        for unit in gl.static_range(2):
            rows = ring.index(stage).slice(64 * unit, 64, 1).permute((1, 0))
            pending = warpgroup_mma(units[unit], rows, pending, is_async=True)
        run_ptx(_named_barrier_ptx("arrive", 1 - LAST))
        acc = warpgroup_mma_wait(0, deps=(pending,))
        clusters.arrive_in_every_cta(empty, CFG.cluster)
        turn, phase = advance(turn, phase, CFG.stages // 2)
    return in_register_order(acc), reinterpret(ring.index(steps & 1), gl.float32, [CFG.rows // 8, 512], _UNSWIZZLED)


@gluon.jit
def _helper(problem: gl.tuple, ring: gl.shared_memory_descriptor, CFG: gl.constexpr) -> None:
    acc, sums = _consumer(problem, ring, 0, CFG)
    barrier()
    sums.store(acc)
    run_ptx(_named_barrier_ptx("arrive", _SUMMED))
    run_ptx(_named_barrier_ptx("sync", 0))  # the turn that it was given last


@gluon.jit
def _add_helpers_sums(acc: gl.tensor, sums: gl.shared_memory_descriptor) -> gl.tensor:
    run_ptx(_named_barrier_ptx("sync", _SUMMED))
    return acc + sums.load(acc.type.layout)


@gluon.jit
def _offsets(tile: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    rows = gl.program_id(1) * tile.shape[0] + gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
    return rows[:, None], gl.program_id(0) * 64 + gl.arange(0, 64, gl.SliceLayout(0, tile.type.layout))[None, :]


@gluon.jit
def _finisher(
    problem: gl.tuple, ring: gl.shared_memory_descriptor, args: gl.tuple, m: gl.tensor, CFG: gl.constexpr
) -> None:
    acc, sums = _consumer(problem, ring, 1, CFG)
    gdc_wait()
    result = as_rows(_add_helpers_sums(acc, sums), CFG) * residual_scale(CFG.format, gl.bfloat16)
    matrix, n = gl.program_id(2).to(gl.int64), problem[3] // CFG.vector * CFG.vector
    result = scaled_and_biased(result, args, matrix, *_offsets(result), m, n)

    # Through its own stage, so that it stores whole lines in few instructions.
    OUT: gl.constexpr = args.out[0].dtype.element_ty
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    BITS: gl.constexpr = OUT.primitive_bitwidth
    stage = ring.index(gl.cdiv(problem[4], 128) + 1 & 1)
    lines = first_rows(reinterpret(stage, OUT, [CFG.rows * 32 // BITS, 64], tile_layout(64, BITS)), CFG.rows)
    lines.store(result.to(OUT))
    barrier()
    result = lines.load(LINES)
    offs_m, offs_n = _offsets(result)
    gl.store(at(args.out, (matrix, offs_m, offs_n)), result, (offs_m < m) & (offs_n < n))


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
        vector=1 if n % 8 else 8,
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
