"""Launch configurations for the gated delta rule's kernels."""

import functools
from dataclasses import dataclass

from nibtile.runtime.device import Gpu
from nibtile.runtime.integers import tile_for


@dataclass(frozen=True)
class ChunkConfig:
    key_tile: int  # features of a key that one dot takes
    warps: int
    max_registers: int | None


@functools.cache
def chunk_config(gpu: Gpu, chunk_size: int, key_width: int, key_bytes: int, float32_inverse: bool) -> ChunkConfig:
    """One warp for each 16 rows of a chunk.

    The inverse is a chain of dependent dots, so throughput comes from the number of programs that share a processor.
    The register cap keeps the rarely taken float32 branch from lowering that number: it spills instead.
    """
    capped = gpu.capability == 90 and chunk_size == 64 and key_bytes == 2 and not float32_inverse
    return ChunkConfig(
        tile_for(key_width, 16, 128 if key_bytes == 2 else 32), chunk_size // 16, 128 if capped else None
    )
