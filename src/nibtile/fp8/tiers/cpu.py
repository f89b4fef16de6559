"""Few rows take the decode step's GEMV. More are left to torch's GEMM."""

import torch

from nibtile.fp4.tiers.cpu.experts import activate_rows, combine
from nibtile.fp8.params import LinearParams, MoeParams
from nibtile.layers.cpu import dense
from nibtile.runtime.integers import row_passes
from nibtile.runtime.tiers import Declined

__all__ = ["linear", "moe"]
_MOST_ROWS, _ROWS_AT_ONCE = 64, 8
_MANY = Declined("with this many rows, dequantising first costs little")


def linear(params: LinearParams) -> Declined | None:
    if len(params.x) > _MOST_ROWS:
        return _MANY
    for x, weight, bias, _, out in params.by_block():
        for rows in row_passes(len(x), 1, _ROWS_AT_ONCE):
            dense.gemv(x[rows].float(), weight, bias, out[rows])
    return None


def moe(params: MoeParams) -> Declined | None:
    x, ids, weights, activation, up, down, out = params
    if not 0 < ids.numel() <= _ROWS_AT_ONCE * up.shape[0]:
        return _MANY
    sizes = up.shape[1], down.shape[2], down.shape[1]
    both, activated, results = (x.new_empty((ids.numel(), size), dtype=torch.float32) for size in sizes)
    dense.chosen_gemv(x.float(), up, ids.flatten(), both)
    activate_rows(both, activation, activated)
    dense.chosen_gemv(activated, down, ids.flatten(), results)
    combine(results, ids, weights, up.shape[0], out)
    return None
