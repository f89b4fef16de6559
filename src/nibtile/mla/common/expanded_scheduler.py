"""How attention over expanded keys is cut into jobs. The Gluon kernel uses this too.

A job is one head, a tile of one request's queries, and one split of the keys that those can see. Jobs go through 8
heads at a time, latest queries first: the longest start first, and those that run together share their keys in L2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nibtile.mla.common.expanded_cache import Expanded
from nibtile.mla.common.paging import key_range
from nibtile.mla.heuristics import EXPANDED_KEYS, split_count
from nibtile.mla.params import AttentionParams
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.varlen import find_tile
from nibtile.runtime.varlen import slot_count

_HEADS_TOGETHER = 8
_PADDING = tl.constexpr(EXPANDED_KEYS)


class Schedule(NamedTuple):
    """Numbers on the host, and scalars in a kernel."""

    requests: int
    first_request: int  # of those that were expanded
    end_request: int
    queries: int
    slots: int  # tiles of queries
    longest: int
    together: int  # heads
    splits: int


class Queries(NamedTuple):
    head: tl.tensor
    request: tl.tensor  # -1 or `requests` for packed queries that are in none
    batch: tl.tensor
    first_row: tl.tensor
    end_row: tl.tensor  # of the request


class Keys(NamedTuple):
    origin: tl.tensor  # the request's first row among the expanded keys
    first_position: tl.tensor  # the last key that query 0 of the batch entry would see under a causal mask
    first_tile: tl.tensor
    end_tile: tl.tensor


def schedule_jobs(params: AttentionParams, expanded: Expanded, block_m: int) -> tuple[Schedule, int]:
    """Also returns the number of jobs in each split."""
    (queries, heads), requests, first = params.out.shape[1:3], len(expanded.marks), expanded.first_request
    packed, together = params.cu_seqlens_q is not None, min(heads, _HEADS_TOGETHER)
    slots = slot_count(queries, params.requests, block_m) if packed else requests * ceil_div(queries, block_m)
    busy, splits = params.busy_requests * ceil_div(params.busy_queries, block_m) * heads, 1
    if requests == params.requests:  # the merge writes every request's rows
        splits = split_count(gpu_of(params.out.device).num_sms, busy, ceil_div(expanded.longest, 256))
    schedule = Schedule(params.requests, first, first + requests, queries, slots, expanded.longest, together, splits)
    return schedule, ceil_div(heads, together) * together * slots


@triton.jit
def _nearest(schedule: tl.tuple, request: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(request, 0), schedule.requests - 1)


@triton.jit
def find_queries(
    schedule: tl.tuple, cu_seqlens: "tl.tensor | None", job: tl.tensor, heads: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """And whether there are any. Packed ones in no request fall to the first or the last request's launch."""
    head = job // (schedule.together * schedule.slots) * schedule.together + job % schedule.together
    slot = schedule.slots - 1 - job // schedule.together % schedule.slots
    if cu_seqlens is None:
        row_tiles = tl.cdiv(schedule.queries, BLOCK_M)
        request = schedule.first_request + slot // row_tiles
        batch, first_row, end_row = request, slot % row_tiles * BLOCK_M, schedule.queries
    else:
        request, first_row, end_row = find_tile(cu_seqlens, schedule.requests, schedule.queries, slot, 1, BLOCK_M)
        batch = request * 0
    ours = (_nearest(schedule, request) >= schedule.first_request) & (
        _nearest(schedule, request) < schedule.end_request
    )
    return Queries(head, request, batch, first_row, end_row), (first_row < end_row) & (head < heads) & ours


@triton.jit
def find_keys(
    schedule: tl.tuple,
    lengths: tl.tensor,
    first_keys: "tl.tensor | None",
    queries: tl.tuple,
    split: tl.tensor,
    CAUSAL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    nearest = _nearest(schedule, queries.request)
    first_key, length = key_range(lengths, first_keys, queries.request, queries.request == nearest, schedule.longest)
    first_position = length - queries.end_row
    seen = tl.maximum(tl.minimum(length, first_position + queries.first_row + BLOCK_M), 0) if CAUSAL else length
    first_tile, end_tile = first_key // BLOCK_N, tl.cdiv(seen, BLOCK_N)
    run = tl.cdiv(tl.maximum(end_tile - first_tile, 0), schedule.splits)
    first_tile += split * run
    origin = (nearest - schedule.first_request) * tl.cdiv(schedule.longest, _PADDING) * _PADDING
    return Keys(origin, first_position, first_tile, tl.minimum(end_tile, first_tile + run))
