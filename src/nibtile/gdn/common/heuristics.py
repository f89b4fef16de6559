"""Tile sizes and segment lengths of the chunked rule, for both tiers."""

import functools
from dataclasses import dataclass

from nibtile.runtime.device import Gpu
from nibtile.runtime.integers import ceil_div, round_up, tile_for

FLOATS_A_TOKEN = 4  # of workspace, beside its rows of the two matrices
WHOLE_SEGMENTS = 4  # A split does about 2.3 times the work, so a sequence of this many segments stays whole.
_LEAST_BACKWARD_CHUNKS = 8  # in a segment, or the split's two further launches would cost more than it saves


@dataclass(frozen=True)
class ScanConfig:
    chunk: int
    block_k: int  # covers K
    block_v: int  # a program's share of V
    warps: int  # that hold the state
    stages: int
    sm_warps: int = 8  # of all the programs that share an SM

    def slots(self, gpu: Gpu) -> int:
        """The programs that run at once."""
        return self.sm_warps // self.warps * gpu.num_sms


def dot_precision(gpu: Gpu, in_float32: bool) -> str:
    """For a kernel whose work is mostly `in_float32`, or only in part. On `mma.sync`, tf32x3's halves would spill."""
    return "ieee" if in_float32 and gpu.has_only_mma_sync else gpu.float32_dot


@functools.cache
def scan_config(
    gpu: Gpu, key_width: int, value_width: int, element_bytes: int, by_channel: bool = False
) -> ScanConfig | None:
    """The largest chunk whose matrices and scalars take at most twice the result's memory. None if there is none."""
    block_k = tile_for(key_width, 16, 256)
    if block_k * element_bytes > 512:  # most of the operands would spill
        return None
    # A wider state would spill.
    block_v = tile_for(value_width, 16, 16 if element_bytes == 4 else 64 if block_k <= 128 else 32)
    warps, longest = 4 if block_k * element_bytes <= 256 else 8, 64
    if gpu.has_only_mma_sync:  # its operands take registers too
        block_v, warps, longest = (
            min(block_v, 32 if block_k <= 128 else 16),
            4 if block_k <= 32 else 8,
            32 if element_bytes == 2 else 16,
        )
    for chunk in (longest, 32, 16):
        stage_bytes = chunk * ((2 + by_channel) * block_k + 2 * chunk + block_v) * element_bytes
        # float32 products keep two halves of each operand.
        stages = min(2, gpu.shared_bytes * 7 // 8 // stage_bytes if element_bytes == 2 else 1)
        fits = stages > 0 and (element_bytes == 2 or chunk * block_k <= 4096)
        if fits and _wy_bytes(chunk, element_bytes) <= 2 * value_width * element_bytes:
            return ScanConfig(chunk, block_k, block_v, warps, stages)
    return None


def _wy_bytes(chunk: int, element_bytes: int) -> int:
    """For one token of one head."""
    return 2 * chunk * element_bytes + 4 * FLOATS_A_TOKEN


def segment_length(
    gpu: Gpu, config: ScanConfig, tokens: int, heads: int, key_width: int, value_width: int, element_bytes: int
) -> int:
    """The tokens of one program, if all that run at once were to share all `tokens` evenly.

    It is never so short that the segments' maps would take the workspace past twice the result.
    """
    even = ceil_div(tokens * heads * ceil_div(value_width, config.block_v), config.slots(gpu))
    spare = 2 * value_width * element_bytes - _wy_bytes(config.chunk, element_bytes)
    least = ceil_div(4 * key_width * (key_width + value_width), spare) if spare else tokens
    return round_up(min(max(even, least, 4 * config.chunk), tokens), config.chunk)


@dataclass(frozen=True)
class ChainConfig:
    depth: int  # the side of the square of Phi that one dot takes
    warps: int
    stages: int


@functools.cache
def chain_config(gpu: Gpu, key_width: int) -> ChainConfig:
    """Where shared memory holds three Phi, the next two are on their way during a product."""
    block_k = tile_for(key_width, 16, 256)
    if 3 * 4 * block_k**2 <= gpu.shared_bytes:
        return ChainConfig(block_k, 4 if block_k <= 64 else 8, 3)
    return ChainConfig(64, 8 if gpu.has_only_mma_sync and block_k > 128 else 4, 1)


def backward_segment_length(
    gpu: Gpu, config: ScanConfig, tokens: int, heads: int, key_width: int, value_width: int
) -> int:
    """The tokens of one program, if the maps of both ways were to fill the GPU twice."""
    tiles = ceil_div(value_width + key_width, config.block_v) + ceil_div(value_width, config.block_v)
    even = ceil_div(tokens * heads * tiles, 2 * config.slots(gpu))
    return round_up(min(max(even, _LEAST_BACKWARD_CHUNKS * config.chunk), tokens), config.chunk)
