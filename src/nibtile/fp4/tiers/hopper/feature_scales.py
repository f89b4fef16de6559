"""A scale for each feature, which the mainloop divides the weights by and the epilogue multiplies back.

For FP8 it is the feature's FP8 scale, which `pack` stored. For MXFP4 in bf16 it saves half of the multiplications: a
code is read times 2^-126, and a block scale can take that power along only if it is at most 2. So a feature with larger
ones is scaled down by as much, and the others by 1.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.operand import block_size
from nibtile.fp4.formats import FP8_TOP
from nibtile.fp4.tiers.hopper.dequantize import THREADS
from nibtile.fp4.tiers.hopper.scheduler import stored_feature

_HALF_OF_LARGEST = gl.constexpr(2.0 ** (FP8_TOP["mxfp4"] - 1))  # times the FP8 scale


@gluon.jit
def load_fp8_scales(
    epilogue: gl.tuple, problem: gl.tuple, matrix: gl.tensor, features: gl.tensor, CFG: gl.constexpr
) -> gl.tensor:
    """In bf16. They follow each panel's block scales."""
    units, rows = gl.cdiv(problem.k, 64), stored_feature(features, problem, CFG)
    unit = (rows // 64).to(gl.int64) * (units + 1) + units
    start = epilogue.scales + matrix.to(gl.int64) * epilogue.scales_stride + unit * (4096 // block_size(CFG.format))
    return gl.load(start.to(gl.pointer_type(gl.bfloat16)) + rows % 64, features < problem.n, 1.0, cache_modifier=".cg")


@gluon.jit
def feature_scales(fp8_scales: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    scales = fp8_scales.to(gl.float32)
    return scales if CFG.fp8 else gl.maximum(scales * _HALF_OF_LARGEST, 1.0)


@gluon.jit
def thread_fp8_scales(
    epilogue: gl.tuple, problem: gl.tuple, segment: gl.tuple, GROUP: gl.constexpr, CFG: gl.constexpr
) -> gl.tuple:
    """Of the two features that a thread dequantises, or stand-ins."""
    if CFG.scales_features:
        PANELS: gl.constexpr = 4 // CFG.slices
        pair = gl.arange(0, 32, gl.SliceLayout(1, gl.SliceLayout(2, THREADS)))[:, None][:, :, None]
        even = (segment.panel + GROUP * PANELS) * 16 + pair % (8 * PANELS) * 2
        return [load_fp8_scales(epilogue, problem, segment.matrix, even + each, CFG) for each in (0, 1)]
    else:
        return gl.to_tensor(1.0), gl.to_tensor(1.0)


@gluon.jit
def multipliers_for(fp8_scales: gl.tuple, CFG: gl.constexpr) -> gl.tensor:
    """A bf16 pair for `read_fragments`. FP8 wants values times 2^-120, and NVFP4's block scales come times 2^118."""
    if CFG.scales_features:
        WANTED: gl.constexpr = 2.0**126 if not CFG.fp8 else 2.0**6 if CFG.format == "mxfp4" else 2.0**-112
        operands = [WANTED / feature_scales(each, CFG) for each in fp8_scales]
        return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", operands, gl.int32, True, 1)
    else:
        return fp8_scales[0]
