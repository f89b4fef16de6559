"""Tilings for the Hopper GEMMs, chosen by an estimate of their time."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from nibtile.fp4.experts import expert_rows
from nibtile.runtime.device import Gpu
from nibtile.runtime.integers import ceil_div

GROUPS = 2  # warpgroups that multiply
MAX_K = 2**22  # keeps the schedule's GEMMs within 32 bits
BLOCK_MS = (2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 256)
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 12, 16)


class Tiling(NamedTuple):
    block_m: int
    slices: int
    units: int  # of 64 along K, in one slice of a stage
    stages: int
    registers: int  # of a consumer's thread
    mean_registers: int  # of all three warpgroups

    @property
    def width(self) -> int:
        return self.block_m * self.slices

    @property
    def parts(self) -> tuple[int, ...]:
        """wgmma's N for each instruction that a dequantised weight goes to. Gluon's sizes are powers of two."""
        return tuple(1 << bit for bit in reversed(range(self.width.bit_length())) if self.width >> bit & 1)

    @property
    def block_n(self) -> int:
        return 64 * GROUPS // self.slices

    @property
    def block_k(self) -> int:
        return 64 * self.units * self.slices


class Schedule(NamedTuple):
    tiling: Tiling
    ctas: int
    splits: int  # the most CTAs to a tile, among the tiles that do not fill a round
    polls: int = 128  # of about half a microsecond each, before a tile's owner stops waiting for its peers


class SmallTiling(NamedTuple):
    block_m: int
    block_n: int
    warps: int


# By width: units, stages and the two counts of registers. CTAs of over half an SM's registers cannot double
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
# A GEMM that takes little longer than its start-up does better with half, so that the next can start beside it.
BRIEF = {**PACKED, 8: (4, 4, 88, 80), 16: (4, 4, 88, 80), 32: (4, 3, 88, 80)}

# The estimate is fitted to thousands of timings on an H100, where its choice is on average within 2% of the best one.
# Microseconds, by width: one step, and passing on one CTA's partial accumulators.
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


def tilings(block_m: int, sizes: dict[int, tuple[int, int, int, int]]) -> Iterator[Tiling]:
    for slices in (1, 2, 4):
        if block_m * slices in sizes and (slices == 1 or block_m * slices <= 64):
            yield Tiling(block_m, slices, *sizes[block_m * slices])


def _micros(gpu: Gpu, schedule: Schedule, tiles: int, steps: int, weights: int) -> float:
    """Without what all plans take alike."""
    (step, partial), (rounds, remaining) = _COSTS[schedule.tiling.width], divmod(tiles, gpu.num_sms)
    own_steps, epilogues = float(rounds * steps), 0.5 * partial * ceil_div(tiles, gpu.num_sms)
    if remaining:
        peers = min(remaining * schedule.splits, gpu.num_sms)
        straddles = peers % remaining > 0  # runs cross from tile to tile, and read the rows out of step
        own_steps += ceil_div(remaining * steps, peers) * (1.05 if straddles else 1.0)
        if peers > remaining:
            epilogues += 0.7 + partial * ceil_div(peers, remaining) + (0.9 + 1.4 * partial) * straddles
    # Dequantising and reading overlap, but not perfectly.
    dequantizing, reading = own_steps * step * (0.95 + 0.05 * schedule.tiling.slices), weights / _WEIGHTS_A_MICROSECOND
    next_starts_early = schedule.tiling.mean_registers <= 80 or 2 * schedule.ctas <= gpu.num_sms
    return (dequantizing**4 + reading**4) ** 0.25 + epilogues - 0.6 * next_starts_early


def _schedules(
    gpu: Gpu, tiling: Tiling, matrices: int, m_tiles: int, n: int, k: int
) -> Iterator[tuple[float, Schedule]]:
    tiles, steps = m_tiles * ceil_div(n, tiling.block_n), ceil_div(k, tiling.block_k)
    for splits in _SPLITS:
        if splits <= steps:
            schedule = Schedule(tiling, min(tiles * splits, gpu.num_sms), splits)
            yield _micros(gpu, schedule, tiles, steps, matrices * n * k), schedule


@functools.lru_cache(maxsize=4096)
def gemm_schedule(gpu: Gpu, matrices: int, m: int, n: int, k: int, terms: int, packed: bool) -> Schedule:
    m *= terms
    sizes = UNPACKED if not packed else BRIEF if m <= 16 and matrices * n * k <= 2**25 else PACKED
    return min(
        schedule
        for block_m in BLOCK_MS
        if 3 * block_m >= min(m, 96)
        for tiling in tilings(block_m, sizes)
        for schedule in _schedules(gpu, tiling, matrices, matrices * ceil_div(m, block_m), n, k)
    )[1]


@functools.lru_cache(maxsize=4096)
def expert_schedules(
    gpu: Gpu,
    tokens: int,
    choices: int,
    experts: int,
    hidden: int,
    width: int,
    up_terms: int,
    down_terms: int,
    parts: int = 2,
) -> tuple[int, Schedule, Schedule]:
    """The rows of a routed tile, and plans for the two GEMMs. They suppose even routing, and serve any."""
    block_m = expert_rows(tokens, choices, experts, 128)
    used = experts * (1 - max(1 - choices / experts, 0) ** tokens)
    m_tiles = max(round(used), round(tokens * choices / block_m + used / 2))

    def schedule(terms: int, n: int, k: int) -> Schedule:
        options = (_schedules(gpu, each, round(used), m_tiles, n, k) for each in tilings(block_m * terms, PACKED))
        return min(map(min, options))[1]._replace(ctas=gpu.num_sms)

    return block_m, schedule(up_terms, parts * width, hidden), schedule(down_terms, hidden, width)


def small_tiling(gpu: Gpu, m: int, n: int, k: int) -> SmallTiling | None:
    """For a GEMM of two MXFP4 operands, or None if it is faster behind `dense_rows`."""
    if m > 8 and m * n * k > 2**28:
        return None
    fills = m > 8 and ceil_div(m, 16) * ceil_div(n, 32) >= 0.9 * gpu.num_sms
    return SmallTiling(*((16, 32) if fills else (8, 16)), warps=4 if k <= 512 else 8)


def suits_rows(m: int, layout: str) -> bool:
    """Whether a weight that is not packed runs faster here, behind `dense_rows`, than on the triton tier."""
    return m > 32 or layout != "plain"
