"""Few rows times a dense or FP8 weight. On most CPUs torch's 16-bit GEMV reads far below the memory's speed."""

import math

from torch import Tensor

from nibtile.fp8.tensor import FP8Tensor
from nibtile.runtime.cpu.arrays import Array
from nibtile.runtime.cpu.functions import fma, minimum, total
from nibtile.runtime.cpu.language import Value, Variable, loop, when, zeros
from nibtile.runtime.cpu.launch import launch
from nibtile.runtime.integers import ceil_div, tile_for

_TASK_FEATURES = 16
_PREFETCH_ELEMENTS = 2048


def _load(weight: Array, scales: Array | None, at: Value, group: int, lanes: int) -> Value:
    """Of a row. E4M3's bits, moved to float16's places, stand for 1/256 of their value. Group 0 is the whole row."""
    if scales is None:
        return weight.load(at, lanes)
    halves = (weight.load(at, lanes).to("i16") << 7 & ~0x4000).view("half")
    return halves.to("float") * (256 * scales.load(at // group if group else 0))


def _tile(
    tile: Value,
    inputs: list[Array],
    weight: Array,
    scales: Array | None,
    bias: Array | None,
    residual: Array | None,
    out: Array,
    group: int,
    lanes: int,
) -> None:
    for feature in loop(tile * _TASK_FEATURES, minimum((tile + 1) * _TASK_FEATURES, out.shape[1])):
        accs = [Variable(zeros(lanes)) for _ in inputs]
        for at in loop(0, weight.shape[1], lanes):
            weight[feature].prefetch(at + _PREFETCH_ELEMENTS)
            values = _load(weight[feature], None if scales is None else scales[feature], at, group, lanes)
            for x, acc in zip(inputs, accs, strict=True):
                acc.set(fma(values, x.load(at, lanes), acc))
        for row, acc in enumerate(accs):
            result = total(acc) if bias is None else total(acc) + bias.load(feature)
            out[row].store(feature, result if residual is None else result + residual[row].load(feature))


def _gemv(
    tile: Value,
    x: Array,
    weight: Array,
    scales: Array | None,
    bias: Array | None,
    residual: Array | None,
    out: Array,
    *,
    rows: int,
    group: int,
    lanes: int,
) -> None:
    _tile(tile, [x[row] for row in range(rows)], weight, scales, bias, residual, out, group, lanes)


def _chosen_gemv(
    task: Value, x: Array, weights: Array, scales: Array | None, ids: Array, out: Array, *, group: int, lanes: int
) -> None:
    tiles = (out.shape[1] + _TASK_FEATURES - 1) // _TASK_FEATURES
    row, matrix = task // tiles, ids.index(task // tiles)
    with when((matrix >= 0) & (matrix < weights.shape[0])):
        inputs, own = [x[row // (out.shape[0] // x.shape[0])]], out.shifted(row * out.strides[0])
        own_scales = None if scales is None else scales[matrix]
        _tile(task % tiles, inputs, weights[matrix], own_scales, None, None, own, group, lanes)


def _parts(weight: Tensor | FP8Tensor) -> tuple[Tensor, Tensor | None, int]:
    if isinstance(weight, Tensor):
        return weight, None, 0
    return weight.codes, weight.scales, weight.group if weight.scales.shape[-1] > 1 else 0


def gemv(
    x: Tensor,
    weight: Tensor | FP8Tensor,
    bias: Tensor | None,
    out: Tensor,
    *,
    residual: Tensor | None = None,
    independent: bool = False,
) -> None:
    (*data, group), tasks = _parts(weight), ceil_div(out.shape[1], _TASK_FEATURES)
    lanes = math.gcd(x.shape[1], group, 64 // tile_for(len(x), 2, 8))
    launch(_gemv, tasks, x, *data, bias, residual, out, independent=independent, rows=len(x), group=group, lanes=lanes)


def chosen_gemv(x: Tensor, weights: Tensor | FP8Tensor, ids: Tensor, out: Tensor) -> None:
    """Each row of `out` has the matrix that its id names, and an equal run of them shares a row of x."""
    (*data, group), tasks = _parts(weights), len(out) * ceil_div(out.shape[1], _TASK_FEATURES)
    launch(_chosen_gemv, tasks, x, *data, ids, out, group=group, lanes=math.gcd(x.shape[1], group, 32))


def _dequantize(row: Value, weight: Array, scales: Array, out: Array, *, group: int, lanes: int) -> None:
    for at in loop(0, out.shape[1], lanes):
        weight[row].prefetch(at + _PREFETCH_ELEMENTS)
        out[row].store(at, _load(weight[row], scales[row], at, group, lanes))


def dequantize(weight: FP8Tensor, out: Tensor) -> None:
    *data, group = _parts(weight)
    launch(_dequantize, len(out), *data, out, group=group, lanes=math.gcd(out.shape[1], group, 32))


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
