"""Launch configurations for the FP4 kernels."""

import functools
from dataclasses import dataclass, replace

from nibtile.fp4.experts import expert_rows
from nibtile.runtime.device import Gpu
from nibtile.runtime.integers import ceil_div, tile_for

MAX_SPLITS = 16


@dataclass(frozen=True)
class GemmConfig:
    block_m: int  # of M
    block_n: int  # of N
    block_k: int  # of K
    transposed: bool  # the weight is the dot's first operand
    warps: int
    stages: int
    splits: int
    dies: int = 1


def elementwise_tiles(k: int) -> tuple[int, int]:
    """Rows and columns of a tile, for kernels that pass over a matrix once."""
    return (4, 1024) if k % 1024 == 0 else (16, 256) if k > 64 else (32, 64)


def fuses_quantizing(m: int, weights: int, format: str) -> bool:
    """Whether to quantise the A operand inside the GEMM.

    That saves a launch, about a microsecond, but every tile of features repeats the work.
    """
    if m <= 4:
        return weights <= 2**25
    return m <= 8 and format == "mxfp4" and weights <= 2**23


def fuses_dequantizing(m: int, weights: int) -> bool:
    """The same choice for an A operand that is FP4 already."""
    return m <= 32 and weights <= 2**25


@functools.lru_cache(maxsize=4096)
def gemm_config(gpu: Gpu, batch: int, m: int, n: int, k: int, terms: int) -> GemmConfig:
    """Tiles by M, then as many splits of K as fill the SMs. `terms` is the number of dots a step."""
    if m <= 32 and not gpu.is_amd:
        # Two warps get the register-only dot even on Hopper, so dequantised weights never pass through shared memory.
        if m <= 16 or n * k <= 2**22:
            tiles = tile_for(m, 1, 16), 32, 256 if terms == 1 and not gpu.has_only_mma_sync else 128
        else:
            tiles = 32, 64, 128
        transposed, warps, resident = True, 2, 4.5
    else:
        if m <= 32:
            tiles = tile_for(m, 16, 32), 64, 128
        elif terms > 1:
            tiles = 64, 128, 64
        else:
            tiles = (64, 128, 128) if m <= 64 else (128, 128, 64)
        transposed, warps, resident = False, 4, 2.0
    if gpu.has_only_mma_sync and tiles[0] * terms > 32:  # its operands take registers too
        warps, resident = 2 * warps, resident / 2
        tiles = (16, 64, 64) if terms > 2 else (tiles[0], 64 if tiles[0] > 64 else tiles[1], 64)

    splits = _splits(int(resident * gpu.num_sms), batch, m, n, k, tiles)
    return GemmConfig(*tiles, transposed, warps, 2 if gpu.is_amd else 3, splits)


def _splits(room: int, batch: int, m: int, n: int, k: int, tiles: tuple[int, int, int]) -> int:
    """`room` is the number of programs that run at once."""
    if k <= 512:  # the launch that adds the splits up would cost more than they save
        return 1
    programs, steps = batch * ceil_div(m, tiles[0]) * ceil_div(n, tiles[1]), ceil_div(k, tiles[2])
    most = max(1, min(room // programs, ceil_div(k, 256), MAX_SPLITS))
    return ceil_div(steps, ceil_div(steps, most))  # the fewest that are no longer than `most` would be


def has_fp4_units(gpu: Gpu, format: str) -> bool:
    return gpu.capability in (100, 103, 120, 121) or (gpu.arch == "gfx950" and format == "mxfp4")


@functools.lru_cache(maxsize=4096)
def scaled_config(gpu: Gpu, batch: int, m: int, n: int, k: int) -> GemmConfig:
    """For the block-scaled units. These sizes follow from each GPU's instructions and memory, and were not timed."""
    if gpu.is_amd:  # 16 x 16 x 128 instructions, and eight dies
        tiles = (16, 32, 512) if m <= 32 else (64, 64, 256) if m <= 256 else (128, 128, 256)
        transposed, warps, stages, resident = False, 2 if m <= 32 else 4, 2, 2
    elif gpu.capability < 120:  # tcgen05 takes scales only with 128 rows of its first operand
        tiles = (tile_for(m, 16, 64), 128, 256) if m <= 64 else (128, 128 if m <= 512 else 256, 256)
        transposed, warps, stages, resident = m <= 64, 4 if m <= 64 else 8, 4, 1
    else:  # 16 x 8 x 64 instructions from registers, and 99 KiB of shared memory
        tiles = tile_for(m, 16, 128), 64, 256  # 128 x 128 would spill
        transposed, warps, stages, resident = m <= 64, 4 if m <= 64 else 8, 3, 2
    splits = _splits(resident * gpu.num_sms, batch, m, n, k, tiles)
    return GemmConfig(*tiles, transposed, warps, stages, splits, dies=8 if gpu.is_amd else 1)


def expert_config(gpu: Gpu, tokens: int, choices: int, experts: int, terms: int) -> GemmConfig:
    """For both GEMMs of an expert layer. Its matrices together are as good as one large one."""
    return replace(gemm_config(gpu, 1, expert_rows(tokens, choices, experts, 128), 2**14, 2**14, terms), splits=1)


DEQUANTIZED_VALUES = 2**27  # that a backward holds in bf16, for the length of one GEMM


@dataclass(frozen=True)
class DgradConfig:
    """Of a GEMM that runs back through a weight. Its tiles of the weight are 64 by 128."""

    dequantizes_first: bool
    block_m: int
    warps: int
    stages: int


def dgrad_config(gpu: Gpu, m: int, matrices: int, values: int, is_bf16: bool) -> DgradConfig:
    """The `m` are shared among `matrices`, each of that many `values`."""
    dequantizes_first = is_bf16 and values <= DEQUANTIZED_VALUES and (matrices == 1 or m > 64 * matrices)
    if gpu.has_only_mma_sync:
        return DgradConfig(dequantizes_first, 16 if not is_bf16 else 64 if m <= 64 * matrices else 128, 8, 2)
    if not is_bf16 or m <= 64 * matrices:
        return DgradConfig(dequantizes_first, 64, 4, 2)
    return DgradConfig(dequantizes_first, 128, 4 if dequantizes_first else 8, 3 if gpu.shared_bytes > 160_000 else 2)
