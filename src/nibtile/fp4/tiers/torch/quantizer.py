"""Quantisation, step for step as the kernels do it, so that both give the same bytes."""

import torch
from torch import Tensor

from nibtile.fp4 import formats
from nibtile.fp4.params import QuantizeParams
from nibtile.fp4.tiers.torch.minifloats import minifloat_values, round_minifloat, scale_of_rows
from nibtile.runtime.integers import row_passes


def quantize(params: QuantizeParams) -> None:
    x, format, rule, given_scale, codes, scales, found_scale = params
    if found_scale is not None:
        amax = found_scale.new_zeros(())
        for rows in row_passes(*x.shape):
            amax = amax.maximum(row_amax(x[rows]).max())
        given_scale = found_scale.copy_(global_scale_for(amax, rule))
    for rows in row_passes(*x.shape):
        global_scale = None if given_scale is None else scale_of_rows(given_scale, rows)
        codes[rows], scales[rows] = quantize_rows(x[rows], format, rule, global_scale)


def row_amax(x: Tensor) -> Tensor:
    """Each row's largest magnitude, over its finite blocks of 16."""
    if x.shape[1] == 0:
        return x.new_zeros(len(x), dtype=torch.float32)
    return x.abs().unflatten(1, (-1, 16)).amax(-1).float().nan_to_num_(0, 0).amax(-1)


def global_scale_for(amax: Tensor, rule: str) -> Tensor:
    scale = _divide(amax, formats.AMAX_DIVISOR[rule]).clamp(min=formats.LEAST_GLOBAL_SCALE)
    return scale.where(amax > 0, 1)


def quantize_rows(x: Tensor, format: str, rule: str, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes and scales of `x [rows, K]`. An NVFP4 `global_scale` is of shape `()` or `[rows, 1]`."""
    block = formats.BLOCK_SIZES[format]
    blocks = x.float().reshape(len(x), x.shape[1] // block, block)
    finite = blocks.abs().amax(-1).isfinite()
    blocks = blocks.where(finite[..., None], 0)
    magnitudes = blocks.abs()
    amax, overflow = magnitudes.amax(-1), formats.OVERFLOW[str(x.dtype).removeprefix("torch.")]

    if global_scale is None:
        scales = (((amax.view(torch.int32) + formats.MANTISSA_CARRY[rule]) >> 23) - 2).clamp_(min=0)
        multiplier = ((254 - scales) << 23).view(torch.float32)
        largest, top = _round_codes(amax[..., None], multiplier)
        overflows = largest[..., 0] / multiplier >= overflow
    else:
        reciprocal = global_scale.reciprocal()
        _, scales = round_minifloat((_divide(amax, 6) / global_scale).clamp_(2.0**-9, 448), 3, -6)
        if rule == "search":
            scales = _search(magnitudes, scales, global_scale, overflow)
        scale = minifloat_values(scales, 3, -6)
        multiplier = _multiplier(reciprocal, scale)
        largest, top = _round_codes(amax[..., None], multiplier)
        overflows = largest[..., 0] * scale * global_scale >= overflow

    codes = _round_codes(magnitudes, multiplier)[1].clamp_(max=top - overflows.int()[..., None])
    nibbles = (codes + 8 * blocks.signbit()).flatten(1)
    scales = scales.where(finite, 0xFF if global_scale is None else 0x7F)
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).byte(), scales.byte()


def _search(magnitudes: Tensor, nearest: Tensor, global_scale: Tensor, overflow: float) -> Tensor:
    reciprocal, amax = global_scale.reciprocal(), magnitudes.amax(-1, keepdim=True)
    targets = (magnitudes * reciprocal[..., None]).clamp_(max=formats.SEARCH_CEILING)
    best = (nearest + formats.SEARCH_FIRST).clamp_(1, 126)
    least = torch.full_like(nearest, torch.inf, dtype=torch.float32)
    for step in range(formats.SEARCH_FIRST, formats.SEARCH_LAST + 1):
        tried = (nearest + step).clamp_(1, 126)
        scale = minifloat_values(tried, 3, -6)
        multiplier = _multiplier(reciprocal, scale)
        errors = (targets - _round_codes(magnitudes, multiplier)[0] * scale[..., None]).square_()
        while errors.shape[-1] > 1:
            errors = errors[..., 0::2] + errors[..., 1::2]
        better = (errors[..., 0] < least) & (
            _round_codes(amax, multiplier)[0][..., 0] * scale * global_scale < overflow
        )
        best, least = tried.where(better, best), errors[..., 0].where(better, least)
    return best


def _multiplier(reciprocal: Tensor, scale: Tensor) -> Tensor:
    return (reciprocal / scale).clamp_(max=torch.finfo(torch.float32).max)


def _round_codes(magnitudes: Tensor, multiplier: Tensor) -> tuple[Tensor, Tensor]:
    return round_minifloat((magnitudes * multiplier[..., None]).clamp_(max=6), 1, 0)


def _divide(values: Tensor, divisor: float) -> Tensor:
    """On a GPU, torch divides by a Python number through its reciprocal, which rounds twice."""
    return values / values.new_full((), divisor)
