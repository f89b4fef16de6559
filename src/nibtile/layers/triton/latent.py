"""What stands around absorbed MLA attention in a step. A program takes 16 rows, and reads weights before its wait.

Before it, one kernel takes the queries into the latent space, rotates, normalises and appends. After it, another takes
the sums out of that space.
"""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.layers.params import History, Norm
from nibtile.layers.triton.rotary import rotated
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.arguments import KernelConfig, kernel_config
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait_only

WIDEST_RANK, WIDEST_HEAD = 512, 256
_ROWS, _LATENTS, _VALUES = (tl.constexpr(each) for each in (16, 64, 16))


@triton.jit(do_not_specialize=["batch", "capacity"])
def _absorb_kernel(
    q: tl.tensor,
    compressed: tl.tensor,
    weight: tl.tensor,
    norm: tl.tensor,
    turns: tl.tensor,
    latents: tl.tensor,
    ropes: tl.tensor,
    lengths: tl.tensor,
    absorbed: tl.tensor,
    q_rope: tl.tensor,
    batch: tl.tensor,
    capacity: tl.tensor,
    eps: tl.tensor,
    CFG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    PIECES: tl.constexpr = (CFG.rank + _LATENTS - 1) // _LATENTS
    head, piece = tl.program_id(1) // PIECES, tl.program_id(1) % PIECES
    rows, turned = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)[:, None]).to(tl.int64), tl.arange(0, CFG.rope_tile)
    live, turns, turned = rows < batch, turns + rows * CFG.rope, turned[None, :]
    q, compressed = q + rows * CFG.q_stride + head * (CFG.nope + CFG.rope), compressed + rows * CFG.compressed_stride
    if head < CFG.heads:
        nopes, features = tl.arange(0, CFG.nope_tile), piece * _LATENTS + tl.arange(0, _LATENTS)[None, :]
        offsets = (head.to(tl.int64) * (CFG.nope + CFG.width) + nopes[:, None]) * CFG.rank + features
        own = tl.load(weight + offsets, mask=(nopes < CFG.nope)[:, None] & (features < CFG.rank), other=0.0)
        pdl_wait_only(PDL)
        queries = tl.load(q + nopes[None, :], mask=live & (nopes < CFG.nope)[None, :], other=0.0)
        rope = rotated(q + CFG.nope, live, None, eps, turns, CFG.rope, CFG.rope_tile, CFG.rope // 2, 0, CFG.order)
        result, pairs = tl.dot(queries.to(own.dtype), own, input_precision=CFG.precision), rows * CFG.heads + head
        tl.store(absorbed + pairs * CFG.rank + features, result, mask=live & (features < CFG.rank))
        tl.store(q_rope + pairs * CFG.rope + turned, rope, mask=live & (turned < CFG.rope) & (piece == 0))
    else:
        columns = tl.arange(0, CFG.rank_tile)[None, :]
        gains = tl.load(norm + columns, mask=columns < CFG.rank, other=0.0).to(tl.float32) + CFG.offset
        pdl_wait_only(PDL)
        inside, slot = live & (columns < CFG.rank), rows * capacity + tl.load(lengths + rows, mask=live, other=1) - 1
        latent = tl.load(compressed + columns, mask=inside, other=0.0).to(tl.float32)
        key = rotated(
            compressed + CFG.rank, live, None, eps, turns, CFG.rope, CFG.rope_tile, CFG.rope // 2, 0, CFG.order
        )
        latent *= tl.rsqrt(tl.sum(latent * latent, 1, keep_dims=True) / CFG.rank + eps) * gains
        tl.store(latents + slot * CFG.rank + columns, latent, mask=inside)
        tl.store(ropes + slot * CFG.rope + turned, key, mask=live & (turned < CFG.rope))


@triton.jit(do_not_specialize=["batch"])
def _expand_kernel(
    sums: tl.tensor, weight: tl.tensor, out: tl.tensor, batch: tl.tensor, CFG: tl.constexpr, PDL: tl.constexpr
) -> None:
    pdl_launch_dependents(PDL)
    PIECES: tl.constexpr = (CFG.width + _VALUES - 1) // _VALUES
    head, features = tl.program_id(1) // PIECES, tl.program_id(1) % PIECES * _VALUES + tl.arange(0, _VALUES)[None, :]
    rows, columns = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)[:, None]).to(tl.int64), tl.arange(0, CFG.rank_tile)
    weight += (head.to(tl.int64) * (CFG.nope + CFG.width) + CFG.nope + features) * CFG.rank + columns[:, None]
    own = tl.load(weight, mask=(columns < CFG.rank)[:, None] & (features < CFG.width), other=0.0)
    pdl_wait_only(PDL)
    pairs, inside = rows * CFG.heads + head, (rows < batch) & (columns < CFG.rank)[None, :]
    given = tl.load(sums + pairs * CFG.rank + columns[None, :], mask=inside, other=0.0)
    result = tl.dot(given.to(own.dtype), own, input_precision=CFG.precision)
    tl.store(out + pairs * CFG.width + features, result, mask=(rows < batch) & (features < CFG.width))


def _config(weight: Tensor, nope: int, **others: object) -> KernelConfig:
    heads, both, rank = weight.shape
    sizes = {"heads": heads, "nope": nope, "width": both - nope, "rank": rank, "rank_tile": tile_for(rank, 16, 2**30)}
    return kernel_config(**sizes, **others, precision=gpu_of(weight.device).float32_dot)


def absorb_and_append(
    q: Tensor, compressed: Tensor, weight: Tensor, norm: Norm, turns: Tensor, order: str, history: History
) -> tuple[Tensor, Tensor]:
    """The queries for `mla.attention`. `weight` is a contiguous `[heads, nope + v, L]`. The keys are latents."""
    batch, (heads, _, rank), rope = len(q), weight.shape, history.values.shape[3]
    nope, absorbed, q_rope = q.shape[1] // heads - rope, *(q.new_empty(batch, 1, heads, each) for each in (rank, rope))
    tiles = {"nope_tile": tile_for(nope, 16, 2**30), "rope_tile": tile_for(rope, 16, 2**30)}
    strides = {"q_stride": q.stride(0), "compressed_stride": compressed.stride(0)}
    launch(
        _absorb_kernel,
        (ceil_div(batch, _ROWS.value), heads * ceil_div(rank, _LATENTS.value) + 1),
        *(q, compressed, weight, norm.weight, turns, history.keys, history.values, history.lengths, absorbed, q_rope),
        *(batch, history.keys.shape[2], float(norm.eps)),
        _config(weight, nope, rope=rope, order=order, offset=norm.offset, **tiles, **strides),
        num_warps=8,
    )
    return absorbed, q_rope


def expand(sums: Tensor, weight: Tensor, nope: int) -> Tensor:
    """From contiguous `[B, 1, heads, L]` to `[B, heads * v]`."""
    batch, heads, width = len(sums), len(weight), weight.shape[1] - nope
    out, grid = (
        sums.new_empty(batch, heads * width),
        (ceil_div(batch, _ROWS.value), heads * ceil_div(width, _VALUES.value)),
    )
    launch(_expand_kernel, grid, sums, weight, out, batch, _config(weight, nope))
    return out
