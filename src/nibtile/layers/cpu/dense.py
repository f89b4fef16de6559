"""Few rows times a dense weight. torch's own 16-bit GEMV reads at a fraction of the memory's speed on most CPUs."""

import math

from torch import Tensor

from nibtile.runtime.cpu.arrays import Array
from nibtile.runtime.cpu.functions import fma, minimum, total
from nibtile.runtime.cpu.language import Value, Variable, loop, when, zeros
from nibtile.runtime.cpu.launch import launch
from nibtile.runtime.integers import ceil_div, tile_for

_TASK_FEATURES = 16
_PREFETCH_ELEMENTS = 2048


def _tile(
    tile: Value, inputs: list[Array], weight: Array, bias: Array | None, residual: Array | None, out: Array, lanes: int
) -> None:
    for feature in loop(tile * _TASK_FEATURES, minimum((tile + 1) * _TASK_FEATURES, out.shape[1])):
        accs = [Variable(zeros(lanes)) for _ in inputs]
        for at in loop(0, weight.shape[1], lanes):
            weight[feature].prefetch(at + _PREFETCH_ELEMENTS)
            values = weight[feature].load(at, lanes)
            for x, acc in zip(inputs, accs, strict=True):
                acc.set(fma(values, x.load(at, lanes), acc))
        for row, acc in enumerate(accs):
            result = total(acc) if bias is None else total(acc) + bias.load(feature)
            out[row].store(feature, result if residual is None else result + residual[row].load(feature))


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
    _tile(tile, [x[row] for row in range(rows)], weight, bias, residual, out, lanes)


def _chosen_gemv(task: Value, x: Array, weights: Array, ids: Array, out: Array, *, lanes: int) -> None:
    tiles = (out.shape[1] + _TASK_FEATURES - 1) // _TASK_FEATURES
    row, matrix = task // tiles, ids.index(task // tiles)
    with when((matrix >= 0) & (matrix < weights.shape[0])):
        own = out.shifted(row * out.strides[0])
        _tile(task % tiles, [x[row // (out.shape[0] // x.shape[0])]], weights[matrix], None, None, own, lanes)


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


def chosen_gemv(x: Tensor, weights: Tensor, ids: Tensor, out: Tensor) -> None:
    """Each row of `out` has the matrix that its id names, and an equal run of them shares a row of x."""
    tasks = len(out) * ceil_div(out.shape[1], _TASK_FEATURES)
    launch(_chosen_gemv, tasks, x, weights, ids, out, lanes=math.gcd(x.shape[1], 32))


def _transposed_gemv(task: Value, x: Array, weights: Array, out: Array, *, lanes: int) -> None:
    head, batch = task // x.shape[0], task % x.shape[0]
    for at in loop(0, out.shape[2], lanes):
        acc = Variable(zeros(lanes))
        for row in loop(0, x.shape[2]):
            weights[head, row].prefetch(at + lanes)
            acc.set(fma(x[batch, head].load(row), weights[head, row].load(at, lanes), acc))
        out[batch, head].store(at, acc)


def transposed_gemv(x: Tensor, weights: Tensor, out: Tensor) -> None:
    """`x [B, heads, N]` times each head's `[N, K]`."""
    launch(_transposed_gemv, x.shape[0] * x.shape[1], x, weights, out, lanes=math.gcd(out.shape[2], 32))
