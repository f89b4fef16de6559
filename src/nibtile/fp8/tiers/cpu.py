"""Few rows take the decode step's GEMV. For more, torch's GEMM gets a few dequantised rows at a time."""

import torch
from torch import Tensor

from nibtile.fp4.tiers.cpu.experts import activate_rows, combine
from nibtile.fp8.params import DequantizeParams, LinearParams, MoeParams
from nibtile.fp8.tensor import FP8Tensor
from nibtile.fp8.tiers.torch import by_expert
from nibtile.layers.cpu import dense
from nibtile.runtime import recording
from nibtile.runtime.integers import row_passes

__all__ = ["dequantize", "linear", "moe"]
_MOST_GEMV_ROWS = 18
_DENSE_VALUES = 2**20  # at a time, so that the GEMM finds them in the cache


def dequantize(params: DequantizeParams) -> None:
    dense.dequantize(*params)


def linear(params: LinearParams) -> None:
    for x, weight, bias, _, out in params.by_block():
        if len(x) > _MOST_GEMV_ROWS:
            _gemm(x, weight, bias, out)
        elif len(x):
            dense.gemv(x.float(), weight, bias, out)


def _gemm(x: Tensor, weight: FP8Tensor, bias: Tensor | None, out: Tensor) -> None:
    passes = list(row_passes(weight.shape[0], weight.shape[1], max(_DENSE_VALUES, x.numel()), 64))
    room = x.new_empty(weight.at(passes[0]).shape)
    for rows in passes:
        dense.dequantize(weight.at(rows), values := room[: rows.stop - rows.start])
        out[:, rows] = torch.nn.functional.linear(x, values, None if bias is None else bias[rows].to(x.dtype))


def _multiply(x: Tensor, weight: FP8Tensor) -> Tensor:
    linear(LinearParams(x, weight, None, 1, out := x.new_empty(len(x), weight.shape[0])))
    return out


def moe(params: MoeParams) -> None:
    x, ids, weights, activation, up, down, out = params
    if not 0 < ids.numel() <= max(up.shape[0], ids.shape[1]):  # then tokens share experts
        recording.abandon()
        out.copy_(by_expert(_multiply, *params[:6]))
        return
    sizes = up.shape[1], down.shape[2], down.shape[1]
    both, activated, results = (x.new_empty((ids.numel(), size), dtype=torch.float32) for size in sizes)
    dense.chosen_gemv(x.float(), up, ids.flatten(), both)
    activate_rows(both, activation, activated)
    dense.chosen_gemv(activated, down, ids.flatten(), results)
    combine(results, ids, weights, up.shape[0], out)
