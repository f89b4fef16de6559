"""Write new tokens into their slots, quantising them for an FP8 cache. A program takes 4 tokens."""

import triton
import triton.language as tl

from nibtile.mla.params import AppendParams, stored_fp8
from nibtile.mla.tiers.triton.rows import GROUP, load_rows, rows_at
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.arguments import at, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.minifloats import INFINITY_BITS, block_amax_bits, round_minifloat
from nibtile.runtime.kernels.pdl import pdl_wait

_TOKENS = tl.constexpr(4)


@triton.jit
def _quantize(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The bytes of `[tokens, features]`, and the scales of their groups."""
    groups = values.to(tl.float32).reshape(_TOKENS, values.shape[1] // GROUP, GROUP)
    amax_bits = block_amax_bits(groups)
    finite = amax_bits < INFINITY_BITS
    scales = tl.maximum(tl.div_rn(amax_bits.to(tl.float32, bitcast=True), 448.0), 2.0**-126)
    _, codes = round_minifloat(tl.minimum(tl.div_rn(tl.abs(groups), scales[:, :, None]), 448.0), 3, -6)
    codes = tl.where(finite[:, :, None], codes | (groups.to(tl.int32, bitcast=True) >> 24 & 128), 0)
    return codes.to(tl.uint8).reshape(values.shape), tl.where(finite, scales, float("nan"))


@triton.jit
def _store(values: tl.tensor, cache: tl.tuple, place: tl.tuple, start: tl.tensor, WIDTH: tl.constexpr) -> None:
    outer, inner, wanted = place
    features = (tl.arange(0, values.shape[1]) + start).to(tl.int64)[None, :]
    tl.store(at(cache, (outer[:, None], inner[:, None], features)), values, mask=wanted[:, None] & (features < WIDTH))


@triton.jit(do_not_specialize=["tokens", "pool_size", "page_tokens"])
def _append_kernel(
    latent: tl.tuple,
    rope: tl.tuple,
    slots: tl.tensor,
    latent_cache: tl.tuple,
    rope_cache: tl.tuple,
    scales: "tl.tuple | None",
    slot_stride: tl.tensor,
    tokens: tl.tensor,
    pool_size: tl.tensor,
    page_tokens: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)
    exists = token < tokens
    slot = tl.load(slots + token * slot_stride, mask=exists, other=-1).to(tl.int64)
    place = (slot // page_tokens, slot % page_tokens, (slot >= 0) & (slot < pool_size))
    for start in range(0, LATENT, LATENT_TILE):
        values = load_rows(rows_at(latent, (token,), exists), start, LATENT, LATENT_TILE)
        if scales is not None:
            values, factors = _quantize(values)
            _store(factors, scales, place, start // GROUP, LATENT // GROUP)
        _store(values, latent_cache, place, start, LATENT)
    for start in range(0, ROPE, ROPE_TILE):
        turned = load_rows(rows_at(rope, (token,), exists), start, ROPE, ROPE_TILE)
        _store(turned, rope_cache, place, start, ROPE)


def append(params: AppendParams) -> None:
    latent, rope, slots, latent_cache, rope_cache, latent_scales = params
    if latent_scales is not None:
        latent_cache, rope_cache, latent_scales = stored_fp8(latent_cache, rope_cache, latent_scales, rope.dtype)
    (pages, page_tokens, latent_width), rope_width = latent_cache.shape, rope_cache.shape[2]
    launch(
        _append_kernel,
        (ceil_div(len(slots), _TOKENS.value),),
        *(strided(latent), strided(rope), slots, *map(strided, (latent_cache, rope_cache, latent_scales))),
        *(slots.stride(0), len(slots), pages * page_tokens, page_tokens),
        LATENT=latent_width,
        ROPE=rope_width,
        LATENT_TILE=tile_for(latent_width, 16, 512),
        ROPE_TILE=tile_for(rope_width, 16, 512),
        num_warps=4,
    )
