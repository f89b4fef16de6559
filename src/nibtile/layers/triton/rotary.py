"""Rotary embedding, after an optional norm of each head: a kernel for prompts, and a part of a step's attention."""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.layers.params import Norm
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.plans import planned

_HEADS = 8


@triton.jit
def rotated(
    heads: tl.tensor,
    live: tl.tensor,
    norm: "tl.tensor | None",
    eps: tl.tensor,
    turns: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ANGLES: tl.constexpr,
    OFFSET: tl.constexpr,
    ORDER: tl.constexpr,
) -> tl.tensor:
    """Float32 `[rows, TILE]` from the addresses `heads [rows, 1]`. `turns` has ANGLES cosines and then the sines.

    The features that turn together lie in "halves" or in "pairs", or come in pairs and leave in halves.
    """
    features = tl.arange(0, TILE)[None, :]
    inside, turning = live & (features < WIDTH), features < 2 * ANGLES
    own = features
    if ORDER == "pairs":
        angle, is_second, other = features // 2, features % 2 == 1, features ^ 1
    else:
        is_second = features >= ANGLES
        angle = tl.where(is_second, features - ANGLES, features)
        other = tl.where(is_second, angle, angle + ANGLES)
        if ORDER != "halves":
            own = 2 * angle + is_second.to(tl.int32)
            other = own ^ 1
    if ORDER == "halves" and ANGLES % 8 == 0:  # so that they are read as vectors
        other = tl.max_contiguous(tl.multiple_of(other, [1, 8]), [1, 8])
        angle = tl.max_contiguous(tl.multiple_of(angle, [1, 8]), [1, 8])
    values = tl.load(heads + own, mask=inside, other=0.0).to(tl.float32)
    partners = tl.load(heads + other, mask=live & turning, other=0.0).to(tl.float32)
    cos = tl.load(turns + angle, mask=live & turning, other=1.0)
    sin = tl.load(turns + ANGLES + angle, mask=live & turning, other=0.0)
    if norm is not None:
        gains = tl.load(norm + own, mask=inside, other=0.0).to(tl.float32) + OFFSET
        partners *= tl.load(norm + other, mask=live & turning, other=0.0).to(tl.float32) + OFFSET
        factor = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
        values, partners = values * gains * factor, partners * factor
    return values * cos + tl.where(is_second, partners, -partners) * sin


@triton.jit
def _rotate_kernel(
    x: tl.tensor,
    norm: "tl.tensor | None",
    turns: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    BY_TOKEN: tl.constexpr,
    BY_HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ANGLES: tl.constexpr,
    OFFSET: tl.constexpr,
    ORDER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None]
    source, turns, features = x + token * BY_TOKEN + heads * BY_HEAD, turns + token * 2 * ANGLES, tl.arange(0, TILE)
    values = rotated(source, heads < HEADS, norm, eps, turns, WIDTH, TILE, ANGLES, OFFSET, ORDER)
    inside = (heads < HEADS) & (features < WIDTH)[None, :]
    tl.store(out + (token * HEADS + heads) * WIDTH + features[None, :], values, mask=inside)


@planned
def rotate(x: Tensor, norm: Norm | None, turns: Tensor, rotates: bool, order: str = "halves") -> Tensor:
    """For `x [tokens, heads, width]` and contiguous float32 `turns [tokens, 2, angles]`."""
    (tokens, heads, width), out = x.shape, x.new_empty(x.shape)
    weight, eps, offset = (None, 0.0, 0) if norm is None else norm
    launch(
        _rotate_kernel,
        (tokens, ceil_div(heads, _HEADS)),
        *(x, weight, turns, out, float(eps), *x.stride()[:2], heads, _HEADS, width, tile_for(width, 16, 2**30)),
        *(turns.shape[2] if rotates else 0, offset, order),
    )
    return out
