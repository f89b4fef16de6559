"""Tilings for the Hopper product, chosen by an estimate of their time."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from nibtile.fp4.tuning import expert_rows, fuses_quantizing
from nibtile.runtime.device import Gpu
from nibtile.runtime.integers import ceil_div

GROUPS = 2  # warpgroups that multiply
MAX_DEPTH = 2**22  # keeps the schedule's products within 32 bits
ROW_TILES = (2, 4, 8, 16, 32, 64, 128, 256)
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 12, 16)


class Tiling(NamedTuple):
    row_tile: int
    slices: int
    units: int  # of 64 along K, in one slice of a stage
    stages: int
    registers: int  # of a multiplier's thread
    mean_registers: int  # of all three warpgroups

    @property
    def width(self) -> int:
        """wgmma's N."""
        return self.row_tile * self.slices

    @property
    def feature_tile(self) -> int:
        return 64 * GROUPS // self.slices

    @property
    def depth_tile(self) -> int:
        return 64 * self.units * self.slices


class Plan(NamedTuple):
    tiling: Tiling
    programs: int
    splits: int  # the most programs to a tile, among the tiles that do not fill a round


# By width: units, stages and the two counts of registers. Up to 32, a program takes half of a processor's registers and
# shared memory, so that the next kernel can start beside it. Rows that are not packed need more of both.
_PACKED = {
    8: (4, 4, 88, 80),
    16: (4, 4, 88, 80),
    32: (4, 3, 88, 80),
    64: (4, 4, 208, 168),
    128: (2, 5, 208, 168),
    256: (1, 5, 232, 168),
}
_ALONE = {**_PACKED, **dict.fromkeys((8, 16, 32, 64), (4, 4, 208, 168))}
_UNPACKED = {**dict.fromkeys((8, 16, 32, 64), (4, 4, 208, 168)), 128: _PACKED[128]}

# Microseconds on an H100, by width: one step; a tile's start and ending; and one program's partial sums.
_COSTS = {
    8: (0.66, 0.3, 0.1),
    16: (0.70, 0.3, 0.15),
    32: (0.84, 0.4, 0.3),
    64: (1.0, 0.7, 0.6),
    128: (0.71, 1.0, 1.0),
    256: (0.62, 1.6, 2.1),
}


def tilings(row_tile: int, packed: bool) -> Iterator[Tiling]:
    for slices in (1, 2, 4):
        sizes = (_PACKED if packed else _UNPACKED).get(row_tile * slices)
        if sizes is not None and (slices == 1 or row_tile * slices <= 64):
            yield Tiling(row_tile, slices, *sizes)


def _micros(gpu: Gpu, tiling: Tiling, tiles: int, steps: int, splits: int) -> float:
    step, ending, partial = _COSTS[tiling.width]
    rounds, remaining = divmod(tiles, gpu.processors)
    micros = rounds * (steps * step + ending)
    if remaining:
        sharers = min(remaining * splits, gpu.processors)
        micros += ceil_div(remaining * steps, sharers) * step + ending
        if sharers > remaining:
            micros += 1.2 + partial * (ceil_div(sharers, remaining) + (sharers % remaining > 0))
    return micros


def _plans(gpu: Gpu, tiling: Tiling, row_tiles: int, features: int, depth: int) -> Iterator[tuple[float, Plan]]:
    tiles, steps = row_tiles * ceil_div(features, tiling.feature_tile), ceil_div(depth, tiling.depth_tile)
    for splits in _SPLITS:
        if splits <= steps:
            yield _micros(gpu, tiling, tiles, steps, splits), Plan(tiling, min(tiles * splits, gpu.processors), splits)


@functools.lru_cache(maxsize=4096)
def product_plan(gpu: Gpu, matrices: int, rows: int, features: int, depth: int, terms: int, packed: bool) -> Plan:
    rows *= terms
    return min(
        plan
        for row_tile in ROW_TILES
        if row_tile >= min(rows, 64)
        for tiling in tilings(row_tile, packed)
        for plan in _plans(gpu, tiling, matrices * ceil_div(rows, row_tile), features, depth)
    )[1]


@functools.lru_cache(maxsize=4096)
def expert_plans(
    gpu: Gpu, tokens: int, choices: int, experts: int, hidden: int, width: int, up_terms: int, down_terms: int
) -> tuple[int, Plan, Plan]:
    """The rows of a routed tile, and plans for the two products. They suppose even routing, and serve any."""
    row_tile = expert_rows(tokens, choices, experts, 128)
    used = experts * (1 - max(1 - choices / experts, 0) ** tokens)
    row_tiles = max(round(used), round(tokens * choices / row_tile + used / 2))

    def plan(terms: int, features: int, depth: int) -> Plan:
        options = (_plans(gpu, tiling, row_tiles, features, depth) for tiling in tilings(row_tile * terms, True))
        return min(map(min, options))[1]._replace(programs=gpu.processors)

    return row_tile, plan(up_terms, 2 * width, hidden), plan(down_terms, hidden, width)


def suits_rows(rows: int, weights: int, layout: str, activations: str | None) -> bool:
    """Whether a weight that is not packed runs faster here, behind `dense_rows`, than on the triton tier."""
    if activations is not None and fuses_quantizing(rows, weights, activations) and weights <= 2**22:
        return False
    return rows > 32 or layout != "plain"
