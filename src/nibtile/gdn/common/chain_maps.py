"""Chaining a sequence's maps, in float32: each S_zero becomes the true state after its segment.

The first segment started from the initial state, so its S_zero is true already. The chain is a matter of latency, so
a program takes only 16 values of one head, and keeps them in registers while the next Phi arrives. For 16-bit inputs
Phi comes in two bf16 halves, which the tensor cores read as they lie in shared memory.

The backward's maps have a second half of heads, which is chained from the last segment, by the first half's Phi^T.
"""

import triton
import triton.language as tl

from nibtile.gdn.common.heuristics import chain_config
from nibtile.gdn.common.segments import Split, halves, map_rows, mapped_segment
from nibtile.gdn.common.sequences import index_vectors
from nibtile.gdn.params import Batch
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_ROWS = tl.constexpr(16)


@triton.jit
def _part(
    maps: tl.tensor,
    window: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    PART: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of DEPTH columns of S_zero^T, and which exist."""
    keys = PART * DEPTH + tl.arange(0, DEPTH)[:, None]
    return map_rows(maps, window, head, rows, HEADS, K, V) + keys, (rows < V) & (keys < K)


@triton.jit
def _add_by_halves(acc: tl.tensor, phi: tl.tensor, in_phi: tl.tensor, state: tl.tensor, K: tl.constexpr) -> tl.tensor:
    phi_high, phi_low = tl.load(phi, mask=in_phi, other=0.0), tl.load(phi + K, mask=in_phi, other=0.0)
    high, low = halves(state)
    return tl.dot(phi_high, high, tl.dot(phi_high, low, tl.dot(phi_low, high, acc)))


@triton.jit
def _chain(
    maps: tl.tensor,
    opening: tl.tensor,
    links: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    HALVED: tl.constexpr,
    PRECISION: tl.constexpr,
    BACKWARDS: tl.constexpr,
) -> None:
    """Through the window `opening` and the `links` after it."""
    PARTS: tl.constexpr = (K + DEPTH - 1) // DEPTH
    state: tl.tuple = ()
    for part in tl.static_range(PARTS):
        addresses, mask = _part(maps, opening + links if BACKWARDS else opening, head, rows, part, HEADS, K, V, DEPTH)
        state += (tl.load(addresses, mask=mask, other=0.0),)
    for link in tl.range(links, num_stages=STAGES):
        window = opening + links - link if BACKWARDS else opening + 1 + link
        before, state = state, ()
        for part in tl.static_range(PARTS):
            own, mask = _part(maps, window - 1 if BACKWARDS else window, head, rows, part, HEADS, K, V, DEPTH)
            acc = tl.load(own, mask=mask, other=0.0)
            for inner in tl.static_range(PARTS):
                made, taken = part * DEPTH + tl.arange(0, DEPTH)[:, None], inner * DEPTH + tl.arange(0, DEPTH)[None, :]
                phi_rows, keys = made if BACKWARDS else taken, taken if BACKWARDS else made
                phi = map_rows(maps, window, head - HEADS // 2 if BACKWARDS else head, V + phi_rows, HEADS, K, V)
                in_phi = (phi_rows < K) & (keys < K)
                if HALVED:
                    acc = _add_by_halves(acc, phi.to(tl.pointer_type(tl.bfloat16)) + keys, in_phi, before[inner], K)
                else:
                    whole = tl.load(phi + keys, mask=in_phi, other=0.0)
                    acc = tl.dot(whole, before[inner], acc, input_precision=PRECISION)
            tl.store(own, acc, mask=mask)
            state += (acc,)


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
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    HALVED: tl.constexpr,
    PRECISION: tl.constexpr,
    BOTH_WAYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    TILES: tl.constexpr = (V + _ROWS - 1) // _ROWS
    rows = tl.program_id(0) % TILES * _ROWS + tl.arange(0, _ROWS)[None, :]
    head, opening = tl.program_id(0) // TILES % HEADS, tl.program_id(0) // (TILES * HEADS)
    _, _, first, end, start = mapped_segment(cu_seqlens, sequences, tokens, length, windows, opening)
    if start != first:
        return
    links = (end - first - 1) // length - 1
    if BOTH_WAYS and head >= HEADS // 2:
        _chain(maps, opening, links, head, rows, HEADS, K, V, DEPTH, STAGES, HALVED, PRECISION, True)
    else:
        _chain(maps, opening, links, head, rows, HEADS, K, V, DEPTH, STAGES, HALVED, PRECISION, False)


def chain_maps(batch: Batch, split: Split) -> None:
    assert split.maps is not None
    (windows, heads, _, key_width), value_width = split.maps.shape, batch.out.shape[3]
    gpu = gpu_of(batch.out.device)
    config = chain_config(gpu, key_width)
    launch(
        _chain_kernel,
        (windows * heads * ceil_div(value_width, _ROWS.value),),
        gpu,
        *(split.maps, index_vectors(batch)[0], batch.sequences, batch.out.shape[1], split.length, split.windows),
        HEADS=heads,
        K=key_width,
        V=value_width,
        DEPTH=config.depth,
        STAGES=config.stages,
        HALVED=batch.out.element_size() == 2,
        PRECISION=gpu.float32_dot,
        BOTH_WAYS=heads != batch.out.shape[2],
        num_warps=config.warps,
        num_stages=1,
    )
