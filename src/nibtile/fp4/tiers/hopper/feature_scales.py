"""The FP8 scale that `pack` stored for each feature, and its two uses in the GEMM.

In FP8 the mainloop divides the weights by it, and the epilogue multiplies it back.

For MXFP4 in bf16 it gives the feature's largest block scale, and so whether a tile can take `with_folding`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.operand import block_size
from nibtile.fp4.common.scheduler import stored_feature
from nibtile.fp4.formats import FP8_TOP
from nibtile.fp4.tiers.hopper.dequantize import THREADS
from nibtile.runtime.kernels.gluon import special_register, warp_all

_LARGEST_THAT_FOLDS = gl.constexpr(2.0 ** (1 - FP8_TOP["mxfp4"]))


@gluon.jit
def load_fp8_scales(
    epilogue: gl.tuple, problem: gl.tuple, matrix: gl.tensor, features: gl.tensor, CFG: gl.constexpr
) -> gl.tensor:
    """In bf16. They follow each panel's block scales."""
    units, rows = gl.cdiv(problem.k, 64), stored_feature(features, problem, CFG)
    unit = (rows // 64).to(gl.int64) * (units + 1) + units
    start = epilogue.scales + matrix.to(gl.int64) * epilogue.scales_stride + unit * (4096 // block_size(CFG.format))
    at = start.to(gl.pointer_type(gl.bfloat16)) + rows % 64
    return gl.load(at, features < problem.n, _LARGEST_THAT_FOLDS, cache_modifier=".cg")


@gluon.jit
def thread_fp8_scales(
    epilogue: gl.tuple, problem: gl.tuple, segment: gl.tuple, GROUP: gl.constexpr, CFG: gl.constexpr
) -> gl.tuple:
    """Two, or stand-ins. In FP8 they are of the features that a thread dequantises. To fold, each warp has all."""
    if CFG.fp8 or CFG.folds:
        PANELS: gl.constexpr = 4 // CFG.slices
        if CFG.fp8:
            pair = gl.arange(0, 32, gl.SliceLayout(1, gl.SliceLayout(2, THREADS)))[:, None][:, :, None]
        else:
            pair = special_register("laneid")
        even = (segment.panel + GROUP * PANELS) * 16 + pair % (8 * PANELS) * 2
        return [load_fp8_scales(epilogue, problem, segment.matrix, even + each, CFG) for each in (0, 1)]
    else:
        return gl.to_tensor(1.0), gl.to_tensor(1.0)


@gluon.jit
def mainloop_scales(fp8_scales: gl.tuple, CFG: gl.constexpr) -> gl.tensor:
    """Whether a segment can fold, or in FP8 a bf16 pair of multipliers for `read_fragments`.

    FP8 wants values times 2^-120, and NVFP4's block scales come times 2^118.
    """
    if CFG.fp8:
        operands = [(2.0**6 if CFG.format == "mxfp4" else 2.0**-112) / each.to(gl.float32) for each in fp8_scales]
        return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", operands, gl.int32, True, 1)
    elif CFG.folds:
        return warp_all((fp8_scales[0] <= _LARGEST_THAT_FOLDS) & (fp8_scales[1] <= _LARGEST_THAT_FOLDS))
    else:
        return fp8_scales[0]
