"""Tilings for the Hopper GEMMs, chosen by an estimate of their time."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from nibtile.fp4.experts import has_few_pairs, likely_rows, used_experts
from nibtile.runtime.device import Gpu
from nibtile.runtime.integers import ceil_div, round_up

GROUPS = 2  # warpgroups that multiply
BLOCK_MS = (2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 256)
# Each of the experts' tiles, by the most rows that it is chosen for. They are few, since the taller ones are slow to
# compile and narrow themselves at run time. Those have a second part, as an expert's rows scatter around their mean.
EXPERT_BLOCK_MS = {8: 8, 16: 16, 64: 64, 160: 200, 288: math.inf}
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
    def routed_widths(self) -> tuple[int, ...]:
        """A tile of an expert's rows takes the least of these that holds it. Below 32 rows little is saved."""
        narrower = (self.parts[0] // each for each in (4, 2, 1)) if self.slices == 1 else ()
        return (*(each for each in narrower if 32 <= each < self.width), self.width)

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


class OneWaveTiling(NamedTuple):
    rows: int
    cluster: int  # CTAs that share them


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
    288: (1, 5, 216, 168),
}
# A unit of E4M3 is half as many bytes. At 128 a CTA leaves room for the kernel that quantises, and starts beside it.
FP8 = {
    **PACKED,
    96: (2, 8, 208, 168),
    128: (4, 3, 168, 128),
    160: (2, 7, 208, 168),
    192: (2, 6, 224, 168),
    256: (2, 5, 232, 168),
    288: (2, 4, 216, 168),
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
    288: (0.8, 1.9),
}
# From timings at the widths 8, 64, 128, 192 and 256.
_FP8_STEPS = {8: 0.9, 16: 0.9, 32: 0.95, 64: 1.05, 96: 0.6, 128: 1.14, 160: 0.74, 192: 0.8, 256: 0.89, 288: 1.0}
_WEIGHTS_A_MICROSECOND = 5.4e6
# The same for an expert layer, by GEMVs and by the grouped GEMM, and what the latter takes to start.
_GEMV_WEIGHTS, _GROUPED_WEIGHTS, _GROUPED_MICROS = 7.2e6, 4.9e6, 10.5


def tilings(block_m: int, sizes: dict[int, tuple[int, int, int, int]]) -> Iterator[Tiling]:
    for slices in (1, 2, 4):
        if block_m * slices in sizes and (slices == 1 or block_m * slices <= 64):
            yield Tiling(block_m, slices, *sizes[block_m * slices])


def _micros(gpu: Gpu, schedule: Schedule, tiles: int, steps: int, weights: int, fp8: bool) -> float:
    """Without what all plans take alike."""
    (step, partial), (rounds, remaining) = _COSTS[schedule.tiling.width], divmod(tiles, gpu.num_sms)
    step = _FP8_STEPS[schedule.tiling.width] if fp8 else step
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
    gpu: Gpu, tiling: Tiling, matrices: int, m_tiles: int, n: int, k: int, fp8: bool
) -> Iterator[tuple[float, Schedule]]:
    tiles, steps = m_tiles * ceil_div(n, tiling.block_n), ceil_div(k, tiling.block_k)
    for splits in _SPLITS:
        if splits <= steps:
            schedule = Schedule(tiling, min(tiles * splits, gpu.num_sms), splits)
            yield _micros(gpu, schedule, tiles, steps, matrices * n * k, fp8), schedule


@functools.lru_cache(maxsize=4096)
def gemm_schedule(
    gpu: Gpu, matrices: int, m: int, n: int, k: int, terms: int, packed: bool, fp8: bool = False
) -> Schedule:
    m *= terms
    sizes = UNPACKED if not packed else FP8 if fp8 else BRIEF if m <= 16 and matrices * n * k <= 2**25 else PACKED
    return min(
        schedule
        for block_m in BLOCK_MS
        if 3 * block_m >= min(m, 96)
        for tiling in tilings(block_m, sizes)
        for schedule in _schedules(gpu, tiling, matrices, matrices * ceil_div(m, block_m), n, k, fp8)
    )[1]


@functools.lru_cache(maxsize=4096)
def dgrad_schedule(gpu: Gpu, m: int, n: int, k: int) -> Schedule:
    """A transposed weight has no slices."""
    options = (next(tilings(each, PACKED)) for each in BLOCK_MS if each >= 8 and 3 * each >= min(m, 96))
    return min(min(_schedules(gpu, each, 1, ceil_div(m, each.block_m), n, k, False)) for each in options)[1]


def expert_block_m(tokens: int, choices: int, experts: int, terms: int, backward: bool = False) -> int:
    """Counted in terms. A backward has three GEMMs to compile and seldom few rows, so it takes only tall tiles."""
    rows = max(terms * likely_rows(tokens, choices, experts), 128 if backward else 8 * terms)
    return next(block_m for block_m, most in EXPERT_BLOCK_MS.items() if rows <= most)


def routed_tile(block_m: int, terms: int) -> tuple[int, int]:
    """`route`'s rows and slack."""
    first = 1 << block_m.bit_length() - 1
    return first // terms, (block_m - first) // terms


def sorts_first(tiling: Tiling, n: int) -> bool:
    """Whether to copy the tokens to their experts' rows, so that TMA can load them.

    Gathering in the producer slows a tall tile by about a sixth, for every feature. The copy is paid once.
    """
    return tiling.width >= 128 and n >= 2048


def suits_gemvs(tokens: int, choices: int, experts: int, hidden: int, up_features: int, width: int) -> bool:
    """GEMVs dequantise an expert once for each of its tokens. A grouped GEMM's tile costs as much as a K of 384."""
    by_pair = tokens * choices * hidden * (up_features + width) / _GEMV_WEIGHTS
    by_expert = used_experts(tokens, choices, experts) * hidden * (up_features + max(width, 384)) / _GROUPED_WEIGHTS
    return has_few_pairs(tokens, choices, experts) and by_pair <= by_expert + _GROUPED_MICROS


@functools.lru_cache(maxsize=4096)
def expert_schedule(
    gpu: Gpu, block_m: int, tokens: int, choices: int, experts: int, n: int, k: int, terms: int, fp8: bool
) -> Schedule:
    """For one of a layer's GEMMs. It supposes even routing, and serves any."""
    used = round(used_experts(tokens, choices, experts))
    m_tiles = max(used, round(tokens * choices * terms / block_m))
    options = (_schedules(gpu, each, used, m_tiles, n, k, fp8) for each in tilings(block_m, FP8 if fp8 else PACKED))
    return min(map(min, options))[1]._replace(ctas=gpu.num_sms)


def small_tiling(gpu: Gpu, m: int, n: int, k: int) -> SmallTiling | None:
    """For a GEMM of two MXFP4 operands, or None if it is faster behind `dense_rows`."""
    if m > 8 and m * n * k > 2**28:
        return None
    fills = m > 8 and ceil_div(m, 16) * ceil_div(n, 32) >= 0.9 * gpu.num_sms
    return SmallTiling(*((16, 32) if fills else (8, 16)), warps=4 if k <= 512 else 8)


def one_wave_tiling(gpu: Gpu, matrices: int, m: int, n: int, k: int) -> OneWaveTiling | None:
    """Or None where `gemm` is faster, which can split a long K.

    A cluster lies in one GPC. Their SMs come in pairs, so clusters of four may leave two idle in each of eight.
    """
    for rows in 64, 128:
        for cluster, sms in (4, gpu.num_sms - 16), (2, gpu.num_sms):
            if k <= 2048 and matrices * ceil_div(m, rows) * round_up(ceil_div(n, 64), cluster) <= sms:
                return OneWaveTiling(rows, cluster)
    return None


def suits_rows(m: int, layout: str) -> bool:
    """Whether a weight that is not packed runs faster here, behind `dense_rows`, than on the triton tier."""
    return m > 32 or layout != "plain"
