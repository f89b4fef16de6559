"""NVFP4 GEMMs through torch's `scaled_mm`. On Blackwell it is tuned, where nibtile's kernel has not been timed."""

import torch
from torch import Tensor

from nibtile.fp4 import layouts
from nibtile.fp4.params import FP4Operand
from nibtile.runtime.torch_internals import scaled_mm


def suits_cublas(a: FP4Operand, b: FP4Operand, out: Tensor) -> bool:
    """K must fill whole tiles of scales, because cuBLAS reads their padding and that may hold NaN."""
    return (
        out.shape[2] % 16 == 0
        and a.codes.shape[2] % 32 == 0
        and a.codes.shape[2] > 0
        and out.dtype != torch.float32
        and all(each.format == "nvfp4" and each.global_scale is None for each in (a, b))
    )


def cublas_gemm(a: FP4Operand, b: FP4Operand, out: Tensor) -> None:
    """Fill `out [L, M, N]`, from plain or blocked operands."""
    for matrix, target in enumerate(out):
        (a_codes, a_scales), (b_codes, b_scales) = _as_cublas_takes(a, matrix), _as_cublas_takes(b, matrix)
        if target.is_contiguous() and target.data_ptr() % 16 == 0:
            scaled_mm(a_codes, b_codes.T, a_scales, b_scales, out_dtype=out.dtype, out=target)
        else:
            target.copy_(scaled_mm(a_codes, b_codes.T, a_scales, b_scales, out_dtype=out.dtype))


def _as_cublas_takes(operand: FP4Operand, matrix: int) -> tuple[Tensor, Tensor]:
    codes, scales = operand.codes[matrix], operand.scales[matrix]
    if operand.layout == "plain":
        scales = layouts.to_blocked(scales)
    codes, scales = (each.contiguous() for each in (codes, scales))
    codes, scales = (each.clone() if each.data_ptr() % 16 else each for each in (codes, scales))
    return codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e4m3fn)
