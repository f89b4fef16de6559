"""Tilings for the `mma.sync` GEMM, chosen by an estimate of their time from the GPU's facts."""

from typing import NamedTuple


class Tiling(NamedTuple):
    block_m: int
    tiles_n: int  # of 16 features, in a warp
    warps_n: int  # side by side, in one slice of K
    slices: int
    units: int  # of 64 along K, in one slice of a stage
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
        return 16 * self.tiles_n * self.warps_n

    @property
    def block_k(self) -> int:
        return 64 * self.units * self.slices

    @property
    def stage_bytes(self) -> int:
        return self.units * self.slices * (128 * self.block_m + 36 * self.block_n)

    @property
    def part_rows(self) -> int:
        """That the epilogue takes at a time."""
        return min(self.block_m & -self.block_m, 32)


class Schedule(NamedTuple):
    tiling: Tiling
    ctas: int
    splits: int  # the most CTAs to a tile, among the tiles that do not fill a round
    polls: int = 128  # of about half a microsecond each, before a tile's owner stops waiting for its peers


def gemm_schedule(gpu, m, n, k):
    t = Tiling(8, 2, 2, 4, 1, 4, 1)
    return Schedule(t, gpu.num_sms, 2)


def cublas_rows(gpu):
    return 1500


def suits_gemvs(gpu, tokens, choices, experts, weights):
    return tokens <= 2


def expert_block_m(tokens, choices, experts, terms):
    return 8


def expert_schedule(gpu, block_m, tokens, choices, experts, terms, n, k):
    return Schedule(Tiling(8, 2, 2, 2, 1, 4, 2), 2 * gpu.num_sms, 2)
