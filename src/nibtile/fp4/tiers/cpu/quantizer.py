"""Quantisation, in the float32 steps that give every tier the same bytes.

16 blocks are transposed, so that each has a lane. Their scales are then found and searched with no work across lanes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nibtile.fp4 import formats
from nibtile.fp4.params import QuantizeParams
from nibtile.fp4.tiers.torch.quantizer import global_scale_for
from nibtile.runtime.cpu.arrays import Array, on_stack
from nibtile.runtime.cpu.functions import clamp, fma, magnitude, maximum, minimum
from nibtile.runtime.cpu.language import Value, Variable, constant, fold, loop, shuffle, where
from nibtile.runtime.cpu.launch import launch
from nibtile.runtime.cpu.minifloats import e4m3, round_minifloat

_LANES = 16
_INF_BITS = 0x7F800000


def _e2m1(magnitudes: Value, multiplier: Value) -> tuple[Value, Value]:
    return round_minifloat(minimum(magnitudes * multiplier, 6), 1, 0)


def _multiplier(reciprocal: Value, scale: Value) -> Value:
    return minimum(reciprocal / scale, torch.finfo(torch.float32).max)


def _by_pairs(values: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    while len(values) > 1:
        values = list(map(combine, values[0::2], values[1::2]))
    return values[0]


def _dealt(vectors: list[Value]) -> list[Value]:
    """Values in the order of memory, to a vector for each place in a block."""
    for _ in range(len(vectors).bit_length() - 1):
        pairs = list(zip(vectors[0::2], vectors[1::2], strict=True))
        vectors = [shuffle(*pair, range(first, 2 * _LANES, 2)) for first in (0, 1) for pair in pairs]
    return vectors


def _search(magnitudes: list[Value], amax: Value, nearest: Value, global_scale: Value, overflow: float) -> Value:
    reciprocal = 1 / global_scale
    targets = [minimum(each * reciprocal, formats.SEARCH_CEILING) for each in magnitudes]
    best = Variable(clamp(nearest + formats.SEARCH_FIRST, 1, 126))
    least = Variable(constant(float("inf"), "float", _LANES))
    for step in loop(formats.SEARCH_FIRST, formats.SEARCH_LAST + 1):
        tried = clamp(nearest + step.to("i32"), 1, 126)
        multiplier = _multiplier(reciprocal, scale := e4m3(tried))
        # A code's value times a scale is exact, so fusing changes no bit.
        misses = [
            fma(_e2m1(each, multiplier)[0], scale, -target) for each, target in zip(magnitudes, targets, strict=True)
        ]
        error = _by_pairs([each * each for each in misses], Value.__add__)
        is_better = (error < least) & (_e2m1(amax, multiplier)[0] * scale * global_scale < overflow)
        best.set(where(is_better, tried, best))
        least.set(where(is_better, error, least))
    return best


def _quantize(
    row: Value, x: Array, global_scales: Array | None, codes: Any, scales: Any, rounded: Array | None, *, rule: str
) -> None:
    """Writes either the codes and scales, or the values that they stand for."""
    size = formats.BLOCK_SIZES["mxfp4" if global_scales is None else "nvfp4"]
    overflow, blocks = formats.OVERFLOW[str(x.dtype).removeprefix("torch.")], x.shape[1] // size
    staged, results = on_stack(_LANES * size), on_stack(size, _LANES)
    for first in loop(0, blocks, _LANES):
        for lane in loop(0, _LANES):  # lanes past the row's end repeat its last block
            staged.store(lane * size, x[row].load(minimum(first + lane, blocks - 1) * size, size))
        values = _dealt([staged.load(at * _LANES, _LANES) for at in range(size)])
        amax_bits = _by_pairs([magnitude(each).view("i32") for each in values], maximum)
        is_finite = amax_bits < _INF_BITS
        values, amax = [where(is_finite, each, 0) for each in values], where(is_finite, amax_bits, 0).view("float")
        magnitudes = [magnitude(each) for each in values]
        if global_scales is None:
            byte = maximum((amax.view("i32") + formats.MANTISSA_CARRY[rule] >> 23) - 2, 0)
            multiplier = (254 - byte << 23).view("float")
            scale, global_scale = 1 / multiplier, constant(1, "float")
        else:
            global_scale = global_scales.load(row)
            byte = round_minifloat(clamp(amax / 6 / global_scale, 2.0**-9, 448), 3, -6)[1]
            byte = _search(magnitudes, amax, byte, global_scale, overflow) if rule == "search" else byte
            multiplier = _multiplier(1 / global_scale, scale := e4m3(byte))
        largest, top = _e2m1(amax, multiplier)
        top = where(largest * scale * global_scale >= overflow, top - 1, top)
        nibbles = [
            minimum(_e2m1(each, multiplier)[1], top) | value.view("i32") >> 28 & 8
            for each, value in zip(magnitudes, values, strict=True)
        ]

        if rounded is None:
            words = [[each << 4 * at for at, each in enumerate(nibbles[start:][:8])] for start in range(0, size, 8)]
            byte = where(is_finite, byte, 0xFF if global_scales is None else 0x7F)
            made = [each.view("float") for each in (byte, *(_by_pairs(each, Value.__or__) for each in words))]
        else:
            halves = (((each & 7) << 9 | (each & 8) << 12).to("i16").view("half") for each in nibbles)
            made = [
                where(is_finite, each.to("float") * 2.0**14 * scale * global_scale, float("nan")) for each in halves
            ]
        for at, each in enumerate(made):
            results[at].store(0, each)
        for lane in loop(0, minimum(blocks - first, _LANES)):
            own, block = results.transposed()[lane], first + lane
            if rounded is None:
                scales[row].store(block, own.load(0).view("i32"))
                codes[row].store(block * (size // 2), own.load(1, size // 8).view("i8"))
            else:
                rounded[row].store(block * size, own.load(0, size))


def _row_amax(row: Value, x: Array, out: Array) -> None:
    """Over the finite blocks."""
    largest = Variable(constant(0, "i32"))
    for start in loop(0, x.shape[1], 16):
        bits = fold(magnitude(x[row].load(start, 16)).view("i32"), maximum)
        largest.set(maximum(largest, where(bits < _INF_BITS, bits, 0)))
    out.store(row, largest.view("float"))


def _amax_of_rows(x: Tensor) -> Tensor:
    amax = x.new_empty(len(x), dtype=torch.float32)
    launch(_row_amax, len(x), x, amax)
    return amax


def quantize(params: QuantizeParams) -> None:
    x, _, rule, scale, codes, scales, found_scale = params
    if found_scale is not None:
        scale = found_scale.copy_(global_scale_for(_amax_of_rows(x).max() if len(x) else found_scale.zero_(), rule))
    launch(_quantize, len(x), x, None if scale is None else scale.expand(len(x)), codes, scales, None, rule=rule)


def rounded_rows(x: Tensor, format: str, scale: Tensor | None) -> Tensor:
    """x's float32 values after quantisation. Without a scale, NVFP4 takes one for each row."""
    rule, rounded = formats.RULES[format][0], x.new_empty(x.shape, dtype=torch.float32)
    if format == "nvfp4" and scale is None:
        scale = global_scale_for(_amax_of_rows(x), rule)
    launch(_quantize, len(x), x, None if scale is None else scale.expand(len(x)), None, None, rounded, rule=rule)
    return rounded
