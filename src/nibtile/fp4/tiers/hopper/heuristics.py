"""Tilings for the Hopper products, chosen by an estimate of their time."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from nibtile.fp4.experts import expert_rows
from nibtile.runtime.device import Gpu
from nibtile.runtime.integers import ceil_div

GROUPS = 2  # warpgroups that multiply
MAX_DEPTH = 2**22  # keeps the schedule's products within 32 bits
ROW_TILES = (2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 256)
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
        return self.row_tile * self.slices

    @property
    def parts(self) -> tuple[int, ...]:
        """wgmma's N for each instruction that a decoded weight goes to. Gluon's sizes are powers of two."""
        return tuple(1 << bit for bit in reversed(range(self.width.bit_length())) if self.width >> bit & 1)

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
    looks: int = 128  # of about half a microsecond each, before a tile's owner stops waiting for its sharers


class SmallTiling(NamedTuple):
    row_tile: int
    feature_tile: int
    warps: int


# By width: units, stages and the two counts of registers. Programs of over half a processor's registers cannot double
# up on one, which would halve their speed; what they leave lets a small kernel start beside them.
PACKED = {
    8: (4, 4, 112, 104),
    16: (4, 4, 112, 104),
    32: (4, 4, 112, 104),
    64: (4, 4, 144, 136),
    96: (2, 5, 208, 168),
    128: (2, 5, 208, 168),
    160: (2, 4, 208, 168),
    192: (2, 3, 232, 168),
    256: (1, 5, 232, 168),
}
UNPACKED = {**dict.fromkeys((8, 16, 32, 64), (4, 4, 144, 144)), 128: PACKED[128]}
# A product that takes little longer than its start-up does better with half, so that the next can start beside it.
BRIEF = {**PACKED, 8: (4, 4, 88, 80), 16: (4, 4, 88, 80), 32: (4, 3, 88, 80)}

# The estimate is fitted to thousands of timings on an H100, where its choice is on average within 2% of the best one.
# Microseconds, by width: one step, and passing on one program's partial sums.
_COSTS = {
    8: (0.66, 0.08),
    16: (0.67, 0.11),
    32: (0.77, 0.18),
    64: (1.04, 0.36),
    96: (0.72, 0.6),
    128: (0.76, 0.63),
    160: (0.9, 1.15),
    192: (1.08, 1.2),
    256: (0.69, 1.66),
}
_WEIGHTS_A_MICROSECOND = 5.4e6


def tilings(row_tile: int, sizes: dict[int, tuple[int, int, int, int]]) -> Iterator[Tiling]:
    for slices in (1, 2, 4):
        if row_tile * slices in sizes and (slices == 1 or row_tile * slices <= 64):
            yield Tiling(row_tile, slices, *sizes[row_tile * slices])


def _micros(gpu: Gpu, plan: Plan, tiles: int, steps: int, weights: int) -> float:
    """Without what all plans take alike."""
    (step, partial), (rounds, remaining) = _COSTS[plan.tiling.width], divmod(tiles, gpu.processors)
    own_steps, endings = float(rounds * steps), 0.5 * partial * ceil_div(tiles, gpu.processors)
    if remaining:
        sharers = min(remaining * plan.splits, gpu.processors)
        straddles = sharers % remaining > 0  # shares cross from tile to tile, and read the rows out of step
        own_steps += ceil_div(remaining * steps, sharers) * (1.05 if straddles else 1.0)
        if sharers > remaining:
            endings += 0.7 + partial * ceil_div(sharers, remaining) + (0.9 + 1.4 * partial) * straddles
    # Decoding and reading overlap, but not perfectly.
    decoding, reading = own_steps * step * (0.95 + 0.05 * plan.tiling.slices), weights / _WEIGHTS_A_MICROSECOND
    next_starts_early = plan.tiling.mean_registers <= 80 or 2 * plan.programs <= gpu.processors
    return (decoding**4 + reading**4) ** 0.25 + endings - 0.6 * next_starts_early


def _plans(
    gpu: Gpu, tiling: Tiling, matrices: int, row_tiles: int, features: int, depth: int
) -> Iterator[tuple[float, Plan]]:
    tiles, steps = row_tiles * ceil_div(features, tiling.feature_tile), ceil_div(depth, tiling.depth_tile)
    for splits in _SPLITS:
        if splits <= steps:
            plan = Plan(tiling, min(tiles * splits, gpu.processors), splits)
            yield _micros(gpu, plan, tiles, steps, matrices * features * depth), plan


@functools.lru_cache(maxsize=4096)
def product_plan(gpu: Gpu, matrices: int, rows: int, features: int, depth: int, terms: int, packed: bool) -> Plan:
    rows *= terms
    sizes = UNPACKED if not packed else BRIEF if rows <= 16 and matrices * features * depth <= 2**25 else PACKED
    return min(
        plan
        for row_tile in ROW_TILES
        if 3 * row_tile >= min(rows, 96)
        for tiling in tilings(row_tile, sizes)
        for plan in _plans(gpu, tiling, matrices, matrices * ceil_div(rows, row_tile), features, depth)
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
        options = (
            _plans(gpu, each, round(used), row_tiles, features, depth) for each in tilings(row_tile * terms, PACKED)
        )
        return min(map(min, options))[1]._replace(programs=gpu.processors)

    return row_tile, plan(up_terms, 2 * width, hidden), plan(down_terms, hidden, width)


def small_tiling(gpu: Gpu, rows: int, features: int, depth: int) -> SmallTiling | None:
    """For a product of two MXFP4 operands, or None if it is faster behind `dense_rows`."""
    if rows > 8 and rows * features * depth > 2**28:
        return None
    fills = rows > 8 and ceil_div(rows, 16) * ceil_div(features, 32) >= 0.9 * gpu.processors
    return SmallTiling(*((16, 32) if fills else (8, 16)), warps=4 if depth <= 512 else 8)


def suits_rows(rows: int, layout: str) -> bool:
    """Whether a weight that is not packed runs faster here, behind `dense_rows`, than on the triton tier."""
    return rows > 32 or layout != "plain"
