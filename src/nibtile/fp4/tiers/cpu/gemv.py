"""Few rows times FP4 weights, at the speed of memory.

x is first put in the order in which a chunk's codes come out of their bytes. Float32 rows stay float32. In a
16-bit row, each group becomes 16-bit integers under a power of two, cut into two bytes, whose products take half the
instructions. A value is then off by at most 2^-14 of its group's largest.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nibtile.fp4.tiers.cpu.weights import (
    GROUP,
    PLACES,
    Weights,
    block_scales,
    chunk_start,
    dequantized,
    doubled_codes,
    lane_of,
)
from nibtile.runtime.cpu import host
from nibtile.runtime.cpu.arrays import Array, dense, on_stack
from nibtile.runtime.cpu.functions import fma, magnitude, maximum, minimum, nearest_integer, total, totals
from nibtile.runtime.cpu.instruction_sets import InstructionSet
from nibtile.runtime.cpu.language import Value, Variable, constant, fold, loop, when, where, zeros
from nibtile.runtime.cpu.launch import launch
from nibtile.runtime.integers import ceil_div

MOST_ROWS = 12  # from here on the GEMM is as quick
_TILE_ROWS = 4  # share the unpacking of a chunk
_TASK_FEATURES = 16
_PREFETCH_BYTES = 4096
_OFFSETS, _STEPS = 8, 9  # a chunk's registers of x, after the four of high bytes and the four of low ones
_REGISTERS = {torch.int32: _STEPS + 1, torch.float32: GROUP}


class Prepared(NamedTuple):
    values: Tensor  # [rows, chunks, registers, lanes], of int32 or float32
    groups: int


def _two_bytes(values: Value, out: Array, lane: Value, isa: InstructionSet) -> None:
    bits = fold(magnitude(values).view("i32"), maximum)
    is_finite = bits < 0x7F800000
    exponent = maximum(bits + 0x10000 >> 23, 16)  # the room above keeps the high byte below 128
    whole = nearest_integer(values * (268 - exponent << 23).view("float"))
    # Inf or NaN becomes the step, and only the infinite values count.
    signs = where(magnitude(values) > 3.4e38, where(values < 0, constant(-1, "i32"), 1), 0)
    whole = where(is_finite, whole, signs)
    ordered = whole[[place for places in PLACES for place in places]]
    for half, part in enumerate([ordered + 128 >> 8, ordered]):
        words = part.to("i8").view("i32")
        for register in range(4):
            out[4 * half + register].store(lane, words[register])
    out[_OFFSETS].store(lane, total(whole) * isa.offset)
    # Zeros get the step 0: a tiny one would make subnormal products, which are slow.
    out[_STEPS].store(lane, where(is_finite & (bits != 0), exponent - 7 << 23, bits))


def _prepare(row: Value, x: Array, out: Array, *, isa: InstructionSet) -> None:
    groups = x.shape[1] // GROUP
    for chunk in loop(0, out.shape[1]):
        start, target = chunk_start(chunk, groups, isa), out[row, chunk]
        for place in loop(0, isa.lanes):
            group, lane = start + place, lane_of(place, isa)
            is_new = (group >= chunk * isa.lanes) & (group < groups)
            values = where(is_new, x[row].load(minimum(group, groups - 1) * GROUP, GROUP), 0)
            if out.dtype == torch.int32:
                _two_bytes(values, target, lane, isa)
            else:
                for at in range(GROUP):
                    target[at].store(lane, values[at])


def prepare(x: Tensor, is_16_bit: bool) -> Prepared:
    isa, groups = host.instruction_set(), x.shape[1] // GROUP
    dtype = torch.int32 if is_16_bit else torch.float32
    values = x.new_empty((len(x), ceil_div(groups, isa.lanes), _REGISTERS[dtype], isa.lanes), dtype=dtype)
    launch(_prepare, len(x), x, values, isa=isa)
    return Prepared(values, groups)


def _add_chunk(
    accs: list[Variable], chunks: list[Array], codes: Array, group: Value, scales: Value, isa: InstructionSet
) -> None:
    """For each row of x, add each lane's sum over its group."""
    if chunks[0].dtype == torch.float32:
        sums = [zeros(isa.lanes)] * len(chunks)
        for place, values in dequantized(codes, group, scales, isa):
            sums = [fma(values, x[place].load(0, isa.lanes), each) for x, each in zip(chunks, sums, strict=True)]
        for acc, each in zip(accs, sums, strict=True):
            acc.set(acc + each)
        return
    weights = doubled_codes(codes, group, isa.offset, isa)
    for acc, x in zip(accs, chunks, strict=True):
        registers = [x[each].load(0, isa.lanes) for each in range(_STEPS + 1)]
        high, low = ([each.view("i8") for each in registers[at : at + 4]] for at in (0, 4))
        whole = isa.dot(weights, high, 256) + isa.dot(weights, low, 1) - (registers[_OFFSETS] if isa.offset else 0)
        acc.set(fma(whole.to("float"), scales * registers[_STEPS].view("float"), acc))


def _gemv(
    task: Value,
    x: Array,
    groups: Value,
    matrices: Weights,
    ids: Array | None,
    residual: Array | None,
    out: Array,
    *,
    format: str,
    rows: int,
    isa: InstructionSet,
) -> None:
    """With `ids`, each row of the result has a matrix of its own, and an equal run of them shares a row of x."""
    (m, n), tiles = out.shape, (out.shape[1] + _TASK_FEATURES - 1) // _TASK_FEATURES
    if ids is None:  # the tasks that share weights follow each other
        passes = (m + rows - 1) // rows
        tile, first, matrix = task // passes, task % passes * rows, constant(0, "i64")
    else:
        tile, first, matrix = task % tiles, task // tiles, ids.index(task // tiles)
    x = dense(x.address, x.dtype, (*x.shape[:2], _REGISTERS[x.dtype], isa.lanes))  # constant strides cost no registers
    unit = 0.5 if x.dtype == torch.float32 else 1 / 256  # the steps have the rest of the half
    inputs = [x[minimum(first + row, m - 1) // (m // x.shape[0])] for row in range(rows)]
    with when((matrix >= 0) & (matrix < matrices.codes.shape[0])):
        weights = matrices.at(matrix)
        end, sums = minimum((tile + 1) * _TASK_FEATURES, n), on_stack(rows, _TASK_FEATURES, isa.lanes)
        for feature in loop(tile * _TASK_FEATURES, end):
            codes, accs = weights.codes[feature], [Variable(zeros(isa.lanes)) for _ in inputs]
            for chunk in loop(0, x.shape[1]):
                group = chunk_start(chunk, groups, isa)
                for line in range(0, 8 * isa.lanes, 64):
                    codes.prefetch(group * 8 + _PREFETCH_BYTES + line)
                scales = block_scales(weights.scales[feature], group, format, unit, isa)
                _add_chunk(accs, [each[chunk] for each in inputs], codes, group, scales, isa)
            for place, acc in enumerate(accs):
                sums[place, feature % _TASK_FEATURES].store(0, acc)
        for row in loop(first, minimum(first + rows, m)):
            results = on_stack(_TASK_FEATURES)
            for at in range(0, _TASK_FEATURES, isa.lanes):
                results.store(
                    at, totals([sums[row - first, at + each].load(0, isa.lanes) for each in range(isa.lanes)])
                )
            for feature in loop(tile * _TASK_FEATURES, end):
                result = weights.finish(results.load(feature % _TASK_FEATURES), feature)
                out[row].store(feature, result if residual is None else result + residual[row].load(feature))


def gemv(
    x: Prepared,
    weights: Weights,
    format: str,
    out: Tensor,
    *,
    ids: Tensor | None = None,
    residual: Tensor | None = None,
    independent: bool = False,
) -> None:
    passes = len(out) if ids is not None else ceil_div(len(out), _TILE_ROWS)
    tasks, rows = passes * ceil_div(out.shape[1], _TASK_FEATURES), ceil_div(len(out), passes)
    constants = {"format": format, "rows": rows, "isa": host.instruction_set()}
    launch(_gemv, tasks, *x, weights, ids, residual, out, independent=independent, **constants)
