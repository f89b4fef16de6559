"""`linear` on many rows: the weight is dequantised in pieces, and cuBLAS multiplies those.

The result must be rounded once, as the fused kernel's is. So the tensor scale is cuBLAS's alpha, and the bias is its C.
torch takes alpha only from the host, so this calls the cuBLAS that torch has loaded, on torch's handle.
"""

import ctypes
import functools

import torch
from torch import Tensor

from nibtile.fp4.fragments import UNIT
from nibtile.fp4.params import FP4Operand
from nibtile.fp4.tiers.ampere.dequantize import dequantize_fragments
from nibtile.fp4.tiers.ampere.heuristics import cublas_rows
from nibtile.runtime import dry_run, recording
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import row_passes

PIECE_VALUES = 2**26  # 128 MiB
# From cublas_api.h and library_types.h.
_AS_IT_IS, _TRANSPOSED, _ON_THE_HOST, _ON_THE_DEVICE, _NO_REDUCED_PRECISION = 0, 1, 0, 1, 16
_BF16, _COMPUTE_32F, _ANY_ALGORITHM = 14, 68, -1


@functools.cache
def _library() -> ctypes.CDLL | None:
    """None for a torch that links it statically."""
    try:
        return ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).split('.')[0]}")
    except OSError:
        return None


def suits_cublas(x: Tensor, weight: FP4Operand, bias: Tensor | None, out: Tensor) -> bool:
    """Not fp16, whose range the weight could pass. cuBLAS has 32-bit sizes, and needs aligned rows for speed."""
    (m, n), k = out.shape, x.shape[1]
    return (
        m >= cublas_rows(gpu_of(x.device))
        and x.dtype == out.dtype == torch.bfloat16
        and (bias is None or bias.dtype == x.dtype)
        and (weight.global_scale is None or weight.global_scale.numel() == 1)
        and n % 8 == 0
        and 16 * UNIT * k <= PIECE_VALUES
        and m * max(x.stride(0), n) < 2**31
        and _library() is not None
    )


def _multiply(x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, out: Tensor) -> None:
    def matrix(tensor: Tensor) -> tuple[ctypes.c_void_p, int, int]:
        return ctypes.c_void_p(tensor.data_ptr()), _BF16, tensor.stride(0)

    library, factors = _library(), [ctypes.c_void_p(each.data_ptr()) for each in (alpha, beta)]
    assert library is not None
    with torch.cuda.device(x.device):
        handle = ctypes.c_void_p(torch.cuda.current_blas_handle())  # this sets its stream, workspace and math mode
        try:
            library.cublasSetMathMode(handle, _NO_REDUCED_PRECISION)
            library.cublasSetPointerMode_v2(handle, _ON_THE_DEVICE)
            status = library.cublasGemmEx(
                *(handle, _TRANSPOSED, _AS_IT_IS, len(weight), *x.shape, factors[0], *matrix(weight), *matrix(x)),
                *(factors[1], *matrix(out), _COMPUTE_32F, _ANY_ALGORITHM),
            )
        finally:
            library.cublasSetPointerMode_v2(handle, _ON_THE_HOST)
    if status:
        raise RuntimeError(f"cublasGemmEx failed with status {status}")


def linear_by_cublas(x: Tensor, weight: FP4Operand, bias: Tensor | None, out: Tensor) -> None:
    recording.abandon()  # a plan would not see the call
    pieces = list(row_passes(out.shape[1], x.shape[1], PIECE_VALUES, 4 * UNIT))
    dense = x.new_empty((pieces[0].stop, x.shape[1]))
    alpha = x.new_ones(1, dtype=torch.float32) if weight.global_scale is None else weight.global_scale
    beta = alpha.new_full((1,), bias is not None)
    if bias is not None:
        out.copy_(bias)
    for piece in pieces:
        values = dense[: piece.stop - piece.start]
        dequantize_fragments(weight.at(slice(piece.start // UNIT, None)), values)
        if dry_run.state.listener is None:
            _multiply(x, values, alpha, beta, out[:, piece])
