"""How a consumer of `one_wave_gemm.py` gets 64 features by 128 of K, from memory straight to wgmma's registers.

A thread has 32 codes of each of two features. Their scales are scalars to Triton, so that a warp can branch on them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.operand import block_size, scale_offsets, word_offsets
from nibtile.fp4.tiers.hopper.dequantize import THREADS, dequantize_rows, rows_unit, with_folding
from nibtile.runtime.kernels.gluon import in_pairs, special_register, warp_all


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
def feature_addresses(weight: gl.tuple, n: gl.tensor, k: gl.tensor, ODD: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """Of a thread's 32 codes at the first step, and of their one or two scale bytes."""
    BLOCK: gl.constexpr = block_size(CFG.format)
    first, thread = gl.program_id(0) * 64 + ODD, special_register("tid.x") & 127
    codes = weight[0].to(gl.pointer_type(gl.int32))
    codes += word_offsets(gl.minimum(first + 2 * _axis(0, 32), n - 1), 4 * _axis(1, 4), k // 8, CFG.layout)
    feature = gl.minimum(first + thread // 4 * 2, n - 1)
    scales = weight[1] + scale_offsets(feature, thread % 4 * (32 // BLOCK), k // BLOCK, CFG.layout)
    return codes + _axis(2, 4), scales.to(gl.pointer_type(gl.uint8 if BLOCK == 32 else gl.uint16))


@gluon.jit
def load_step(features: gl.tuple, step: gl.tensor, k: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """Both features' words and scales, which are 0 past K."""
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
def _units(loaded: gl.tuple, ACC: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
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
def dequantize_step(loaded: gl.tuple, ACC: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    if CFG.format == "mxfp4" and warp_all(gl.maximum(loaded[1], loaded[3]) <= 128):
        units = _units(loaded, ACC, with_folding(CFG, True))
    else:
        units = _units(loaded, ACC, CFG)
    return units
