"""Sort a batch's (token, expert) pairs by expert, and cut each expert's rows into tiles, all on the device.

A program serves one expert and reads every id twice: to count all experts' pairs, and to place its own in their given
order. So it needs no atomics and no second kernel.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.runtime.integers import tile_for
from nibtile.runtime.kernels.arguments import at, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait


class Routes(NamedTuple):
    """All int32. A pair whose id names no expert has no row, and its entries are not written."""

    table: Tensor  # the number of tiles; then for each its expert, its first row and that expert's end row
    tokens: Tensor  # of each row
    rows: Tensor  # of each pair

    @property
    def most_tiles(self) -> int:
        return self.table.shape[0] // 3


@triton.jit
def load_experts(ids: tl.tuple, token: tl.tensor, choice: tl.tensor, inside: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Ids as int32, with -1 for all that name no expert."""
    found = tl.load(at(ids, (token, choice)), mask=inside, other=-1)
    return tl.where((found >= 0) & (found < count), found, -1).to(tl.int32)


@triton.jit(do_not_specialize=["pair_count", "block_m"])
def _route_kernel(
    ids: tl.tuple,
    table: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    pair_count: tl.tensor,
    choices: tl.tensor,
    block_m: tl.tensor,
    BINS: tl.constexpr,
    PAIR_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    expert, expert_count, bins = tl.program_id(0), tl.num_programs(0), tl.arange(0, BINS)
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(0, pair_count, PAIR_TILE):
        pairs = start + tl.arange(0, PAIR_TILE)
        experts = load_experts(ids, pairs // choices, pairs % choices, pairs < pair_count, expert_count)
        counts += tl.histogram(tl.maximum(experts, 0), BINS, mask=experts >= 0)

    first_row, count = tl.sum(tl.where(bins < expert, counts, 0)), tl.sum(tl.where(bins == expert, counts, 0))
    first_tile, tile_count = tl.sum(tl.where(bins < expert, tl.cdiv(counts, block_m), 0)), tl.cdiv(count, block_m)
    tl.store(table, first_tile + tile_count, mask=expert == expert_count - 1)
    for start in range(0, tile_count, PAIR_TILE):
        tiles = start + tl.arange(0, PAIR_TILE)
        entries = table + 1 + 3 * (first_tile + tiles)
        tl.store(entries, expert, mask=tiles < tile_count)
        tl.store(entries + 1, first_row + tiles * block_m, mask=tiles < tile_count)
        tl.store(entries + 2, first_row + count, mask=tiles < tile_count)

    for start in range(0, tl.where(count > 0, pair_count, 0), PAIR_TILE):
        pairs = start + tl.arange(0, PAIR_TILE)
        own = load_experts(ids, pairs // choices, pairs % choices, pairs < pair_count, expert_count) == expert
        places = first_row + tl.cumsum(own.to(tl.int32)) - 1
        tl.store(tokens + places, pairs // choices, mask=own)
        tl.store(rows + pairs, places, mask=own)
        first_row += tl.sum(own.to(tl.int32))


def route(ids: Tensor, expert_count: int, block_m: int) -> Routes:
    """Routes for `ids [tokens, choices]`."""
    pairs = ids.numel()
    most_tiles = min(pairs, pairs // block_m + expert_count)
    routes = Routes(*(ids.new_empty((size,), dtype=torch.int32) for size in (1 + 3 * most_tiles, pairs, pairs)))
    launch(
        _route_kernel,
        (expert_count,),
        *(strided(ids), *routes, pairs, ids.shape[1], block_m),
        BINS=tile_for(expert_count, 64, 2**30),
        PAIR_TILE=128 if pairs <= 128 else 1024,
    )
    return routes
