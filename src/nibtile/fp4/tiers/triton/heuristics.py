"""Launch configurations for the FP4 kernels."""

import functools
from dataclasses import dataclass, replace

from nibtile.fp4.experts import expert_rows
from nibtile.runtime.device import Gpu
from nibtile.runtime.integers import ceil_div, tile_for

MAX_SPLITS = 16


@dataclass(frozen=True)
class ProductConfig:
    row_tile: int  # of M
    feature_tile: int  # of N
    depth_tile: int  # of K
    transposed: bool  # the weight is the dot's first operand
    warps: int
    stages: int
    splits: int
    dies: int = 1


def elementwise_tiles(depth: int) -> tuple[int, int]:
    """Rows and columns of a tile, for kernels that pass over a matrix once."""
    return (4, 1024) if depth % 1024 == 0 else (16, 256) if depth > 64 else (32, 64)


def fuses_quantizing(rows: int, weights: int, format: str) -> bool:
    """Whether to quantise the left operand inside the product.

    That saves a launch, about a microsecond, but every tile of features repeats the work.
    """
    if rows <= 4:
        return weights <= 2**25
    return rows <= 8 and format == "mxfp4" and weights <= 2**23


def fuses_decoding(rows: int, weights: int) -> bool:
    """The same choice for a left operand that is FP4 already."""
    return rows <= 32 and weights <= 2**25


@functools.lru_cache(maxsize=4096)
def product_config(gpu: Gpu, batch: int, rows: int, features: int, depth: int, terms: int) -> ProductConfig:
    """Tiles by M, then as many splits of K as fill the processors. `terms` is the number of dots a step."""
    if rows <= 32 and not gpu.is_amd:
        # Two warps get the register-only dot even on Hopper, so decoded weights never pass through shared memory.
        if rows <= 16 or features * depth <= 2**22:
            tiles = tile_for(rows, 1, 16), 32, 256 if terms == 1 else 128
        else:
            tiles = 32, 64, 128
        transposed, warps, resident = True, 2, 4.5
    else:
        if rows <= 32:
            tiles = tile_for(rows, 16, 32), 64, 128
        elif terms > 1:
            tiles = 64, 128, 64
        else:
            tiles = (64, 128, 128) if rows <= 64 else (128, 128, 64)
        transposed, warps, resident = False, 4, 2.0

    splits = _splits(int(resident * gpu.processors), batch, rows, features, depth, tiles)
    return ProductConfig(*tiles, transposed, warps, 2 if gpu.is_amd else 3, splits)


def _splits(room: int, batch: int, rows: int, features: int, depth: int, tiles: tuple[int, int, int]) -> int:
    """`room` is the number of programs that run at once."""
    if depth <= 512:  # the launch that adds the splits up would cost more than they save
        return 1
    programs, steps = batch * ceil_div(rows, tiles[0]) * ceil_div(features, tiles[1]), ceil_div(depth, tiles[2])
    most = max(1, min(room // programs, ceil_div(depth, 256), MAX_SPLITS))
    return ceil_div(steps, ceil_div(steps, most))  # the fewest that are no longer than `most` would be


def has_fp4_units(gpu: Gpu, format: str) -> bool:
    return gpu.capability in (100, 103, 120, 121) or (gpu.arch == "gfx950" and format == "mxfp4")


@functools.lru_cache(maxsize=4096)
def scaled_config(gpu: Gpu, batch: int, rows: int, features: int, depth: int) -> ProductConfig:
    """For the block-scaled units. These sizes follow from each GPU's instructions and memory, and were not timed."""
    if gpu.is_amd:  # 16 x 16 x 128 instructions, and eight dies
        tiles = (16, 32, 512) if rows <= 32 else (64, 64, 256) if rows <= 256 else (128, 128, 256)
        transposed, warps, stages, resident = False, 2 if rows <= 32 else 4, 2, 2
    elif gpu.capability < 120:  # tcgen05 takes scales only with 128 rows of its first operand
        tiles = (tile_for(rows, 16, 64), 128, 256) if rows <= 64 else (128, 128 if rows <= 512 else 256, 256)
        transposed, warps, stages, resident = rows <= 64, 4 if rows <= 64 else 8, 4, 1
    else:  # 16 x 8 x 64 instructions from registers, and 99 KiB of shared memory
        tiles = (tile_for(rows, 16, 64), 64, 256) if rows <= 64 else (128, 128, 128)
        transposed, warps, stages, resident = rows <= 64, 4 if rows <= 64 else 8, 3, 2
    splits = _splits(resident * gpu.processors, batch, rows, features, depth, tiles)
    return ProductConfig(*tiles, transposed, warps, stages, splits, dies=8 if gpu.is_amd else 1)


def expert_config(gpu: Gpu, tokens: int, choices: int, experts: int, terms: int) -> ProductConfig:
    """For both products of an expert layer. Its matrices together are as good as one large one."""
    return replace(product_config(gpu, 1, expert_rows(tokens, choices, experts, 128), 2**14, 2**14, terms), splits=1)


DECODED_VALUES = 2**27  # that a backward holds in bf16, for the length of one product


@dataclass(frozen=True)
class BackConfig:
    """Of a product that runs back through a weight. Its tiles of the weight are 64 by 128."""

    decodes_first: bool
    row_tile: int
    warps: int
    stages: int


def back_config(gpu: Gpu, rows: int, matrices: int, values: int, is_bf16: bool) -> BackConfig:
    """The `rows` are shared among `matrices`, each of that many `values`."""
    decodes_first = is_bf16 and values <= DECODED_VALUES and (matrices == 1 or rows > 64 * matrices)
    if not is_bf16 or rows <= 64 * matrices:
        return BackConfig(decodes_first, 64, 4, 2)
    return BackConfig(decodes_first, 128, 4 if decodes_first else 8, 3 if gpu.shared_bytes > 160_000 else 2)
