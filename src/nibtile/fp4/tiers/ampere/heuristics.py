"""Tilings for the `mma.sync` GEMM, chosen by an estimate of their time from the GPU's facts.

Costs are in an SM's clocks. Those that no fact gives are fitted to timings of this code on an H100, where the estimate
errs by 4% on average. docs/design/ampere.md says why they should carry over.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from nibtile.fp4.experts import has_few_pairs, likely_rows, used_experts
from nibtile.runtime.device import Gpu
from nibtile.runtime.integers import ceil_div


class Tiling(NamedTuple):
    """A warp has all rows by 32 features, and a step of it is 64 of K."""

    block_m: int
    warps_n: int  # side by side, in one slice of K
    slices: int
    stages: int
    resident: int  # CTAs on an SM

    @property
    def warps(self) -> int:
        return self.warps_n * self.slices

    @property
    def registers(self) -> int:
        return min(255, 2048 // (self.warps * self.resident) // 8 * 8)

    @property
    def block_n(self) -> int:
        return 32 * self.warps_n

    @property
    def block_k(self) -> int:
        return 64 * self.slices

    @property
    def stage_bytes(self) -> int:
        return self.slices * (128 * self.block_m + 36 * self.block_n)

    @property
    def part_rows(self) -> int:
        """That the epilogue takes at a time."""
        return min(self.block_m, 32)


class Schedule(NamedTuple):
    tiling: Tiling
    ctas: int
    splits: int  # the most CTAs to a tile, among the tiles that do not fill a round
    polls: int = 128  # of about half a microsecond each, before a tile's owner stops waiting for its peers


# Each puts eight warps on an SM, in at most 99 KiB. More shared memory gained nothing.
TILINGS = [
    *(Tiling(8, 1, 4, 5, 2), Tiling(8, 2, 2, 6, 2)),
    *(Tiling(16, 1, 8, 3, 1), Tiling(16, 2, 4, 5, 1), Tiling(16, 4, 2, 6, 1)),
    *(Tiling(32, 2, 4, 3, 1), Tiling(32, 4, 2, 5, 1)),
    *(Tiling(64, 2, 4, 2, 1), Tiling(64, 4, 2, 3, 1)),
    Tiling(96, 8, 1, 4, 1),
    *(Tiling(128, 4, 2, 2, 1), Tiling(128, 8, 1, 3, 1)),
]
# With few rows, experts have many short tiles, so other CTAs cover the wait for each one's first copies.
EXPERT_TILINGS = [
    Tiling(8, 4, 1, 4, 3),
    Tiling(16, 4, 1, 4, 3),
    Tiling(32, 4, 1, 5, 2),
    Tiling(64, 4, 1, 3, 2),
    *TILINGS[-3::2],
]
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
_USED_BANDWIDTH, _L2_BYTES_A_CLOCK, _MEMORY_LATENCY = 0.91, 53, 1040
_DEQUANTIZING = 192  # a warp's step, beside its `mma.sync`s
_SEGMENT, _FIXUP = 2000, 2900  # and for each value, 0.08 and 0.064
_CUBLAS_SHARE = 0.92  # of the tensor cores' peak. It is supposed, since cuBLAS takes wgmma on an H100.
_GEMV_WEIGHTS_A_CLOCK, _GROUPED_START = 27, 20_000


def _warp_step(gpu: Gpu, block_m: int) -> float:
    """An SM takes four at a time."""
    return 1.01 * block_m * 4 * 32 * 64 / gpu.mma_sync_rate + _DEQUANTIZING


def _reading(gpu: Gpu, size: float) -> float:
    return size / (_USED_BANDWIDTH * gpu.bytes_a_clock * gpu.num_sms)


def _clocks(gpu: Gpu, schedule: Schedule, tiles: int, steps: int, rows: int, weights: int) -> float:
    """Of the busiest SM, without what all schedules take alike. A tile has so many `rows`."""
    (tiling, ctas, splits, _), (rounds, remaining) = schedule, divmod(tiles, schedule.ctas)
    peers, resident = min(remaining * splits, ctas), ceil_div(ctas, gpu.num_sms)
    own_steps = rounds * steps + (remaining and ceil_div(remaining * steps, peers))
    segments, values = rounds + (remaining and 1 + (peers % remaining > 0)), resident * tiling.block_m * tiling.block_n
    limits = (
        own_steps * resident * tiling.warps / 4 * _warp_step(gpu, tiling.block_m),
        _reading(gpu, weights * 9 / 16),
        own_steps * resident * tiling.slices * (128 * rows + 36 * tiling.block_n) / _L2_BYTES_A_CLOCK,
        own_steps * _MEMORY_LATENCY / (tiling.stages - 1),
    )
    fixup = _FIXUP + 0.064 * values * ceil_div(peers, remaining) if peers > remaining else 0
    return sum(each**4 for each in limits) ** 0.25 + segments * (_SEGMENT + 0.08 * values * tiling.slices) + fixup


def _schedules(
    gpu: Gpu, tiling: Tiling, m_tiles: int, rows: int, n: int, k: int, matrices: int
) -> Iterator[tuple[float, Schedule]]:
    tiles, steps = m_tiles * ceil_div(n, tiling.block_n), ceil_div(k, tiling.block_k)
    for splits in _SPLITS:
        if splits <= steps:
            schedule = Schedule(tiling, min(tiles * splits, tiling.resident * gpu.num_sms), splits)
            yield _clocks(gpu, schedule, tiles, steps, rows, matrices * n * k), schedule


@functools.lru_cache(maxsize=4096)
def gemm_schedule(gpu: Gpu, m: int, n: int, k: int) -> Schedule:
    """M counts each term of a row."""
    tilings = (each for each in TILINGS if each.block_m >= min(m / 2, 32))
    return min(
        min(_schedules(gpu, each, ceil_div(m, each.block_m), min(m, each.block_m), n, k, 1)) for each in tilings
    )[1]


def expert_tiling(tokens: int, choices: int, experts: int, terms: int, backward: bool = False) -> Tiling:
    """The cheapest for an expert with the mean rows and one with nearly the most. A tile costs 32 rows more.

    A backward has one more GEMM to compile and seldom few rows, so it takes only tall tiles.
    """
    tilings = (each for each in EXPERT_TILINGS if each.block_m >= 64 or not backward)
    sizes = terms * tokens * choices / experts + 1, terms * likely_rows(tokens, choices, experts)
    return min(tilings, key=lambda each: sum(math.ceil(rows / each.block_m) for rows in sizes) * (each.block_m + 32))


@functools.lru_cache(maxsize=4096)
def expert_schedule(
    gpu: Gpu, tokens: int, choices: int, experts: int, terms: int, backward: bool, n: int, k: int
) -> Schedule:
    """For one of a layer's GEMMs. It supposes even routing, and serves any."""
    tiling = expert_tiling(tokens, choices, experts, terms, backward)
    used = round(used_experts(tokens, choices, experts))
    m_tiles = max(used, round(tokens * choices * terms / tiling.block_m))
    return min(_schedules(gpu, tiling, m_tiles, tiling.block_m, n, k, used))[1]._replace(
        ctas=tiling.resident * gpu.num_sms
    )


def suits_gemvs(gpu: Gpu, tokens: int, choices: int, experts: int, weights: int) -> bool:
    """GEMVs dequantise an expert's `weights` once for each of its tokens, but need no sorting."""
    used = used_experts(tokens, choices, experts) * weights
    by_pair = tokens * choices * weights / (_GEMV_WEIGHTS_A_CLOCK * gpu.num_sms)
    by_expert = max(used * _warp_step(gpu, 8) / (4 * 32 * 64 * gpu.num_sms), _reading(gpu, used * 9 / 16))
    return has_few_pairs(tokens, choices, experts) and by_pair <= by_expert + _GROUPED_START


def unpacking_rows(gpu: Gpu) -> float:
    """From so many rows on, FP4 units save more than it takes to copy a packed weight for them."""
    return _reading(gpu, 2 * 9 / 16 * gpu.num_sms) * gpu.mma_sync_rate


def cublas_rows(gpu: Gpu) -> float:
    """From so many rows on, what cuBLAS saves on each pays for writing a weight out in bf16."""
    saved = _warp_step(gpu, 128) / (128 * 4 * 32 * 64) - 1 / (_CUBLAS_SHARE * gpu.mma_sync_rate)
    return _reading(gpu, (2 + 9 / 16) * gpu.num_sms) / saved
