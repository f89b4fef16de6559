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
from nibtile.mla.params import Call
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.varlen import find_tile
from nibtile.runtime.varlen import slot_count

_HEADS_TOGETHER = 8
_PADDING = tl.constexpr(EXPANDED_KEYS)


class Plan(NamedTuple):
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


def plan_jobs(call: Call, expanded: Expanded, row_tile: int) -> tuple[Plan, int]:
    """Also returns the number of jobs in each split."""
    (queries, heads), requests, first = call.out.shape[1:3], len(expanded.marks), expanded.first_request
    packed, together = call.cu_seqlens_q is not None, min(heads, _HEADS_TOGETHER)
    slots = slot_count(queries, call.requests, row_tile) if packed else requests * ceil_div(queries, row_tile)
    busy, splits = call.busy_requests * ceil_div(call.busy_queries, row_tile) * heads, 1
    if requests == call.requests:  # the merge writes every request's rows
        splits = split_count(gpu_of(call.out.device).processors, busy, ceil_div(expanded.longest, 256))
    plan = Plan(call.requests, first, first + requests, queries, slots, expanded.longest, together, splits)
    return plan, ceil_div(heads, together) * together * slots


@triton.jit
def _nearest(plan: tl.tuple, request: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(request, 0), plan.requests - 1)


@triton.jit
def find_queries(
    plan: tl.tuple, cu_seqlens: "tl.tensor | None", job: tl.tensor, heads: tl.tensor, ROW_TILE: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """And whether there are any. Packed ones in no request fall to the first or the last request's launch."""
    head = job // (plan.together * plan.slots) * plan.together + job % plan.together
    slot = plan.slots - 1 - job // plan.together % plan.slots
    if cu_seqlens is None:
        row_tiles = tl.cdiv(plan.queries, ROW_TILE)
        request = plan.first_request + slot // row_tiles
        batch, first_row, end_row = request, slot % row_tiles * ROW_TILE, plan.queries
    else:
        request, first_row, end_row = find_tile(cu_seqlens, plan.requests, plan.queries, slot, 1, ROW_TILE)
        batch = request * 0
    ours = (_nearest(plan, request) >= plan.first_request) & (_nearest(plan, request) < plan.end_request)
    return Queries(head, request, batch, first_row, end_row), (first_row < end_row) & (head < heads) & ours


@triton.jit
def find_keys(
    plan: tl.tuple,
    lengths: tl.tensor,
    first_keys: "tl.tensor | None",
    queries: tl.tuple,
    split: tl.tensor,
    CAUSAL: tl.constexpr,
    ROW_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> tl.tuple:
    nearest = _nearest(plan, queries.request)
    first_key, length = key_range(lengths, first_keys, queries.request, queries.request == nearest, plan.longest)
    first_position = length - queries.end_row
    seen = tl.maximum(tl.minimum(length, first_position + queries.first_row + ROW_TILE), 0) if CAUSAL else length
    first_tile, end_tile = first_key // KEY_TILE, tl.cdiv(seen, KEY_TILE)
    run = tl.cdiv(tl.maximum(end_tile - first_tile, 0), plan.splits)
    first_tile += split * run
    origin = (nearest - plan.first_request) * tl.cdiv(plan.longest, _PADDING) * _PADDING
    return Keys(origin, first_position, first_tile, tl.minimum(end_tile, first_tile + run))
