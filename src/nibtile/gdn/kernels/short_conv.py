"""The short causal convolution.

A program takes a tile of one sequence's tokens, and reads it once for each tap: all but the first from cache. Only a
sequence's first tile reaches back into its state. That same program writes the new state, so a pool can be updated in
place in one launch.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nibtile.gdn.call import Batch
from nibtile.gdn.kernels.sequences import first_slot, index_vectors, slot_at, span_of, strides_of
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.launch import await_inputs, launch
from nibtile.runtime.kernels.packing import find_tile
from nibtile.runtime.packing import slot_count


@triton.jit
def _inputs(
    x: tl.tensor,
    token_stride: tl.tensor,
    state: "tl.tensor | None",
    state_stride: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
    KEPT: tl.constexpr,
) -> tl.tensor:
    """In float32. `x` points to the sequence's first token, and positions before that are its state's."""
    inputs = tl.load(x + positions.to(tl.int64) * token_stride, mask=mask & (positions >= 0), other=0.0).to(tl.float32)
    if state is not None:
        kept = tl.load(state + (positions + KEPT).to(tl.int64) * state_stride, mask=mask & (positions < 0), other=0.0)
        inputs = tl.where(positions < 0, kept.to(tl.float32), inputs)
    return inputs


@triton.jit
def _convolve(
    source: tl.tuple,
    weight: tl.tensor,
    tap_stride: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    wanted: tl.tensor,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((positions.shape[0], wanted.shape[1]), tl.float32)
    for tap in tl.static_range(TAPS):
        factors = tl.load(weight + tap * tap_stride, mask=wanted, other=0.0).to(tl.float32)
        earlier, mask = positions - (TAPS - 1 - tap), wanted & (positions < count)
        sums += factors * _inputs(source[0], source[1], source[2], source[3], earlier, mask, KEPT)
    return sums


@triton.jit(do_not_specialize=["sequences", "tokens", "columns", "pool"])
def _conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: "tl.tensor | None",
    cu_seqlens: "tl.tensor | None",
    slots: "tl.tensor | None",
    accepted: "tl.tensor | None",
    initial: "tl.tensor | None",
    out: tl.tensor,
    final: "tl.tensor | None",
    sequences: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    pool: tl.tensor,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    initial_strides: tl.tuple,
    final_strides: tl.tuple,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    DRAFTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    TILES: tl.constexpr = (CHANNELS + WIDTH - 1) // WIDTH
    channels = (tl.program_id(0) % TILES * WIDTH + tl.arange(0, WIDTH)[None, :]).to(tl.int64)
    job = tl.program_id(0) // TILES
    if cu_seqlens is None:
        jobs = tl.maximum(tl.cdiv(tokens, TOKENS), 1)
        sequence, start = job // jobs, job % jobs * TOKENS
    else:
        sequence, start, _ = find_tile(cu_seqlens, sequences, tokens, job, 1, TOKENS)
    batch, first, end = span_of(cu_seqlens, sequences, tokens, sequence)
    slot = first_slot(slots, accepted, sequences, columns, pool, sequence)
    count = tl.where(slot < 0, 0, tl.minimum(end - first, columns) if DRAFTS else end - first)
    positions, wanted = start - first + tl.arange(0, TOKENS)[:, None], channels < CHANNELS

    x += batch * x_strides[0] + tl.cast(first, tl.int64) * x_strides[1] + channels * x_strides[2]
    weight += channels * weight_strides[0]
    if initial is not None:
        initial += slot * initial_strides[0] + channels * initial_strides[1]
    if start == first:
        source = x, x_strides[1], initial, initial_strides[2]
        sums = _convolve(source, weight, weight_strides[1], positions, count, wanted, TAPS, KEPT)
    else:
        sums = _convolve((x, x_strides[1], None, 0), weight, weight_strides[1], positions, count, wanted, TAPS, KEPT)
    if bias is not None:
        sums += tl.load(bias + channels, mask=wanted, other=0.0).to(tl.float32)
    if SILU:
        sums *= tl.sigmoid(sums)
    out += (batch * tokens + first + positions) * CHANNELS + channels
    tl.store(out, tl.where(positions < count, sums, 0.0), mask=wanted & (positions < end - first))

    if final is not None and KEPT > 0:
        if (start == first) & (slot >= 0):
            window: tl.tuple = ()
            for column in tl.static_range(KEPT):
                position = tl.full((1, 1), column - KEPT, tl.int32) + (0 if DRAFTS else count)
                window += (_inputs(x, x_strides[1], initial, initial_strides[2], position, wanted, KEPT),)
            tl.debug_barrier()  # every thread has read the old state
            states = final + channels * final_strides[1]
            if DRAFTS:
                for token in range(count):
                    newest = tl.load(x + tl.cast(token, tl.int64) * x_strides[1], mask=wanted, other=0.0)
                    window = window[1:] + (newest.to(tl.float32),)
                    target = slot_at(slots, tl.cast(sequence, tl.int64) * columns + token, pool, slot >= 0)
                    _keep(states, final_strides, target, window, wanted & (target >= 0))
            else:
                _keep(states, final_strides, slot, window, wanted)


@triton.jit
def _keep(final: tl.tensor, strides: tl.tuple, slot: tl.tensor, window: tl.tuple, mask: tl.tensor) -> None:
    for column in tl.static_range(len(window)):
        tl.store(final + slot * strides[0] + column * tl.cast(strides[2], tl.int64), window[column], mask=mask)


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, *others: Any) -> None:
    batch, (entries, tokens, channels), taps = Batch(*others), x.shape, weight.shape[1]
    states = batch.final if batch.source is None else batch.source
    # Only a first tile may reach before its sequence, so a tile is as long as the reach, or as the sequences.
    is_brief = entries * tokens <= 4 * batch.sequences
    tile = 1 if tokens == 1 else tile_for(taps - 1, 4 if is_brief else 16, 16)
    if batch.cu_seqlens is None:
        jobs = entries * max(ceil_div(tokens, tile), 1)
    else:
        jobs = slot_count(tokens, batch.sequences, tile)
    width = 256 if tile > 4 else 128
    launch(
        _conv_kernel,
        (jobs * ceil_div(channels, width),),
        gpu_of(x.device),
        *(x, weight, None if bias is None else bias.contiguous(), *index_vectors(batch)),
        *(batch.source, batch.out, batch.final, batch.sequences, tokens, batch.drafts or 1),
        *(0 if batch.final is None else len(batch.final), x.stride(), weight.stride()),
        *(strides_of(batch.source, 3), strides_of(batch.final, 3)),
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
