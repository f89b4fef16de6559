"""Which keys an indexer's queries see, and which CTA scores them. Triton and Gluon kernels share this.

A request's queries go in tiles. A pass lays its tiles' runs of keys end to end, and each CTA takes an equal share of
that line, as in stream-K. So a ragged batch is balanced, and a CUDA graph stays so as its requests grow.

Scores reach the selection as *ranks*: unsigned integers in the scores' order, in a row of the workspace for each query.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nibtile.mla.common.paging import key_range, place_keys, read_count
from nibtile.runtime.kernels.arguments import offset_of, restored, restored_strides
from nibtile.runtime.kernels.counting import add, divide
from nibtile.runtime.kernels.varlen import find_tile

KEYS = tl.constexpr(64)  # in a tile
PASS_TILES = tl.constexpr(256)  # of queries, at most
ABSENT = tl.constexpr(0)  # the rank of a key that is never chosen
_NAN = tl.constexpr(1 << 22)  # below -inf's, but not among the lowest 2^21, which ABSENT has to itself
_FIXED_COST = tl.constexpr(2)  # of starting on a tile of queries, in tiles of keys


class Problem(NamedTuple):
    """The per-query bounds and the table are `Strided`."""

    lengths: tl.tensor
    first_keys: tl.tensor
    boundaries: tl.tensor
    key_starts: tl.tuple
    key_ends: tl.tuple
    table: tl.tuple
    requests: tl.tensor
    queries: tl.tensor
    capacity: tl.tensor
    causal: tl.tensor
    pool_size: tl.tensor
    page_tokens: tl.tensor
    first_tile: tl.tensor  # of the pass
    tiles: tl.tensor
    width: tl.tensor  # of the workspace


class QueryTile(NamedTuple):
    request: tl.tensor
    batch: tl.tensor
    first: tl.tensor
    end: tl.tensor  # of the request's queries
    first_key: tl.tensor
    length: tl.tensor


@triton.jit
def problem_of(tensors: tl.tuple, sizes: tl.tuple, CFG: tl.constexpr) -> tl.tuple:
    """From a `Pass`. An absent tensor's place is filled, since a function cannot return None."""
    lengths = tensors[0]
    return Problem(
        lengths,
        tensors[1] if CFG.has_firsts else lengths,
        tensors[2] if CFG.packed else lengths,
        restored_strides(tensors[3]) if CFG.has_starts else lengths,
        restored_strides(tensors[4]) if CFG.has_ends else lengths,
        lengths if CFG.mode == "contiguous" else restored_strides(tensors[5]),
        *[each.to(tl.int32) for each in restored(sizes)],
    )


@triton.jit
def find_queries(problem: tl.tuple, tile: tl.tensor, size: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    """For a tile of the pass, or a vector of them. A tile has `size` queries."""
    slot = problem.first_tile + tile
    if CFG.packed:
        request, first, end = find_tile(problem.boundaries, problem.requests, problem.queries, slot, 1, size)
        batch = tile * 0
    else:
        in_request = divide(problem.queries + size - 1, size)
        request = divide(slot, in_request)
        batch, first, end = request, (slot - request * in_request) * size, tile * 0 + problem.queries
    end = tl.where(tile < problem.tiles, end, first)
    real = (request >= 0) & (request < problem.requests) & (first < end)
    first_key, length = key_range(
        problem.lengths, problem.first_keys if CFG.has_firsts else None, request, real, problem.capacity
    )
    return QueryTile(request, batch, first, end, first_key, length)


@triton.jit
def visible_keys(problem: tl.tuple, tile: tl.tuple, query: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    """The first key that a query sees, and the one past its last. It may see none."""
    exists, start = query < tile.end, tile.first_key
    end = tile.length - (tile.end - 1 - query) * problem.causal
    if CFG.has_starts:
        bounds = problem.key_starts
        start = tl.maximum(start, read_count(bounds.ptr, offset_of(bounds, (tile.batch, query)), exists, tile.length))
    if CFG.has_ends:
        bounds = problem.key_ends
        end = tl.minimum(end, read_count(bounds.ptr, offset_of(bounds, (tile.batch, query)), exists, tile.length))
    return start, tl.where(exists, tl.minimum(end, problem.width), 0)


@triton.jit
def key_tiles(problem: tl.tuple, tile: tl.tuple, CFG: tl.constexpr) -> tl.tuple:
    """The first key and the end of those that any of its queries sees, and how many tiles they lie on."""
    start, end = tile.first * 0 + problem.width, tile.first * 0
    for each in tl.static_range(CFG.queries):
        own_start, own_end = visible_keys(problem, tile, tile.first + each, CFG)
        start = tl.where(own_start < own_end, tl.minimum(start, own_start), start)
        end = tl.where(own_start < own_end, tl.maximum(end, own_end), end)
    return start, end, tl.maximum(divide(end + KEYS - 1, KEYS) - divide(start, KEYS), 0)


@triton.jit
def _cost_of(tiles: tl.tensor) -> tl.tensor:
    return tl.where(tiles > 0, tiles + _FIXED_COST, 0)


@triton.jit
def find_share(problem: tl.tuple, all_tiles: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    """The CTA's first tile of queries, and its share's ends, measured from there. `all_tiles` counts to PASS_TILES."""
    costs = _cost_of(key_tiles(problem, find_queries(problem, all_tiles, CFG.queries, CFG), CFG)[2])
    total = tl.sum(costs, 0)
    size = divide(total + tl.num_programs(0) - 1, tl.num_programs(0))
    begin = tl.minimum(tl.program_id(0) * size, total)
    passed = tl.associative_scan(costs, 0, add) <= begin
    origin = tl.sum(tl.where(passed, costs, 0), 0)
    return tl.sum(passed.to(tl.int32), 0), begin - origin, tl.minimum(begin + size, total) - origin


@triton.jit
def next_run(problem: tl.tuple, share: tl.tuple, CFG: tl.constexpr) -> tl.tuple:
    """The share's first tile of queries, its keys there, and the rest of the share. Go on while `has_work`."""
    number, begin, stop = share
    tile = find_queries(problem, number, CFG.queries, CFG)
    start, end, tiles = key_tiles(problem, tile, CFG)
    origin = divide(start, KEYS) - _FIXED_COST
    start = tl.maximum(start, (origin + begin) * KEYS)
    end = tl.where(tiles > 0, tl.minimum(end, (origin + tl.minimum(stop, _cost_of(tiles))) * KEYS), 0)
    return tile, start, end, (number + 1, begin * 0, stop - _cost_of(tiles))


@triton.jit
def has_work(problem: tl.tuple, share: tl.tuple) -> tl.tensor:
    return (share[1] < share[2]) & (share[0] < problem.tiles)


@triton.jit
def look_up(problem: tl.tuple, request: tl.tensor, keys: tl.tensor, wanted: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """The table's entries for one key, or a vector of them."""
    if CFG.mode == "contiguous":
        return keys * 0
    else:
        return tl.load(problem.table.ptr + offset_of(problem.table, (request, divide(keys, CFG.page_size))), wanted, -1)


@triton.jit
def locate(
    problem: tl.tuple, request: tl.tensor, start: tl.tensor, steps: tl.tensor, entries: tl.tensor, CFG: tl.constexpr
) -> tl.tuple:
    return place_keys(start, steps, entries, request, problem.pool_size, problem.page_tokens, CFG.mode, CFG.page_size)


@triton.jit
def index_of(
    problem: tl.tuple, request: tl.tensor, keys: tl.tensor, entries: tl.tensor, CFG: tl.constexpr
) -> tl.tensor:
    """What the result calls some keys."""
    if not CFG.returns_slots:
        return keys
    elif CFG.mode == "contiguous":
        return request * problem.page_tokens + keys
    else:
        return entries.to(tl.int32) * CFG.page_size + (keys - divide(keys, CFG.page_size) * CFG.page_size)


@triton.jit
def relu(products: tl.tensor) -> tl.tensor:
    return tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def rank_of(scores: tl.tensor, present: tl.tensor) -> tl.tensor:
    """In an int32's bits. Both zeros have one rank."""
    bits = (scores + 0.0).to(tl.int32, bitcast=True)
    return tl.where(present, tl.where(scores == scores, bits ^ (bits >> 31 | -(2**31)), _NAN), ABSENT)
