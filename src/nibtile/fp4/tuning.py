"""Launch configurations for the FP4 kernels."""

import functools
from dataclasses import dataclass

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


def depth_alignment(depth: int) -> int:
    """A divisor of K that kernels are compiled for, so that they can load rows of codes and scales as vectors."""
    return 256 if depth % 256 == 0 else 64 if depth % 64 == 0 else 16


def elementwise_tiles(depth: int) -> tuple[int, int]:
    """Rows and columns of a tile, for kernels that pass over a matrix once."""
    return (8, 256) if depth > 64 else (32, 64)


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

    programs, steps = batch * ceil_div(rows, tiles[0]) * ceil_div(features, tiles[1]), ceil_div(depth, tiles[2])
    splits = 1
    if depth > 512:  # below that, the launch that adds the splits up costs more than they save
        most = max(1, min(int(resident * gpu.processors) // programs, ceil_div(depth, 256), MAX_SPLITS))
        splits = ceil_div(steps, ceil_div(steps, most))  # the fewest that are no longer than `most` would be
    return ProductConfig(*tiles, transposed, warps, 2 if gpu.is_amd else 3, splits)
