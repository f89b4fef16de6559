"""The short convolution's backward.

A program walks a run of one sequence's tokens, and a little past it, with the last inputs and the last gradients of the
sums in registers. An input's gradient is complete W - 1 tokens after it. Each run keeps its share of the gradients of
the weight and the bias, and the shares are added in a fixed order.
"""

import torch
import triton
import triton.language as tl

from nibtile.gdn.common.chunks import chunk_slots
from nibtile.gdn.common.sequences import span_of
from nibtile.gdn.params import ConvBackwardParams
from nibtile.gdn.tiers.triton.short_conv import inputs_before
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import at, moved, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.varlen import find_tile

_RUN, _STEP, _WIDTH = tl.constexpr(125), tl.constexpr(8), tl.constexpr(256)  # four taps make it whole steps


@triton.jit(do_not_specialize=["sequences", "tokens"])
def _conv_backward_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    bias: "tl.tensor | None",
    initial: "tl.tuple | None",
    d_out: tl.tensor,
    d_x: tl.tensor,
    d_window: "tl.tensor | None",
    partials: tl.tensor,
    cu_seqlens: "tl.tensor | None",
    sequences: tl.tensor,
    tokens: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
    SILU: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    TILES: tl.constexpr = (CHANNELS + _WIDTH - 1) // _WIDTH
    channels, job = (tl.program_id(0) % TILES * _WIDTH + tl.arange(0, _WIDTH)).to(tl.int64), tl.program_id(0) // TILES
    if cu_seqlens is None:
        sequence, start = job // tl.cdiv(tokens, _RUN), job % tl.cdiv(tokens, _RUN) * _RUN
    else:
        sequence, start, _ = find_tile(cu_seqlens, sequences, tokens, job, 1, _RUN)
    batch, first, end = span_of(cu_seqlens, sequences, tokens, sequence)
    count = tl.where((sequence >= 0) & (sequence < sequences), end - first, 0)
    offset, wanted = tl.maximum(start - first, 0), channels < CHANNELS
    stop = offset + tl.minimum(end - first - offset, _RUN)  # of the tokens that this program owns

    x = moved(x, (batch, first, channels))
    entry = (batch * tokens + first) * CHANNELS + channels
    if initial is not None:
        initial = moved(initial, (sequence, channels))
    biases = 0.0 if bias is None else tl.load(bias + channels, mask=wanted, other=0.0).to(tl.float32)
    zeros = tl.zeros((_WIDTH,), tl.float32)
    factors: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        factors += (tl.load(at(weight, (channels, tap)), mask=wanted, other=0.0).to(tl.float32),)
    has_work = wanted & (offset < count)
    inputs = (zeros,) + inputs_before(x, initial, offset, has_work, TAPS - 1, KEPT)
    d_sums: tl.tuple = ()
    for _ in tl.static_range(TAPS):
        d_sums += (zeros,)
    d_factors, d_bias = d_sums, zeros

    for position in range(offset, tl.where(stop > offset, stop + TAPS - 1, 0), _STEP):
        arrivals: tl.tuple = ()
        for row in tl.static_range(_STEP):
            token, live = tl.cast(position, tl.int64) + row, wanted & (position + row < count)
            newest = tl.load(at(x, (0, token)), mask=live, other=0.0)
            arrivals += (newest, tl.load(d_out + entry + token * CHANNELS, mask=live, other=0.0))
        for row in tl.static_range(_STEP):
            inputs, d_sum = inputs[1:] + (arrivals[2 * row].to(tl.float32),), arrivals[2 * row + 1].to(tl.float32)
            if SILU:
                acc = biases + factors[0] * inputs[0]
                for tap in tl.static_range(1, TAPS):
                    acc += factors[tap] * inputs[tap]
                d_sum *= tl.sigmoid(acc) * (1 + acc * (1 - tl.sigmoid(acc)))
            d_sums, d_input, owned = d_sums[1:] + (d_sum,), zeros, tl.where(position + row < stop, d_sum, 0.0)
            d_bias += owned
            for tap in tl.static_range(TAPS):
                d_factors = d_factors[1:] + (d_factors[0] + owned * inputs[tap],)
                d_input += factors[tap] * d_sums[TAPS - 1 - tap]
            done = tl.cast(position, tl.int64) + (row + 1 - TAPS)
            tl.store(d_x + entry + done * CHANNELS, d_input, mask=wanted & (done >= offset) & (done < stop))
            if d_window is not None:
                before = (tl.cast(sequence, tl.int64) * KEPT + KEPT + done) * CHANNELS + channels
                tl.store(d_window + before, d_input, mask=has_work & (offset == 0) & (done < 0))

    d_factors += (d_bias,)
    for tap in tl.static_range(TAPS + 1):
        tl.store(partials + (job.to(tl.int64) * (TAPS + 1) + tap) * CHANNELS + channels, d_factors[tap], mask=wanted)


def conv_backward(params: ConvBackwardParams) -> None:
    x, weight, bias, silu, cu_seqlens, initial, d_out, d_x, d_parameters, d_window = params
    jobs, varlen = chunk_slots(x, cu_seqlens, _RUN.value)
    partials = d_parameters.new_empty(jobs, *d_parameters.shape)
    launch(
        _conv_backward_kernel,
        (jobs * ceil_div(x.shape[2], _WIDTH.value),),
        *(strided(x), strided(weight), None if bias is None else bias.contiguous(), strided(initial)),
        *(d_out, d_x, d_window, partials, *varlen),
        CHANNELS=x.shape[2],
        TAPS=weight.shape[1],
        KEPT=weight.shape[1] if initial is None else initial.shape[2],
        SILU=silu,
        num_warps=4,
        num_stages=1,
    )
    torch.sum(partials, 0, out=d_parameters)
