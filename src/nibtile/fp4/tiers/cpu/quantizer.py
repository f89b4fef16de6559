"""Quantisation, a block to a vector, in the float32 steps that give every tier the same bytes."""

from typing import Any

import torch
from torch import Tensor

from nibtile.fp4 import formats
from nibtile.fp4.params import QuantizeParams
from nibtile.fp4.tiers.torch.quantizer import global_scale_for
from nibtile.runtime.cpu.arrays import Array
from nibtile.runtime.cpu.functions import clamp, magnitude, maximum, minimum
from nibtile.runtime.cpu.language import Value, Variable, constant, fold, loop, where
from nibtile.runtime.cpu.launch import launch
from nibtile.runtime.cpu.minifloats import e4m3, round_minifloat

_INF_BITS = 0x7F800000


def _e2m1(magnitudes: Value, multiplier: Value) -> tuple[Value, Value]:
    return round_minifloat(minimum(magnitudes * multiplier, 6), 1, 0)


def _multiplier(reciprocal: Value, scale: Value) -> Value:
    return minimum(reciprocal / scale, torch.finfo(torch.float32).max)


def _search(magnitudes: Value, amax: Value, nearest: Value, global_scale: Value, overflow: float) -> Value:
    reciprocal = 1 / global_scale
    targets = minimum(magnitudes * reciprocal, formats.SEARCH_CEILING)
    best, least = Variable(clamp(nearest + formats.SEARCH_FIRST, 1, 126)), Variable(constant(float("inf"), "float"))
    for step in loop(formats.SEARCH_FIRST, formats.SEARCH_LAST + 1):
        tried = clamp(nearest + step.to("i32"), 1, 126)
        multiplier = _multiplier(reciprocal, scale := e4m3(tried))
        errors = targets - _e2m1(magnitudes, multiplier)[0] * scale
        errors = errors * errors
        while errors.lanes > 1:
            errors = errors[0::2] + errors[1::2]
        is_better = (errors < least) & (_e2m1(amax, multiplier)[0] * scale * global_scale < overflow)
        best.set(where(is_better, tried, best))
        least.set(where(is_better, errors, least))
    return best


def _quantize(
    row: Value, x: Array, global_scales: Array | None, codes: Any, scales: Any, rounded: Array | None, *, rule: str
) -> None:
    """Writes either the codes and scales, or the values that they stand for."""
    size = formats.BLOCK_SIZES["mxfp4" if global_scales is None else "nvfp4"]
    overflow = formats.OVERFLOW[str(x.dtype).removeprefix("torch.")]
    for block in loop(0, x.shape[1] // size):
        values = x[row].load(block * size, size)
        amax_bits = fold(magnitude(values).view("i32"), maximum)
        is_finite = amax_bits < _INF_BITS
        values, amax = where(is_finite, values, 0), where(is_finite, amax_bits, 0).view("float")
        magnitudes = magnitude(values)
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
        nibbles = minimum(
            _e2m1(magnitudes, multiplier)[1], where(largest * scale * global_scale >= overflow, top - 1, top)
        )
        signs = values.view("i32") & 1 << 31
        if rounded is None:
            nibbles |= signs >> 28 & 8
            codes[row].store(block * (size // 2), nibbles[0::2] | nibbles[1::2] << 4)
            scales[row].store(block, where(is_finite, byte, 0xFF if global_scales is None else 0x7F))
        else:
            exact = (nibbles << 9 | signs >> 16 & 0x8000).to("i16").view("half").to("float") * 2.0**14
            rounded[row].store(block * size, where(is_finite, exact * scale * global_scale, float("nan")))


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
