"""GPU MODE's nvfp4_gemm problem: a batched GEMM of two NVFP4 operands."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nibtile.fp4.params import FP4Operand, MatmulParams, matmul_op
from nibtile.fp4.tensor import CODE_DTYPES, SCALE_DTYPES, as_bytes, check_blocks
from nibtile.runtime.checks import FLOATS, check_count, check_output, check_tensor
from nibtile.runtime.integers import ceil_div

__all__ = ["custom_kernel"]


def custom_kernel(data: Sequence[Any]) -> Tensor:
    """Overwrite `c [M, N, L]` with `a @ b.T` for each of the L batches, and return it.

    `data` is `(a, b, sfa, sfb, c)` or `(a, b, sfa, sfb, sfa_perm, sfb_perm, c)`, with codes `a [M, K / 2, L]` and
    `b [N, K / 2, L]`. An operand that has 6-D scales (`fp4.layouts.to_permuted`) uses them, and its plain scales
    `[rows, K / 16, L]` are not read.
    """
    if len(data) not in (5, 7):
        raise ValueError(f"data has {len(data)} items, but must have 5 or 7")
    a, b, sfa, sfb, *permuted, c = data
    sfa_perm, sfb_perm = permuted or (None, None)
    check_tensor("a", a, ("M", "K / 2", "L"), CODE_DTYPES)
    check_tensor("b", b, ("N", *a.shape[1:]), CODE_DTYPES, a.device)
    check_blocks("a", (2 * a.shape[1],), "nvfp4")
    check_count("the largest of M, N and K", max(a.shape[0], b.shape[0], 2 * a.shape[1]))
    check_output("c", c, (a.shape[0], b.shape[0], a.shape[2]), FLOATS, a)
    matmul_op(MatmulParams(_operand("sfa", a, sfa, sfa_perm), _operand("sfb", b, sfb, sfb_perm), c.permute(2, 0, 1)))
    return c


def _operand(name: str, codes: Tensor, plain: Tensor, permuted: Tensor | None) -> FP4Operand:
    rows, width, batch = codes.shape
    if permuted is None:
        check_tensor(name, plain, (rows, width // 8, batch), SCALE_DTYPES["nvfp4"], codes.device)
        scales, layout = as_bytes(plain).permute(2, 0, 1), "plain"
    else:
        shape = 32, 4, ceil_div(rows, 128), 4, ceil_div(width, 32), batch
        check_tensor(f"{name}_perm", permuted, shape, SCALE_DTYPES["nvfp4"], codes.device)
        # With the usual strides this is a view.
        scales, layout = as_bytes(permuted).permute(5, 2, 4, 0, 1, 3).flatten(1), "blocked"
    return FP4Operand(as_bytes(codes).permute(2, 0, 1), scales, "nvfp4", layout, None)
