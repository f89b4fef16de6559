"""The short convolution and the gated norm."""

import math
from typing import Any

from nibtile.gdn.params import ConvParams, NormParams
from nibtile.gdn.tiers.cpu.sequences import last_state, ready, span_of, state_after_token
from nibtile.runtime.cpu.arrays import Array, on_stack
from nibtile.runtime.cpu.functions import fma, maximum, minimum, sigmoid
from nibtile.runtime.cpu.language import Value, Variable, loop, zeros
from nibtile.runtime.cpu.launch import launch
from nibtile.runtime.cpu.norms import inverse_rms
from nibtile.runtime.integers import ceil_div

_RING = 32  # the last inputs, by their positions. A state holds at most 16.
_TASK_CHANNELS = 256
_TASK_ELEMENTS = 2**12


def _conv(task: Value, x: Array, weight: Array, bias: Array | None, batch: Any, *, silu: bool, lanes: int) -> None:
    (channels, taps), parts = weight.shape, (weight.shape[0] + _TASK_CHANNELS - 1) // _TASK_CHANNELS
    sequence, first = task // parts, task % parts * _TASK_CHANNELS
    end = minimum(first + _TASK_CHANNELS, channels)
    inputs, factors = on_stack(_RING, _TASK_CHANNELS), on_stack(_RING // 2, _TASK_CHANNELS)

    def keep(target: Array, after: Value) -> None:
        for column in loop(0, kept := target.shape[1]):
            for channel in loop(first, end, lanes):
                target.transposed()[column].store(
                    channel, inputs[after - kept + column & _RING - 1].load(channel - first, lanes)
                )

    for span in span_of(batch, sequence):
        for channel in loop(first, end, lanes):
            for tap in loop(0, taps):
                factors[tap].store(channel - first, weight.transposed()[tap].load(channel, lanes))
            if span.first_state is None:
                for back in loop(0, taps if batch.final is None else maximum(taps, batch.final.shape[2])):
                    inputs[span.start - 1 - back & _RING - 1].store(channel - first, zeros(lanes))
            else:
                for column in loop(0, kept := span.first_state.shape[1]):
                    values = span.first_state.transposed()[column].load(channel, lanes)
                    inputs[span.start - kept + column & _RING - 1].store(channel - first, values)
        for token in loop(span.start, span.end):
            for channel in loop(first, end, lanes):
                inputs[token & _RING - 1].store(channel - first, x[span.entry, token].load(channel, lanes))
                acc = Variable(zeros(lanes) if bias is None else bias.load(channel, lanes))
                for tap in loop(0, taps):
                    values = inputs[token + 1 - taps + tap & _RING - 1].load(channel - first, lanes)
                    acc.set(fma(values, factors[tap].load(channel - first, lanes), acc))
                batch.out[span.entry, token].store(channel, acc * sigmoid(acc) if silu else acc)
            for target in state_after_token(batch, sequence, token - span.start):
                keep(target, token + 1)
        if (final := last_state(batch, sequence, span)) is not None:
            keep(final, span.end)


def conv(params: ConvParams) -> None:
    x, weight, bias, silu, batch = params
    tasks = batch.sequences * ceil_div(len(weight), _TASK_CHANNELS)
    launch(_conv, tasks, x, weight, bias, ready(batch), silu=silu, lanes=math.gcd(len(weight), 8))


def _norm(
    task: Value,
    x: Array,
    gate: Array,
    weight: Array | None,
    eps: Value,
    out: Array,
    rows: Value,
    *,
    silu: bool,
    lanes: int,
) -> None:
    for row in loop(task * rows, minimum((task + 1) * rows, x.shape[0] * x.shape[1])):
        where = row // x.shape[1], row % x.shape[1]
        factor = inverse_rms(x[where], eps, lanes)
        for at in loop(0, x.shape[2], lanes):
            gates = gate[where].load(at, lanes)
            values = x[where].load(at, lanes) * factor * (gates * sigmoid(gates) if silu else sigmoid(gates))
            out[where].store(at, values if weight is None else values * weight.load(at, lanes))


def norm(params: NormParams) -> None:
    x, gate, weight, eps, silu, out = params
    if x.numel():
        rows, lanes = ceil_div(_TASK_ELEMENTS, x.shape[2]), math.gcd(x.shape[2], 16)
        tasks = ceil_div(x.shape[0] * x.shape[1], rows)
        launch(_norm, tasks, x, gate, weight, float(eps), out.view(x.shape), rows, silu=silu, lanes=lanes)
