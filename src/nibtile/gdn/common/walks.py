"""What one program of the backward's scans walks over, and the states with which it begins and ends.

Long sequences are cut as in `gdn.common.segments`. Backwards, a segment takes dS' to `dS_zero + Phi^T dS'` with the
forward's Phi, so that way needs only dS_zero. The maps have 2 HV heads, the forward way's first. Once they are chained,
a window holds S and dS at the end of its segment.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nibtile.gdn.common.chunks import slot_of
from nibtile.gdn.common.segments import find_job, map_rows, mapped_segment, store_map
from nibtile.gdn.common.sequences import span_of
from nibtile.runtime.kernels.arguments import at


class Walk(NamedTuple):
    is_backwards: tl.tensor
    is_idle: tl.tensor
    sequence: tl.tensor
    batch: tl.tensor
    head: tl.tensor
    first_value: tl.tensor  # from V on, the rows are Phi's
    start: tl.tensor
    stop: tl.tensor
    opens: tl.tensor  # whether `start` is the sequence's
    closes: tl.tensor
    slot: tl.tensor  # of the chunk at `start`
    window: tl.tensor  # the segment's own, unless it closes


class Ends(NamedTuple):
    initial: "tl.tuple | None"
    d_final: "tl.tuple | None"
    d_initial: "tl.tuple | None"
    maps: "tl.tensor | None"


@triton.jit
def find_walk(cuts: tl.tuple, CFG: tl.constexpr, SPLIT: tl.constexpr, FOR_MAPS: tl.constexpr) -> tl.tuple:
    """The first half of the programs goes backwards, since that is the slower way."""
    TILES: tl.constexpr = ((CFG.V + CFG.K if FOR_MAPS else CFG.V) + CFG.block_v - 1) // CFG.block_v
    first_value, head = tl.program_id(0) % TILES * CFG.block_v, (tl.program_id(0) // TILES % CFG.heads).to(tl.int64)
    job, jobs = tl.program_id(0) // (TILES * CFG.heads), tl.num_programs(0) // (2 * TILES * CFG.heads)
    cu_seqlens, sequences, tokens, length, windows = cuts
    is_backwards = job < jobs
    if FOR_MAPS:
        sequence, batch, first, end, start = mapped_segment(cuts, job % jobs)
        start += tl.where(is_backwards & (start >= 0), length, 0)
        stop = start + tl.minimum(length, end - start)
    else:
        sequence, batch, _, start, stop, _, _ = find_job(cuts, job % jobs, SPLIT, False)
        _, first, end = span_of(cu_seqlens, sequences, tokens, sequence)
    opens, closes = start == first, stop == end
    is_idle = (start < 0) | ((first_value >= CFG.V) & (is_backwards | opens))
    slot = tl.cast(slot_of(cu_seqlens, tokens, sequence, start, CFG.chunk), tl.int64)
    window = batch * windows + start // length
    return Walk(is_backwards, is_idle, sequence, batch, head, first_value, start, stop, opens, closes, slot, window)


@triton.jit
def first_state(
    state: tl.tensor,
    walk: tl.tuple,
    ends: tl.tuple,
    values: tl.tensor,
    keys: tl.tensor,
    CFG: tl.constexpr,
    BACKWARDS: tl.constexpr,
    FOR_MAPS: tl.constexpr,
) -> tl.tensor:
    """Adds it to a `state` of zeros, whose rows are the `values`."""
    WAY: tl.constexpr = 1 if BACKWARDS else 0
    in_state, is_outermost = (values < CFG.V) & (keys < CFG.K), walk.closes if BACKWARDS else walk.opens
    if FOR_MAPS:
        if not BACKWARDS:
            state = tl.where(values - CFG.V == keys, 1.0, state)
    elif ends.maps is not None:
        mapped = map_rows(ends.maps, walk.window - 1 + WAY, WAY * CFG.heads + walk.head, values, CFG)
        state += tl.load(mapped + keys, mask=in_state & (is_outermost == 0), other=0.0)
    if ends[WAY] is not None:
        given = at(ends[WAY], (walk.sequence, walk.head, keys, values))
        state += tl.load(given, mask=in_state & is_outermost, other=0.0).to(tl.float32)
    return state


@triton.jit
def store_last_state(
    state: tl.tensor,
    walk: tl.tuple,
    ends: tl.tuple,
    values: tl.tensor,
    keys: tl.tensor,
    CFG: tl.constexpr,
    BACKWARDS: tl.constexpr,
    FOR_MAPS: tl.constexpr,
    HALVED: tl.constexpr,
) -> None:
    WAY: tl.constexpr = 1 if BACKWARDS else 0
    if FOR_MAPS:
        mapped = map_rows(ends.maps, walk.window - WAY, WAY * CFG.heads + walk.head, values, CFG)
        store_map(mapped, state, values, keys, CFG, HALVED)
    elif BACKWARDS and ends.d_initial is not None:
        target = at(ends.d_initial, (walk.sequence, walk.head, keys, values))
        tl.store(target, state, mask=(values < CFG.V) & (keys < CFG.K) & walk.opens)
