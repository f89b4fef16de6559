"""Sort a batch's (token, expert) pairs by expert, and cut each expert's rows into tiles, all on the device.

It is a counting sort that keeps the given order, so it needs no atomics. A program places one chunk of the pairs, from
how many of each expert there are in all and before that chunk. With few pairs it counts those itself. With many, a
kernel in front counts each chunk's. The pair that comes first in a tile writes that tile's entry.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.runtime.integers import ceil_div, round_up, tile_for
from nibtile.runtime.kernels.arguments import at, strided
from nibtile.runtime.kernels.counting import divide
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_FEW_PAIRS = 512
_MOST_CHUNKS = 64  # each program reads all chunks' counts


class Routes(NamedTuple):
    """All int32."""

    table: Tensor  # the number of tiles; then for each its expert, its first row and its end row
    tokens: Tensor  # of each row. Those past the last expert's are not written.
    rows: Tensor  # of each pair, or -1 where its id names no expert
    counts: Tensor  # of each expert's rows

    @property
    def most_tiles(self) -> int:
        return self.table.shape[0] // 3


@triton.jit
def _tiles_of(counts: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return divide(counts + rows - 1, rows)


@triton.jit
def _load_experts(ids: tl.tuple, pairs: tl.tensor, end: tl.tensor, choices: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Ids as int32, with -1 for all that name no expert."""
    token = divide(pairs, choices)
    found = tl.load(at(ids, (token, pairs - token * choices)), mask=pairs < end, other=-1)
    return tl.where((found >= 0) & (found < count), found, -1).to(tl.int32)


@triton.jit
def _count(experts: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    return tl.histogram(tl.maximum(experts, 0), BINS, mask=experts >= 0)


@triton.jit(do_not_specialize=["pair_count", "chunk_size"])
def _count_kernel(
    ids: tl.tuple,
    by_chunk: tl.tensor,
    pair_count: tl.tensor,
    chunk_size: tl.tensor,
    choices: tl.tensor,
    expert_count: tl.tensor,
    BINS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    first, counts = tl.program_id(0) * chunk_size, tl.zeros((BINS,), tl.int32)
    end = tl.minimum(first + chunk_size, pair_count)
    for start in range(first, end, 512):
        counts += _count(_load_experts(ids, start + tl.arange(0, 512), end, choices, expert_count), BINS)
    tl.store(by_chunk + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit
def _add_chunks(by_chunk: tl.tensor, BINS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each expert's pairs in all, and before this program's chunk."""
    AT_ONCE: tl.constexpr = 4096 // BINS
    total, before = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for start in range(0, tl.num_programs(0), AT_ONCE):
        chunks = start + tl.arange(0, AT_ONCE)[:, None]
        counts = tl.load(by_chunk + chunks * BINS + tl.arange(0, BINS)[None, :], chunks < tl.num_programs(0), other=0)
        total, before = total + tl.sum(counts, 0), before + tl.sum(tl.where(chunks < tl.program_id(0), counts, 0), 0)
    return total, before


@triton.jit(do_not_specialize=["pair_count", "chunk_size", "block_m", "slack"])
def _route_kernel(
    ids: tl.tuple,
    by_chunk: "tl.tensor | None",
    routes: tl.tuple,
    pair_count: tl.tensor,
    chunk_size: tl.tensor,
    choices: tl.tensor,
    expert_count: tl.tensor,
    block_m: tl.tensor,
    slack: tl.tensor,
    BINS: tl.constexpr,
    PAIRS: tl.constexpr,
    STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    first, steps, bins = tl.program_id(0) * chunk_size, tl.arange(0, STEP), tl.arange(0, BINS)
    end = tl.minimum(first + chunk_size, pair_count)
    if by_chunk is None:
        every = _load_experts(ids, tl.arange(0, PAIRS), pair_count, choices, expert_count)
        experts = tl.gather(every, first + steps, 0)
        counts, before = _count(every, BINS), _count(tl.where(tl.arange(0, PAIRS) < first, every, -1), BINS)
    else:
        experts = _load_experts(ids, first + steps, end, choices, expert_count)
        counts, before = _add_chunks(by_chunk, BINS)
    tile_counts = _tiles_of(counts, block_m + slack)
    first_rows, first_tiles = tl.cumsum(counts) - counts, tl.cumsum(tile_counts) - tile_counts
    tl.store(routes.counts + bins, counts, mask=(bins < expert_count) & (first == 0))
    tl.store(routes.table + 0 * bins, first_tiles + tile_counts, mask=(bins == BINS - 1) & (first == 0))

    for start in range(first, end, STEP):
        pairs, own, routed = start + steps, tl.maximum(experts, 0), experts >= 0
        keys = experts * STEP + steps
        earlier = (keys[:, None] - (keys - steps)[None, :]).to(tl.uint32) < steps[None, :].to(tl.uint32)
        rank = tl.gather(before, own, 0) + tl.sum(earlier.to(tl.int32), 0)
        count, first_row = tl.gather(counts, own, 0), tl.gather(first_rows, own, 0)
        tl.store(routes.tokens + first_row + rank, divide(pairs, choices), mask=routed)
        tl.store(routes.rows + pairs, tl.where(routed, first_row + rank, -1), mask=pairs < end)

        # As few tiles as possible take the slack, and they come first.
        tall = _tiles_of(tl.maximum(count - _tiles_of(count, block_m + slack) * block_m, 0), tl.maximum(slack, 1))
        tile = tl.maximum(divide(rank, block_m + slack), divide(tl.maximum(rank - tall * slack, 0), block_m))
        opens = routed & (rank == tile * block_m + tl.minimum(tile, tall) * slack)
        entry = routes.table + 1 + 3 * (tl.gather(first_tiles, own, 0) + tile)
        tl.store(entry, experts, mask=opens)
        tl.store(entry + 1, first_row + rank, mask=opens)
        tl.store(entry + 2, first_row + tl.minimum(rank + block_m + tl.where(tile < tall, slack, 0), count), mask=opens)
        if by_chunk is not None and start + STEP < end:
            before += _count(experts, BINS)
            experts = _load_experts(ids, pairs + STEP, end, choices, expert_count)


def route(ids: Tensor, expert_count: int, block_m: int, slack: int = 0) -> Routes:
    """Routes for `ids [tokens, choices]`. A tile has `block_m` rows, and `slack` more where that saves a tile."""
    pairs, bins, by_chunk = ids.numel(), tile_for(expert_count, 64, 2**30), None
    sizes = 1 + 3 * min(pairs, pairs // block_m + expert_count), pairs, pairs, expert_count
    routes = Routes(*(ids.new_empty((size,), dtype=torch.int32) for size in sizes))
    step = 32 if pairs <= _FEW_PAIRS else 128  # so many pairs are ranked against each other
    chunk_size = round_up(ceil_div(pairs, _MOST_CHUNKS), step)
    grid, problem = (ceil_div(pairs, chunk_size),), (pairs, chunk_size, ids.shape[1], expert_count)
    few = None if pairs > _FEW_PAIRS else 128 if pairs <= 128 else _FEW_PAIRS
    if few is None:
        by_chunk = routes.table.new_empty((*grid, bins))
        launch(_count_kernel, grid, strided(ids), by_chunk, *problem, bins, num_warps=8)
    launch(_route_kernel, grid, strided(ids), by_chunk, routes, *problem, block_m, slack, bins, few, step, num_warps=4)
    return routes
