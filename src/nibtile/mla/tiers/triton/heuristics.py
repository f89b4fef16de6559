"""Launch configurations for MLA's kernels. They depend on shapes alone, never on lengths held by the device."""

import functools
from dataclasses import dataclass

from nibtile.mla.heuristics import AttentionConfig
from nibtile.runtime.device import Gpu
from nibtile.runtime.integers import tile_for

_WIDEST_LATENT, _WIDEST_ROPE = 512, 128  # that stay in one tile


@functools.lru_cache(maxsize=4096)
def attention_config(
    gpu: Gpu, rows: int, latent_width: int, rope_width: int, item_bytes: int, fp8: bool
) -> AttentionConfig:
    """The largest tiles that fit shared memory, for `rows` queries times heads in a request."""
    latent_tile, rope_tile = tile_for(latent_width, 16, _WIDEST_LATENT), tile_for(rope_width, 16, _WIDEST_ROPE)
    if item_bytes == 4 or latent_width > latent_tile or rope_width > rope_tile:
        return AttentionConfig(16, 16, min(latent_tile, 256), min(rope_tile, 64), warps=4, stages=1)

    token_bytes = (latent_tile + rope_tile) * item_bytes
    # From 64 rows on, sm_100 sums in its tensor memory, which 512 features and the scores would overflow.
    most_rows = tile_for(rows, 16, 32 if gpu.capability // 10 in (10, 11) else 64)
    for block_m, block_n in ((64, 64), (32, 64), (32, 32), (16, 64), (16, 32), (16, 16)):
        # Queries, two tiles of keys, and the weights on their way between the two dots.
        needed = (block_m + 2 * block_n) * token_bytes + block_m * block_n * item_bytes
        if fp8:  # the codes pass through shared memory as well
            needed += block_n * latent_tile
        if block_m <= most_rows and (block_m <= 32 or not fp8) and needed <= gpu.shared_bytes:
            break
    # Two tiles of keys either way: wgmma reads a stage in place, where the other dots move one to registers.
    stages = 2 if fp8 or gpu.is_amd or (block_m == 64 and gpu.capability == 90) else 3
    warps = 8 if block_m * latent_tile > 16 * 512 else 4
    if gpu.has_only_mma_sync:  # its operands take registers too
        block_n, warps = min(block_n, 32 if rope_tile <= 64 else 16), 8 if block_m > 16 or fp8 else warps
    return AttentionConfig(block_m, block_n, latent_tile, rope_tile, warps, stages)


@dataclass(frozen=True)
class ExpansionConfig:
    column_tile: int
    latent_tile: int
    warps: int
    stages: int


@dataclass(frozen=True)
class ExpandedConfig:
    block_m: int  # queries of one head
    block_n: int
    warps: int
    stages: int


def expansion_config(gpu: Gpu) -> ExpansionConfig:
    if gpu.has_only_mma_sync:  # its operands take registers too
        return ExpansionConfig(128, 32, 4, 3)
    return ExpansionConfig(128, 64, 4, 2 if gpu.is_amd else 3)


@functools.cache
def expanded_config(gpu: Gpu, nope_tile: int, rope_tile: int, value_tile: int) -> ExpandedConfig:
    """The largest tiles that fit shared memory twice, in as many stages as fit."""
    tiles = [(128, 64), (64, 64), (64, 32), (32, 16)]
    if gpu.has_only_mma_sync:  # its operands take registers too
        tiles = [(128, 64 if gpu.shared_bytes > 2**17 else 32), (64, 32), (64, 16), (32, 16)]
        tiles = tiles[2 * (value_tile > 128) + (nope_tile + value_tile > 384) :]
    for block_m, block_n in tiles:
        queries, stage = block_m * (nope_tile + rope_tile), block_n * (nope_tile + rope_tile + value_tile + 2)
        stages = ((gpu.shared_bytes - 4096) // 2 - queries) // stage
        if stages >= 2:
            break
    stages += gpu.has_only_mma_sync  # the tile in use is in registers
    return ExpandedConfig(
        block_m,
        block_n,
        8 if block_m == 128 or (value_tile > 128 and gpu.has_only_mma_sync) else 4,
        2 if gpu.is_amd else min(stages, 4),
    )
