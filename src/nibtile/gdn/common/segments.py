"""Cutting long sequences into segments, without reading their lengths on the host.

A segment takes a state S to `S_zero + Phi S`, whatever the gates are. The *map* (S_zero and Phi) of each segment but a
sequence's last is found in parallel, the maps are chained, and each segment then starts from its true state.

Tokens are also cut into *windows* of a segment's length. At most one whole segment starts in a window, and it covers
that window's last token. So a window can find its segment, and gives the segment's map its place in memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.gdn.common.heuristics import WHOLE_SEGMENTS
from nibtile.gdn.common.sequences import boundary, span_of
from nibtile.gdn.params import Rule
from nibtile.runtime.kernels.arguments import at

_WHOLE = tl.constexpr(WHOLE_SEGMENTS)


class Split(NamedTuple):
    """`maps` are float32 `[B * windows, HV, V + K, K]`: S_zero^T above Phi^T, as `store_map` leaves them."""

    maps: Tensor | None
    length: int  # of a segment
    windows: int  # of a batch entry


def split_for(rule: Rule, length: int, ways: int = 1) -> Split:
    """It has no maps if no sequence can be long enough. With two `ways`, they have twice the heads."""
    (entries, tokens, heads, value_width), key_width = rule.v.shape, rule.k.shape[3]
    if tokens <= WHOLE_SEGMENTS * length:
        return Split(None, tokens, 0)
    windows = (tokens - 1) // length
    maps = rule.k.new_empty(entries * windows, ways * heads, value_width + key_width, key_width, dtype=torch.float32)
    return Split(maps, length, windows)


@triton.jit
def is_split(first: tl.tensor, end: tl.tensor, length: tl.tensor) -> tl.tensor:
    return (end - first - 1) // _WHOLE >= length


@triton.jit
def mapped_segment(cuts: tl.tuple, window: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The window's sequence, its span, and the segment's first token, which is -1 if the window holds no map.

    `cuts` is cu_seqlens, the numbers of sequences and tokens, and a `Split`'s length and windows.
    """
    cu_seqlens, sequences, tokens, length, windows = cuts
    token = (window % windows + 1) * length - 1
    if cu_seqlens is None:
        sequence = window // windows
    else:
        sequence, high = -1, sequences + 1
        while high - sequence > 1:
            middle = (sequence + high) // 2
            if boundary(cu_seqlens, sequences, tokens, middle) <= token:
                sequence = middle
            else:
                high = middle
    batch, first, end = span_of(cu_seqlens, sequences, tokens, sequence)
    start = token - (token - first) % length
    exists = (sequence >= 0) & (sequence < sequences) & is_split(first, end, length) & (start + length < end)
    return sequence, batch, first, end, tl.where(exists, start, -1)


@triton.jit
def find_job(cuts: tl.tuple, job: tl.tensor, SPLIT: tl.constexpr, FOR_MAPS: tl.constexpr) -> tl.tuple:
    """A scan's job is a window's map. Or else it is a sequence's first segment, or the one after a window's.

    Returns the sequence, its batch entry, the window, the first token (-1 if there is nothing to do), the token past
    the last, and whether these two are also the sequence's.
    """
    cu_seqlens, sequences, tokens, length, _ = cuts
    if FOR_MAPS:
        window = job
        sequence, batch, first, end, start = mapped_segment(cuts, window)
    else:
        window, sequence = job - sequences, job
        batch, first, end = span_of(cu_seqlens, sequences, tokens, tl.minimum(job, sequences))
        start = first
        if SPLIT:
            if window >= 0:
                sequence, batch, first, end, start = mapped_segment(cuts, window)
                start = tl.where(start < 0, -1, start + length)
    stop = tl.where(is_split(first, end, length), tl.minimum(start + length, end), end) if SPLIT else end
    return sequence, batch, window, start, stop, start == first, stop == end


@triton.jit
def map_rows(maps: tl.tensor, window: tl.tensor, head: tl.tensor, rows: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    return maps + (tl.cast(window, tl.int64) * (CFG.ways * CFG.heads) + head) * ((CFG.V + CFG.K) * CFG.K) + rows * CFG.K


@triton.jit
def halves(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two bf16 whose sum has 17 of a float32's bits."""
    # Rounded as an integer, since a conversion that is undone again is compiled for one value at a time.
    high = ((values.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (values - high).to(tl.bfloat16)


@triton.jit
def store_map(
    addresses: tl.tensor, state: tl.tensor, rows: tl.tensor, keys: tl.tensor, CFG: tl.constexpr, HALVED: tl.constexpr
) -> None:
    """To the `addresses` of its `rows`. If HALVED, a row of Phi^T holds its K high `halves` and then its low ones."""
    tl.store(addresses + keys, state, mask=(rows < (CFG.V if HALVED else CFG.V + CFG.K)) & (keys < CFG.K))
    if HALVED:
        high, low = halves(state)
        narrow = addresses.to(tl.pointer_type(tl.bfloat16)) + keys
        in_phi = (rows >= CFG.V) & (rows < CFG.V + CFG.K) & (keys < CFG.K)
        tl.store(narrow, high, mask=in_phi)
        tl.store(narrow + CFG.K, low, mask=in_phi)


class Segment(NamedTuple):
    """One program's share of a forward scan."""

    is_idle: tl.tensor
    head: tl.tensor
    first_value: tl.tensor  # from V on, the rows are Phi's
    sequence: tl.tensor
    batch: tl.tensor
    window: tl.tensor
    start: tl.tensor
    stop: tl.tensor
    opens: tl.tensor
    closes: tl.tensor


@triton.jit
def find_segment(cuts: tl.tuple, SPLIT: tl.constexpr, FOR_MAPS: tl.constexpr, CFG: tl.constexpr) -> tl.tuple:
    TILES: tl.constexpr = ((CFG.V + CFG.K if FOR_MAPS else CFG.V) + CFG.block_v - 1) // CFG.block_v
    first_value, head = tl.program_id(0) % TILES * CFG.block_v, (tl.program_id(0) // TILES % CFG.heads).to(tl.int64)
    sequence, batch, window, start, stop, opens, closes = find_job(
        cuts, tl.program_id(0) // (TILES * CFG.heads), SPLIT, FOR_MAPS
    )
    is_idle = (start < 0) | (opens & (first_value >= CFG.V))  # a first segment needs no Phi
    return Segment(is_idle, head, first_value, sequence, batch, window, start, stop, opens, closes)


@triton.jit
def first_segment_state(
    state: tl.tensor,
    segment: tl.tuple,
    initial: "tl.tuple | None",
    maps: "tl.tensor | None",
    values: tl.tensor,
    keys: tl.tensor,
    FOR_MAPS: tl.constexpr,
    CFG: tl.constexpr,
) -> tl.tensor:
    """From a `state` of zeros, whose rows are the `values`."""
    in_state = (values < CFG.V) & (keys < CFG.K)
    if FOR_MAPS:
        state = tl.where(values - CFG.V == keys, 1.0, state)
    elif maps is not None:
        mapped = map_rows(maps, segment.window, segment.head, values, CFG) + keys
        state = tl.load(mapped, mask=in_state & (segment.opens == 0), other=0.0)
    if initial is not None:
        source = at(initial, (segment.sequence, segment.head, keys, values))
        state += tl.load(source, mask=in_state & segment.opens, other=0.0).to(tl.float32)
    return state


@triton.jit
def store_segment_state(
    state: tl.tensor,
    values: tl.tensor,
    keys: tl.tensor,
    segment: tl.tuple,
    final: "tl.tuple | None",
    maps: "tl.tensor | None",
    FOR_MAPS: tl.constexpr,
    HALVED: tl.constexpr,
    CFG: tl.constexpr,
) -> None:
    if FOR_MAPS:
        store_map(map_rows(maps, segment.window, segment.head, values, CFG), state, values, keys, CFG, HALVED)
    elif final is not None:
        kept = at(final, (segment.sequence, segment.head, keys, values))
        tl.store(kept, state, mask=(values < CFG.V) & (keys < CFG.K) & segment.closes)
