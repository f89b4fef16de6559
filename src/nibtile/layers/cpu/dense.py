"""Few rows times a dense weight. torch's own 16-bit GEMV reads at a fraction of the memory's speed on most CPUs."""

import math

from torch import Tensor

from nibtile.runtime.cpu.arrays import Array
from nibtile.runtime.cpu.functions import fma, minimum, total
from nibtile.runtime.cpu.language import Value, Variable, loop, zeros
from nibtile.runtime.cpu.launch import launch
from nibtile.runtime.integers import ceil_div, tile_for

_TASK_FEATURES = 16
_PREFETCH_ELEMENTS = 1024


def _gemv(
    tile: Value,
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None,
    out: Array,
    *,
    rows: int,
    lanes: int,
) -> None:
    for feature in loop(tile * _TASK_FEATURES, minimum((tile + 1) * _TASK_FEATURES, out.shape[1])):
        accs = [Variable(zeros(lanes)) for _ in range(rows)]
        for at in loop(0, x.shape[1], lanes):
            weight[feature].prefetch(at + _PREFETCH_ELEMENTS)
            values = weight[feature].load(at, lanes)
            for row, acc in enumerate(accs):
                acc.set(fma(values, x[row].load(at, lanes), acc))
        for row, acc in enumerate(accs):
            result = total(acc) if bias is None else total(acc) + bias.load(feature)
            out[row].store(feature, result if residual is None else result + residual[row].load(feature))


def gemv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    *,
    residual: Tensor | None = None,
    independent: bool = False,
) -> None:
    lanes, tasks = math.gcd(x.shape[1], 64 // tile_for(len(x), 2, 8)), ceil_div(out.shape[1], _TASK_FEATURES)
    launch(_gemv, tasks, x, weight, bias, residual, out, independent=independent, rows=len(x), lanes=lanes)
