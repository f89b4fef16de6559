"""One block of GPTQ. A vector holds 16 rows' values at one place of the block, so no lane waits for another."""

import torch

from nibtile.fp4.formats import BLOCK_SIZES, GPTQ_SCALES
from nibtile.fp4.params import GptqBlockParams
from nibtile.runtime.cpu.arrays import Array, on_stack
from nibtile.runtime.cpu.functions import clamp, fma, magnitude, maximum, minimum
from nibtile.runtime.cpu.language import Value, Variable, constant, loop, where, zeros
from nibtile.runtime.cpu.launch import launch
from nibtile.runtime.cpu.minifloats import e4m3, round_minifloat

_LANES = 16
_TOGETHER = 4  # candidates whose chains of roundings overlap


def _scale_of(byte: Value, format: str) -> Value:
    return e4m3(byte) if format == "nvfp4" else (byte << 23).view("float")


def _round_block(values: Array, upper: Array, scale: Value, size: int, errors: Array, codes: Array | None) -> Value:
    """Returns the errors' sum of squares. `scale` has the rows' scales for one candidate after another."""
    multiplier, loss = 1 / scale, Variable(zeros(scale.lanes))
    for i in loop(0, size):
        value = Variable(values[i].load(0, _LANES)[list(range(_LANES)) * (scale.lanes // _LANES)])
        for earlier in loop(0, i):
            value.set(fma(-upper[earlier].load(i), errors[earlier].load(0, scale.lanes), value))
        rounded, code = round_minifloat(minimum(magnitude(value) * multiplier, 6), 1, 0)
        sign = value.view("i32") & 1 << 31
        error = (value - ((rounded * scale).view("i32") | sign).view("float")) * (1 / upper[i].load(i))
        errors[i].store(0, error)
        if codes is not None:
            codes[i].store(0, code | sign >> 28 & 8)
        loss.set(fma(error, error, loss))
    return loss


def _gptq_block(
    task: Value, values: Array, upper: Array, codes: Array, scales: Array, errors: Array, *, format: str
) -> None:
    size, (first, count) = BLOCK_SIZES[format], GPTQ_SCALES[format]
    values, codes, scales, errors = (each.shifted(task * _LANES) for each in (values, codes, scales, errors))
    amax = Variable(zeros(_LANES))
    for i in loop(0, size):
        amax.set(maximum(amax, magnitude(values[i].load(0, _LANES))))
    if format == "nvfp4":
        nearest, highest = round_minifloat(minimum(amax / 6, 448), 3, -6)[1], 126
    else:
        nearest, highest = (amax.view("i32") >> 23) - 2, 252
    lanes = range(_TOGETHER * _LANES)
    lowest = nearest[[each % _LANES for each in lanes]] + constant([first + each // _LANES for each in lanes], "i32")
    best, least = Variable(clamp(nearest, 1, highest)), Variable(constant(float("inf"), "float", _LANES))
    tried_errors = on_stack(size, len(lanes))
    for step in loop(0, count, _TOGETHER):
        tried = clamp(lowest + step.to("i32"), 1, highest)
        loss = _round_block(values, upper, _scale_of(tried, format), size, tried_errors, None)
        for part in (slice(start, start + _LANES) for start in lanes[::_LANES]):
            best.set(where(loss[part] < least, tried[part], best))
            least.set(where(loss[part] < least, loss[part], least))
    scales.store(0, best)
    _round_block(values, upper, _scale_of(best, format), size, errors, codes)


def gptq_block(params: GptqBlockParams) -> None:
    values, upper, format, *results = params
    rows = values.shape[1]
    if spare := -rows % _LANES:
        values, *padded = (torch.nn.functional.pad(each, (0, spare)) for each in (values, *results))
        gptq_block(GptqBlockParams(values, upper, format, *padded))
        for result, each in zip(results, padded, strict=True):
            result.copy_(each[..., :rows])
    else:
        launch(_gptq_block, rows // _LANES, values, upper, *results, format=format)
