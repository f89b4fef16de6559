"""Few rows times a dense or FP8 weight. On most CPUs torch's 16-bit GEMV reads far below the memory's speed."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from nibtile.fp8.tensor import FP8Tensor
from nibtile.runtime.cpu import host
from nibtile.runtime.cpu.arrays import Array
from nibtile.runtime.cpu.functions import fma, minimum, total
from nibtile.runtime.cpu.language import Value, Variable, loop, when, zeros
from nibtile.runtime.cpu.launch import launch
from nibtile.runtime.cpu.minifloats import e4m3
from nibtile.runtime.integers import ceil_div

_TASK_FEATURES = 16
_PASS_ROWS = 6  # later passes find a task's weights in the cache
_PREFETCH_ELEMENTS = 2048


def _runs(
    weight: Array, scales: Array | None, rows: Sequence[Value], group: int, lanes: int
) -> Iterator[tuple[Value, list[Value]]]:
    """A loop along these rows, with their values. Group 0 is a whole row."""
    k = weight.shape[1]
    for start in loop(0, k, group or k):
        factors = [None if scales is None else 256 * scales[row].load(start // (group or k)) for row in rows]
        for at in loop(start, minimum(start + (group or k), k), lanes):
            values = []
            for row, factor in zip(rows, factors, strict=True):
                weight[row].prefetch(at + (weight.strides[0] * len(rows) if rows[1:] else _PREFETCH_ELEMENTS))
                stored = weight[row].load(at, lanes)
                values.append(stored if factor is None else e4m3(stored, 1 / 256) * factor)  # a single multiplication
            yield at, values


def _sums(
    tile: Value,
    n: Value,
    inputs: Sequence[Array],
    weight: Array,
    scales: Array | None,
    group: int,
    lanes: int,
    together: int,
) -> Iterator[tuple[Value, list[Value]]]:
    """A loop over a task's features, with each input's sum. A load of an input serves `together` of them."""
    end = minimum((tile + 1) * _TASK_FEATURES, n)
    for first in loop(tile * _TASK_FEATURES, end, together):
        features = [minimum(first + each, end - 1) for each in range(together)]
        accs = [[Variable(zeros(lanes)) for _ in features] for _ in inputs]
        for at, values in _runs(weight, scales, features, group, lanes):
            for x, own in zip(inputs, accs, strict=True):
                numbers = x.load(at, lanes)
                for value, acc in zip(values, own, strict=True):
                    acc.set(fma(value, numbers, acc))
        for place, feature in enumerate(features):
            with when(first + place < end):
                yield feature, [total(own[place]) for own in accs]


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
    together: int,
) -> None:
    for first in loop(0, x.shape[0], rows):
        inputs = [x[minimum(first + each, x.shape[0] - 1)] for each in range(rows)]
        for feature, sums in _sums(tile, out.shape[1], inputs, weight, scales, group, lanes, together):
            for place, each in enumerate(sums):
                with when((row := first + place) < x.shape[0]):
                    result = each if bias is None else each + bias.load(feature)
                    out[row].store(feature, result if residual is None else result + residual[row].load(feature))


def _chosen_gemv(
    task: Value, x: Array, weights: Array, scales: Array | None, ids: Array, out: Array, *, group: int, lanes: int
) -> None:
    tiles = (out.shape[1] + _TASK_FEATURES - 1) // _TASK_FEATURES
    row, matrix = task // tiles, ids.index(task // tiles)
    with when((matrix >= 0) & (matrix < weights.shape[0])):
        inputs, own_scales = [x[row // (out.shape[0] // x.shape[0])]], None if scales is None else scales[matrix]
        for feature, (result,) in _sums(
            task % tiles, out.shape[1], inputs, weights[matrix], own_scales, group, lanes, 1
        ):
            out[row].store(feature, result)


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
    rows = ceil_div(len(x), ceil_div(len(x), _PASS_ROWS))
    width = max(host.instruction_set().lanes, 8)  # the sums then take three quarters of the registers
    lanes, together = (32, 1) if rows == 1 else (width, width // 4)
    constants = {"rows": rows, "group": group, "lanes": math.gcd(x.shape[1], group, lanes), "together": together}
    launch(_gemv, tasks, x, *data, bias, residual, out, independent=independent, **constants)


def chosen_gemv(x: Tensor, weights: Tensor | FP8Tensor, ids: Tensor, out: Tensor) -> None:
    """Each row of `out` has the matrix that its id names, and an equal run of them shares a row of x."""
    (*data, group), tasks = _parts(weights), len(out) * ceil_div(out.shape[1], _TASK_FEATURES)
    launch(_chosen_gemv, tasks, x, *data, ids, out, group=group, lanes=math.gcd(x.shape[1], group, 32))


def _dequantize(row: Value, weight: Array, scales: Array, out: Array, *, group: int, lanes: int) -> None:
    for at, (values,) in _runs(weight, scales, [row], group, lanes):
        out[row].store(at, values)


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
