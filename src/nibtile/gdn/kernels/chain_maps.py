"""Chaining a sequence's maps, in float32: each S_zero becomes the true state after its segment.

The first segment started from the initial state, so its S_zero is true already. The chain is a matter of latency, so
a program takes only 16 values of one head.
"""

import triton
import triton.language as tl

from nibtile.gdn.call import Batch
from nibtile.gdn.kernels.segments import Split, map_rows, mapped_segment
from nibtile.gdn.kernels.sequences import index_vectors
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.launch import await_inputs, launch

_ROWS = tl.constexpr(16)


@triton.jit(do_not_specialize=["sequences", "tokens", "length", "windows"])
def _chain_kernel(
    maps: tl.tensor,
    cu_seqlens: "tl.tensor | None",
    sequences: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    windows: tl.tensor,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KEY_TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    TILES: tl.constexpr = (V + _ROWS - 1) // _ROWS
    rows, keys = tl.program_id(0) % TILES * _ROWS + tl.arange(0, _ROWS)[:, None], tl.arange(0, KEY_TILE)[None, :]
    head, opening = tl.program_id(0) // TILES % HEADS, tl.program_id(0) // (TILES * HEADS)
    _, _, first, end, start = mapped_segment(cu_seqlens, sequences, tokens, length, windows, opening)
    if start != first:
        return
    for window in range(opening + 1, opening + (end - first - 1) // length):
        own = map_rows(maps, window, head, rows, HEADS, K, V) + keys
        state = tl.load(own, mask=(rows < V) & (keys < K), other=0.0)
        for offset in tl.static_range(0, K, DEPTH):
            inner = offset + tl.arange(0, DEPTH)
            before = map_rows(maps, window - 1, head, rows, HEADS, K, V) + inner[None, :]
            carried = map_rows(maps, window, head, V + inner[:, None], HEADS, K, V) + keys
            left = tl.load(before, mask=(rows < V) & (inner[None, :] < K), other=0.0)
            right = tl.load(carried, mask=(inner[:, None] < K) & (keys < K), other=0.0)
            state = tl.dot(left, right, state, input_precision=PRECISION)
        tl.store(own, state, mask=(rows < V) & (keys < K))
        tl.debug_barrier()  # other threads read these next


def chain_maps(batch: Batch, split: Split) -> None:
    assert split.maps is not None
    (windows, heads, _, key_width), value_width = split.maps.shape, batch.out.shape[3]
    gpu, key_tile = gpu_of(batch.out.device), tile_for(key_width, 16, 256)
    launch(
        _chain_kernel,
        (windows * heads * ceil_div(value_width, _ROWS.value),),
        gpu,
        *(split.maps, index_vectors(batch)[0], batch.sequences, batch.out.shape[1], split.length, split.windows),
        HEADS=heads,
        K=key_width,
        V=value_width,
        KEY_TILE=key_tile,
        DEPTH=min(key_tile, 64 if key_tile <= 128 else 32),
        PRECISION=gpu.float32_dot,
        num_warps=4 if key_tile <= 64 else 8,
        num_stages=1,
    )
