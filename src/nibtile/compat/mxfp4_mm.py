"""GPU MODE's mxfp4-mm problem: quantise A to MXFP4 and multiply by a B in AITER's layouts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nibtile.fp4.params import FP4Operand, LinearParams, linear_op
from nibtile.fp4.tensor import CODE_DTYPES, SCALE_DTYPES, as_bytes
from nibtile.runtime.autograd import without_backward
from nibtile.runtime.checks import check_count, check_tensor
from nibtile.runtime.integers import round_up

__all__ = ["custom_kernel"]


def custom_kernel(data: Sequence[Any]) -> Tensor:
    """Return a new bf16 `[M, N]`: A, quantised by the rule `even`, times the quantised B transposed.

    `data` is `(A, B, B_q, B_shuffle, B_scale_sh)`. Only `A [M, K]`, `B_shuffle [N, K / 2]` and `B_scale_sh` are read.
    """
    if len(data) != 5:
        raise ValueError(f"data has {len(data)} items, but must have 5")
    A, _, _, B_shuffle, B_scale_sh = data
    check_tensor("A", A, ("M", "K"), (torch.bfloat16,))
    m, k = A.shape
    if k % 64:
        raise ValueError(f"A has K = {k}, but K must be a multiple of 64, twice mxfp4's block size of 32")
    check_tensor("B_shuffle", B_shuffle, ("N", k // 2), CODE_DTYPES, A.device)
    n = B_shuffle.shape[0]
    if n % 16:
        raise ValueError(f"B_shuffle has N = {n}, but N must be a multiple of 16")
    check_tensor("B_scale_sh", B_scale_sh, ("m", round_up(k // 32, 8)), SCALE_DTYPES["mxfp4"], A.device)
    if B_scale_sh.shape[0] < round_up(n, 32):
        raise ValueError(f"B_scale_sh has {B_scale_sh.shape[0]} rows, but must have {round_up(n, 32)} or more")
    check_count("the largest of M, N and K", max(m, n, k))

    out = A.new_empty((m, n))
    weight = FP4Operand(as_bytes(B_shuffle), as_bytes(B_scale_sh), "mxfp4", "aiter", None)
    linear_op(LinearParams(A, "mxfp4", None, weight, None, out))
    return without_backward("compat.mxfp4_mm", out, A)
