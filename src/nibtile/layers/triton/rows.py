"""What works on whole rows of the residual stream: a step's first kernels, and adding and normalising.

A program takes one row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.layers.params import Norm
from nibtile.runtime.integers import tile_for
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait, prefetch
from nibtile.runtime.plans import planned

WIDEST = 2**15


def _tiling(width: int) -> dict[str, int]:
    tile = tile_for(width, 16, WIDEST)
    return {"WIDTH": width, "TILE": tile, "num_warps": tile_for(tile // 512, 1, 16)}


@triton.jit
def prefetch_norm(weight: "tl.tensor | None", WIDTH: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr) -> None:
    """A step reads too much for L2 to keep it from the last."""
    if PDL and weight is not None:
        prefetch(weight + tl.minimum(16 * tl.arange(0, TILE // 16), WIDTH - 1))


@triton.jit(do_not_specialize=["capacity"])
def _advance_kernel(
    frequencies: tl.tensor,
    positions: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    turns: tl.tensor,
    capacity: tl.tensor,
    amplitude: tl.tensor,
    ANGLES: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row, angles = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    position, length = tl.load(positions + row) + 1, tl.minimum(tl.maximum(tl.load(lengths + row), 0), capacity - 1)
    turned = position.to(tl.float32) * tl.load(frequencies + angles, mask=angles < ANGLES, other=0.0).to(tl.float32)
    tl.store(turns + row * 2 * ANGLES + angles, tl.cos(turned) * amplitude, mask=angles < ANGLES)
    tl.store(turns + (row * 2 + 1) * ANGLES + angles, tl.sin(turned) * amplitude, mask=angles < ANGLES)
    tl.debug_barrier()  # every thread has read the old counts
    tl.store(positions + row, position)
    tl.store(lengths + row, length + 1)
    tl.store(slots + row * capacity + length, row * capacity + length)


@triton.jit(do_not_specialize=["vocabulary"])
def _embed_kernel(
    tokens: tl.tensor,
    embedding: tl.tensor,
    hidden: tl.tensor,
    vocabulary: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row, features = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    token = tl.minimum(tl.maximum(tl.load(tokens + row), 0), vocabulary - 1)
    values = tl.load(embedding + token * WIDTH + features, mask=features < WIDTH, other=0.0).to(tl.float32)
    tl.store(hidden + row * WIDTH + features, values * scale, mask=features < WIDTH)


def begin_step(
    tokens: Tensor,
    embedding: Tensor,
    scale: float,
    frequencies: Tensor,
    amplitude: float,
    counts: tuple[Tensor, Tensor, Tensor],
) -> tuple[Tensor, Tensor]:
    """The tokens' embeddings, and their cosines and sines as float32 `[B, 2, angles]`. All is contiguous.

    `counts` are the last positions, the lengths and the slots `[B, capacity]`, which each gain the new token. They
    have a kernel of their own, so that later ones may read them before their waits.
    """
    (vocabulary, width), batch, angles = embedding.shape, len(tokens), len(frequencies)
    hidden, turns = embedding.new_empty(batch, width), tokens.new_empty((batch, 2, angles), dtype=torch.float32)
    sizes = counts[2].shape[1], float(amplitude), angles, tile_for(angles, 16, 2**30)
    launch(_advance_kernel, (batch,), frequencies, *counts, turns, *sizes, num_warps=2)
    launch(_embed_kernel, (batch,), tokens, embedding, hidden, vocabulary, float(scale), **_tiling(width))
    return hidden, turns


@triton.jit
def _add_norm_kernel(
    x: tl.tensor,
    branch: "tl.tensor | None",
    gate: "tl.tensor | None",
    weight: "tl.tensor | None",
    total: "tl.tensor | None",
    normed: "tl.tensor | None",
    x_stride: tl.tensor,
    branch_stride: tl.tensor,
    gate_stride: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, features = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    inside = features < WIDTH
    prefetch_norm(weight, WIDTH, TILE, PDL)
    pdl_wait(PDL)
    if weight is not None:
        gains = tl.load(weight + features, mask=inside, other=0.0).to(tl.float32) + OFFSET
    values = tl.load(x + row * x_stride + features, mask=inside, other=0.0).to(tl.float32)
    if branch is not None:
        if gate is not None:
            scale *= tl.sigmoid(tl.load(gate + row * gate_stride).to(tl.float32))
        values += scale * tl.load(branch + row * branch_stride + features, mask=inside, other=0.0).to(tl.float32)
        tl.store(total + row * WIDTH + features, values, mask=inside)
    if weight is not None:
        values *= tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps) * gains
        tl.store(normed + row * WIDTH + features, values, mask=inside)


@planned
def add_and_normalise(
    x: Tensor, norm: Norm | None, branch: Tensor | None = None, gate: Tensor | None = None, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """`x + scale * sigmoid(gate) * branch` and its norm, for rows `[M, width]` whose last axis is contiguous."""
    total, normed = (None if each is None else x.new_empty(x.shape) for each in (branch, norm))
    weight, eps, offset = (None, 0.0, 0) if norm is None else norm
    launch(
        _add_norm_kernel,
        (len(x),),
        *(
            x,
            branch,
            gate,
            weight,
            total,
            normed,
            *(0 if each is None else each.stride(0) for each in (x, branch, gate)),
        ),
        *(float(scale), float(eps), offset),
        **_tiling(x.shape[1]),
    )
    total = x if total is None else total
    return total, total if normed is None else normed
