"""`dense_rows` times a weight that is not packed, where one wave of CTAs covers the result without splitting K.

Such a GEMM is too short to pay for `gemm.py`'s fixup. A CTA has 64 features by 64 or 128 rows, and its three warpgroups
take turns at K, in steps of 128. Each has its own ring of rows, which come by TMA, and loads the weight straight to
registers. They add their sums through shared memory. `heuristics.one_wave_rows` has the sizes.

The kernel in front is `dense_rows`, which lets this one start only after its own wait. So the weight is read at once.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nibtile.fp4.common.dequantize import residual_scale
from nibtile.fp4.common.epilogue import Epilogue, epilogue
from nibtile.fp4.common.operand import as_operand, as_vector, block_size, scale_offsets, word_offsets
from nibtile.fp4.params import FP4Operand
from nibtile.fp4.tiers.hopper.dequantize import THREADS, dequantize_rows, rows_unit
from nibtile.fp4.tiers.hopper.epilogue import as_rows
from nibtile.fp4.tiers.hopper.fixup import in_register_order
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import kernel_config, strided
from nibtile.runtime.kernels.gluon import barrier, prefetch, reinterpret, tma_descriptor, tma_load
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pipeline import advance, mbarriers

_PREFETCHED_STEPS = gl.constexpr(16)
_STAGED_ROWS, _REGISTERS = 256, 168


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
def _addresses(weight: gl.tuple, feature: gl.tensor, k: gl.tensor, CFG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Of a thread's 32 codes at the first step, and of their one or two scale bytes."""
    BLOCK: gl.constexpr = block_size(CFG.format)
    codes = weight[0].to(gl.pointer_type(gl.int32))
    codes += word_offsets(feature, 4 * _axis(1, 4), k // 8, CFG.layout) + _axis(2, 4)
    scales = weight[1] + scale_offsets(feature, _axis(1, 4) * (32 // BLOCK), k // BLOCK, CFG.layout)
    return codes, scales.to(gl.pointer_type(gl.uint8 if BLOCK == 32 else gl.uint16))


@gluon.jit
def _at_step(addresses: gl.tuple, step: gl.tensor, CFG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    if CFG.layout == "aiter":
        codes_on, scales_on = step * 256, step // 2 * 256 + step % 2 * 2
    else:
        codes_on, scales_on = step * 16, step * (512 if CFG.layout == "blocked" else 4)
    return gl.max_contiguous(gl.multiple_of(addresses[0] + codes_on, [16, 16, 16]), [1, 1, 4]), addresses[1] + scales_on


@gluon.jit
def _load_step(features: gl.tuple, step: gl.tensor, k: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """Both features' words and scales, which are 0 past K."""
    inside = 32 * _axis(1, 4) < k - 128 * step
    loaded: gl.tuple = ()
    for each in gl.static_range(2):
        codes, scales = _at_step(features[each], step, CFG)
        loaded += (gl.load(codes, inside, 0), gl.load(scales, inside, 0))
    return loaded


@gluon.jit
def _load_rows(desc: gl.tensor, place: gl.tuple, ring: gl.tuple, stage: gl.tensor, wanted: gl.tensor) -> None:
    smem, full = ring
    mbarrier.expect(full.index(stage), smem.shape[1] * 256, pred=wanted)
    tma_load(desc, [place[0], place[1] * 128], full.index(stage), smem.index(stage), pred=wanted)


@gluon.jit
def _multiply(problem: gl.tuple, ring: gl.tuple, GROUP: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """A warpgroup's sums, in register order."""
    a_desc, codes, scales, strides, m, n, k = problem
    ROWS: gl.constexpr = CFG.rows
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    matrix, even = gl.program_id(2).to(gl.int64), gl.program_id(0) * 64 + 2 * _axis(0, 32)
    weight = codes + matrix * strides[0], scales + matrix * strides[1]
    features = [_addresses(weight, gl.minimum(even + each, n - 1), k, CFG) for each in (0, 1)]
    loaded, steps = _load_step(features, GROUP, k, CFG), gl.cdiv(k, 128)
    for ahead in range(GROUP + CFG.groups, gl.minimum(steps, _PREFETCHED_STEPS), CFG.groups):
        for feature in gl.static_range(2):
            later, inside = _at_step(features[feature], ahead, CFG), 32 * _axis(1, 4) < k - 128 * ahead
            prefetch(later[0], inside, 4)
            prefetch(later[1], inside, 1)
    first_row = gl.program_id(2) * m + gl.program_id(1) * ROWS
    gdc_wait()
    gdc_launch_dependents()
    for early in gl.static_range(CFG.stages):
        _load_rows(a_desc, (first_row, GROUP + early * CFG.groups), ring, early, GROUP + early * CFG.groups < steps)

    acc, stage, phase = gl.zeros([64, ROWS], gl.float32, ACC), 0, 0
    for step in range(GROUP, steps, CFG.groups):
        words, scale_words = (loaded[0], loaded[2]), [loaded[each].to(gl.int32).reshape([1, 128]) for each in (1, 3)]
        loaded = _load_step(features, step + CFG.groups, k, CFG)
        units: gl.tuple = ()
        for unit in gl.static_range(2):
            scale_byte = gl.to_tensor(unit if CFG.format == "nvfp4" else 0)
            units += (dequantize_rows(*rows_unit(words, scale_words, scale_byte, unit, CFG), CFG),)
        mbarrier.wait(ring[1].index(stage), phase)
        pending = warpgroup_mma_init(acc)
        for unit in gl.static_range(2):
            values = gl.convert_layout(units[unit], gl.DotOperandLayout(0, ACC, 2), assert_trivial=True)
            rows = ring[0].index(stage).slice(64 * unit, 64, 1).permute((1, 0))
            pending = warpgroup_mma(values, rows, pending, is_async=True)
        acc = warpgroup_mma_wait(0, deps=(pending,))
        barrier()
        refilled = step + CFG.stages * CFG.groups
        _load_rows(a_desc, (first_row, refilled), ring, stage, refilled < steps)
        stage, phase = advance(stage, phase, CFG.stages)
    return (in_register_order(acc),)


@gluon.jit
def _sums_in(ring: gl.tuple) -> gl.shared_memory_descriptor:
    """Its first stage is as large as an accumulator."""
    return reinterpret(
        ring[0].index(0), gl.float32, [ring[0].shape[1] // 8, 512], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    )


@gluon.jit
def _helper(problem: gl.tuple, ring: gl.tuple, GROUP: gl.constexpr, CFG: gl.constexpr) -> None:
    _sums_in(ring).store(_multiply(problem, ring, GROUP, CFG)[0])


@gluon.jit(do_not_specialize=["m", "n", "k"])
def _hopper_one_wave_kernel(
    a: gl.tensor,
    a_desc: gl.tensor,
    weight: gl.tuple,
    args: gl.tuple,
    m: gl.int32,
    n: gl.int32,
    k: gl.int32,
    CFG: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = CFG.rows
    rings: gl.tuple = ()
    for _ in gl.static_range(CFG.groups):
        rings += (
            (gl.allocate_shared_memory(gl.bfloat16, [CFG.stages, ROWS, 128], a_desc.layout), mbarriers(CFG.stages, 1)),
        )
    fence_async_shared()
    problem = a_desc, weight.codes, weight.scales, [gl.to_tensor(each) for each in weight.strides], m, n, k
    (acc,) = gl.warp_specialize(
        [
            (_multiply, (problem, rings[0], 0, CFG)),
            (_helper, (problem, rings[1], 1, CFG)),
            (_helper, (problem, rings[2], 2, CFG)),
        ],
        [4, 4],
        [CFG.registers, CFG.registers],
    )
    for group in gl.static_range(1, CFG.groups):
        acc += _sums_in(rings[group]).load(acc.type.layout)

    matrix, first_row, first_feature = gl.program_id(2).to(gl.int64), gl.program_id(1) * ROWS, gl.program_id(0) * 64
    result = as_rows(acc, CFG) * residual_scale(CFG.format, gl.bfloat16)
    offs_m = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, result.type.layout))[:, None]
    offs_n = first_feature + gl.arange(0, 64, gl.SliceLayout(0, result.type.layout))[None, :]
    epilogue(result, args, matrix, offs_m, offs_n, m, n // CFG.vector * CFG.vector)


def one_wave_gemm(
    a: Tensor, a_scale: Tensor | None, weight: FP4Operand, bias: Tensor | None, out: Tensor, rows: int, k: int
) -> None:
    """Fill `out [L, M, N]`, from `a [L * M, K]` that was reordered, and a dense and aligned weight of L matrices."""
    (matrices, m, n), format, layout = out.shape, weight.format, weight.layout
    sizes = {
        "groups": 3,
        "stages": _STAGED_ROWS // rows,
        "registers": _REGISTERS,
        "rows": rows,
        "terms": 1,
        "slices": 1,
        "vector": 2 - n % 2,
    }
    launch(
        _hopper_one_wave_kernel,
        (ceil_div(n, 64), ceil_div(m, rows), matrices),
        *(a, tma_descriptor(a, rows, 128), as_operand(weight, k)),
        Epilogue(strided(out), as_vector(a_scale), as_vector(weight.global_scale), as_vector(bias)),
        *(m, n, k, kernel_config(format=format, layout=layout, packed=False, folds=False, dtype=gl.bfloat16, **sizes)),
        num_warps=4,
        maxnreg=_REGISTERS,
    )
