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
from nibtile.runtime.kernels.arguments import kernel_config
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_ROWS = tl.constexpr(16)


@triton.jit
def _part(
    maps: tl.tensor, window: tl.tensor, head: tl.tensor, rows: tl.tensor, PART: tl.constexpr, CFG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of DEPTH columns of S_zero^T, and which exist."""
    keys = PART * CFG.depth + tl.arange(0, CFG.depth)[:, None]
    return map_rows(maps, window, head, rows, CFG) + keys, (rows < CFG.V) & (keys < CFG.K)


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
    CFG: tl.constexpr,
    HALVED: tl.constexpr,
    BACKWARDS: tl.constexpr,
) -> None:
    """Through the window `opening` and the `links` after it."""
    PARTS: tl.constexpr = (CFG.K + CFG.depth - 1) // CFG.depth
    state: tl.tuple = ()
    for part in tl.static_range(PARTS):
        addresses, mask = _part(maps, opening + links if BACKWARDS else opening, head, rows, part, CFG)
        state += (tl.load(addresses, mask=mask, other=0.0),)
    for link in tl.range(links, num_stages=CFG.stages):
        window = opening + links - link if BACKWARDS else opening + 1 + link
        before, state = state, ()
        for part in tl.static_range(PARTS):
            own, mask = _part(maps, window - 1 if BACKWARDS else window, head, rows, part, CFG)
            acc = tl.load(own, mask=mask, other=0.0)
            for inner in tl.static_range(PARTS):
                made = part * CFG.depth + tl.arange(0, CFG.depth)[:, None]
                taken = inner * CFG.depth + tl.arange(0, CFG.depth)[None, :]
                phi_rows, keys = made if BACKWARDS else taken, taken if BACKWARDS else made
                phi = map_rows(maps, window, head - CFG.heads if BACKWARDS else head, CFG.V + phi_rows, CFG)
                in_phi = (phi_rows < CFG.K) & (keys < CFG.K)
                if HALVED:
                    acc = _add_by_halves(acc, phi.to(tl.pointer_type(tl.bfloat16)) + keys, in_phi, before[inner], CFG.K)
                else:
                    whole = tl.load(phi + keys, mask=in_phi, other=0.0)
                    acc = tl.dot(whole, before[inner], acc, input_precision=CFG.precision)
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
    CFG: tl.constexpr,
    HALVED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    TILES: tl.constexpr = (CFG.V + _ROWS - 1) // _ROWS
    rows = tl.program_id(0) % TILES * _ROWS + tl.arange(0, _ROWS)[None, :]
    MAPS: tl.constexpr = CFG.ways * CFG.heads
    head, opening = tl.program_id(0) // TILES % MAPS, tl.program_id(0) // (TILES * MAPS)
    _, _, first, end, start = mapped_segment((cu_seqlens, sequences, tokens, length, windows), opening)
    if start != first:
        return
    links = (end - first - 1) // length - 1
    if CFG.ways == 2 and head >= CFG.heads:
        _chain(maps, opening, links, head, rows, CFG, HALVED, True)
    else:
        _chain(maps, opening, links, head, rows, CFG, HALVED, False)


def chain_maps(batch: Batch, split: Split) -> None:
    assert split.maps is not None
    (windows, heads, _, K), (own, V) = split.maps.shape, batch.out.shape[2:]
    gpu = gpu_of(batch.out.device)
    config = chain_config(gpu, K)
    launch(
        _chain_kernel,
        (windows * heads * ceil_div(V, _ROWS.value),),
        *(split.maps, index_vectors(batch)[0], batch.sequences, batch.out.shape[1], split.length, split.windows),
        kernel_config(heads=own, ways=heads // own, K=K, V=V, precision=gpu.float32_dot, **vars(config)),
        HALVED=batch.out.element_size() == 2,
        num_warps=config.warps,
        num_stages=1,
    )
