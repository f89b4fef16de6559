"""The short causal convolution.

A program takes a run of one sequence's tokens. A thread has all of them for its channels, so each is read once and no
value changes threads. Only a sequence's first run reaches back into its state. That same program writes the new state,
so a pool can be updated in place in one launch.
"""

import triton
import triton.language as tl

from nibtile.gdn.common.sequences import first_slot, index_vectors, slot_at, span_of
from nibtile.gdn.params import ConvParams
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.arguments import at, moved, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.varlen import find_tile
from nibtile.runtime.varlen import slot_count


@triton.jit
def inputs_before(
    x: tl.tuple, state: "tl.tuple | None", end: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, KEPT: tl.constexpr
) -> tl.tuple:
    """In float32. `x` starts at the sequence's first token, and positions before that are its state's."""
    window: tl.tuple = ()
    for index in tl.static_range(COUNT):
        position = tl.cast(end, tl.int64) + (index - COUNT)
        inputs = tl.load(at(x, (0, position)), mask=mask & (position >= 0), other=0.0).to(tl.float32)
        if state is not None:
            kept = tl.load(at(state, (0, 0, position + KEPT)), mask=mask & (position < 0), other=0.0)
            inputs = tl.where(position < 0, kept.to(tl.float32), inputs)
        window += (inputs,)
    return window


@triton.jit
def _keep(final: tl.tuple, slot: tl.tensor, window: tl.tuple, mask: tl.tensor) -> None:
    for column in tl.static_range(len(window)):
        tl.store(at(final, (slot, 0, column)), window[column], mask=mask)


@triton.jit(do_not_specialize=["sequences", "tokens", "columns", "pool"])
def _conv_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    bias: "tl.tensor | None",
    cu_seqlens: "tl.tensor | None",
    slots: "tl.tensor | None",
    accepted: "tl.tensor | None",
    initial: "tl.tuple | None",
    out: tl.tensor,
    final: "tl.tuple | None",
    sequences: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    pool: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    DRAFTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    TILES: tl.constexpr = (CHANNELS + WIDTH - 1) // WIDTH
    channels = (tl.program_id(0) % TILES * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)
    job = tl.program_id(0) // TILES
    if cu_seqlens is None:
        jobs = tl.maximum(tl.cdiv(tokens, TOKENS), 1)
        sequence, start = job // jobs, job % jobs * TOKENS
    else:
        sequence, start, _ = find_tile(cu_seqlens, sequences, tokens, job, 1, TOKENS)
    batch, first, end = span_of(cu_seqlens, sequences, tokens, sequence)
    slot = first_slot(slots, accepted, sequences, columns, pool, sequence)
    count = tl.where(slot < 0, 0, tl.minimum(end - first, columns) if DRAFTS else end - first)
    offset, wanted = tl.cast(start - first, tl.int64), channels < CHANNELS

    x = moved(x, (batch, first, channels))
    if initial is not None:
        initial = moved(initial, (slot, channels))
    inputs: tl.tuple = ()
    for row in tl.static_range(TOKENS):
        inputs += (tl.load(at(x, (0, offset + row)), mask=wanted & (offset + row < count), other=0.0),)
    factors: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        factors += (tl.load(at(weight, (channels, tap)), mask=wanted, other=0.0).to(tl.float32),)
    biases = 0.0 if bias is None else tl.load(bias + channels, mask=wanted, other=0.0).to(tl.float32)
    has_work = wanted & (offset < count)
    inputs = inputs_before(x, initial, offset, has_work, TAPS - 1, KEPT) + inputs

    out += (batch * tokens + start) * CHANNELS + channels
    for row in tl.static_range(TOKENS):
        acc = biases + factors[0] * inputs[row].to(tl.float32)
        for tap in tl.static_range(1, TAPS):
            acc += factors[tap] * inputs[row + tap].to(tl.float32)
        if SILU:
            acc *= tl.sigmoid(acc)
        tl.store(out + row * CHANNELS, tl.where(offset + row < count, acc, 0.0), mask=wanted & (start + row < end))

    if final is not None and KEPT > 0:
        if (start == first) & (slot >= 0):
            last = 0 if DRAFTS else count
            window = inputs_before(x, initial, last, wanted, KEPT, KEPT)
            tl.debug_barrier()  # every thread has read the old state
            states = moved(final, (0, channels))
            if DRAFTS:
                for token in range(count):
                    newest = tl.load(at(x, (0, token)), mask=wanted, other=0.0)
                    window = window[1:] + (newest.to(tl.float32),)
                    target = slot_at(slots, tl.cast(sequence, tl.int64) * columns + token, pool, slot >= 0)
                    _keep(states, target, window, wanted & (target >= 0))
            else:
                _keep(states, slot, window, wanted)


def conv(params: ConvParams) -> None:
    x, weight, bias, silu, batch = params
    (entries, tokens, channels), taps = x.shape, weight.shape[1]
    states = batch.final if batch.source is None else batch.source
    # Only a first run may reach before its sequence, so a run is as long as the reach, or as the sequences.
    is_brief = entries * tokens <= 4 * batch.sequences
    tile = 1 if tokens == 1 else tile_for(taps - 1, 4 if is_brief else 16, 16)
    if batch.cu_seqlens is None:
        jobs = entries * max(ceil_div(tokens, tile), 1)
    else:
        jobs = slot_count(tokens, batch.sequences, tile)
    width = 512 if tile > 4 else 128
    launch(
        _conv_kernel,
        (jobs * ceil_div(channels, width),),
        *(strided(x), strided(weight), None if bias is None else bias.contiguous(), *index_vectors(batch)),
        *(strided(batch.source), batch.out, strided(batch.final), batch.sequences, tokens, batch.drafts or 1),
        0 if batch.final is None else len(batch.final),
        CHANNELS=channels,
        TAPS=taps,
        KEPT=taps if states is None else states.shape[2],
        TOKENS=tile,
        WIDTH=width,
        SILU=silu,
        DRAFTS=batch.drafts > 0,
        num_warps=4,
        num_stages=1,
    )
