"""Launch configurations for the gated delta rule's kernels."""

import functools
from dataclasses import dataclass

from nibtile.gdn.common.heuristics import ScanConfig
from nibtile.runtime.device import Gpu
from nibtile.runtime.integers import tile_for


@dataclass(frozen=True)
class ChunkConfig:
    block_k: int  # features of a key that one dot takes
    warps: int
    max_registers: int | None


@functools.cache
def chunk_config(gpu: Gpu, chunk_size: int, key_width: int, key_bytes: int, float32_inverse: bool) -> ChunkConfig:
    """One warp for each 16 rows of a chunk.

    The inverse is a chain of dependent dots, so throughput comes from the number of programs that share an SM.
    The register cap keeps the rarely taken float32 branch from lowering that number: it spills instead.
    """
    if gpu.has_only_mma_sync:  # its operands take registers too
        return ChunkConfig(tile_for(key_width, 16, 64 if key_bytes == 2 else 16), chunk_size // 16, None)
    capped = gpu.capability == 90 and chunk_size == 64 and key_bytes == 2 and not float32_inverse
    return ChunkConfig(
        tile_for(key_width, 16, 128 if key_bytes == 2 else 32), chunk_size // 16, 128 if capped else None
    )


@dataclass(frozen=True)
class BackwardConfig:
    scan: ScanConfig
    block_v: int  # of one step of the gradients' kernel
    warps: int
    stages: int


@functools.cache
def backward_config(gpu: Gpu, key_width: int, value_width: int, element_bytes: int) -> BackwardConfig:
    """A program of the gradients holds two sums of the size of a chunk's keys, and that sets the chunk."""
    block_k, is_roomy = tile_for(key_width, 16, 256), gpu.shared_bytes > 160_000
    chunk = max(16, min(64, (2**14 if is_roomy else 2**13) // (block_k * element_bytes)))
    if element_bytes == 4:
        warps = 4 if block_k <= 64 and not gpu.has_only_mma_sync else 8
        return BackwardConfig(
            ScanConfig(min(chunk, 16 if gpu.has_only_mma_sync else 32), block_k, 16, warps, 1), 16, warps, 1
        )
    block_v = tile_for(value_width, 16, 64 if block_k <= 128 else 32)
    if gpu.has_only_mma_sync:
        return BackwardConfig(ScanConfig(min(chunk, 32), block_k, block_v, 8, 2), 16, 8, 1)
    scan = ScanConfig(chunk, block_k, block_v, 4 if block_k <= 128 else 8, 2)
    return BackwardConfig(scan, min(block_v, 32), 4, 2)


@dataclass(frozen=True)
class ChannelGradientsConfig:
    block_k: int  # covers K
    channels: int  # that are taken at once
    step: int  # values of one dot
    warps: int
    programs: int


@functools.cache
def channel_gradients_config(
    gpu: Gpu, chunk: int, key_width: int, value_width: int, element_bytes: int
) -> ChannelGradientsConfig:
    block_k, is_narrow = tile_for(key_width, 16, 256), element_bytes == 2
    most = 128 if value_width <= 128 else 64  # a later step's tiles are held beside the first's, and would spill
    step = tile_for(value_width, 16, most if is_narrow else 16)
    channels = min(block_k, 32 if is_narrow and not gpu.has_only_mma_sync else 16)  # more would spill
    return ChannelGradientsConfig(block_k, channels, step, 4, 4 * gpu.num_sms)


@dataclass(frozen=True)
class RecurrentConfig:
    block_k: int  # covers K
    block_v: int
    warps: int


@functools.cache
def recurrent_config(key_width: int, value_width: int) -> RecurrentConfig:
    """32 values are a whole line of memory in either layout of the state, and a thread holds 32 floats of it."""
    block_k, block_v = tile_for(key_width, 16, 256), tile_for(value_width, 16, 32)
    return RecurrentConfig(block_k, block_v, max(1, block_k * block_v // 1024))
